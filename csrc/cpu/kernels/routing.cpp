// Merges the rows of experts.
#include "core/scalar.h"
#include "cpu/kernels/function_kernel.h"
#include "cpu/kernels/reference.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

const float* source_row(const RoutingArgs& args, int64_t row) {
  return static_cast<const float*>(args.x.data) + row * args.width();
}

template <bool atomic>
void merge_rows(const RoutingArgs& args, const Tiles& tiles, const Executor& executor) {
  const int64_t width = args.width();
  const int lanes = lanes_for_elements(executor, (args.used + args.batch) * width / 4);
  const int64_t stretch = round_up(ceil_div(width, lanes), kLanes);
  for_each_item(executor, lanes, ceil_div(width, stretch), [&](int, int64_t item) {
    const Range columns = piece(width, stretch, item), shared = args.shared_rows();
    const auto y = [&](int64_t row) { return args.y + row * width + columns.begin; };
    for (int64_t row = 0; row < args.batch; ++row) std::fill_n(y(row), columns.size(), 0.0f);
    for (int64_t row = 0; row < shared.size(); ++row) {
      tiles.add_scaled_row(advance(args.shared.data, args.shared.dtype, row * width + columns.begin),
                           args.shared.dtype, args.shared_weight, columns.size(), y(shared.begin + row));
    }
    for (int64_t row = 0; !atomic && row < args.used; ++row) {
      tiles.add_scaled_row(source_row(args, row) + columns.begin, DType::kFloat32, args.weight(row),
                           columns.size(), y(args.target(row)));
    }
  });
  if (!atomic) return;
  // A flag for each row of Y makes a whole row's addition atomic, at the price of one exchange.
  std::vector<std::atomic_flag> busy(args.batch);
  for_each_item(executor, lanes, args.used, [&](int, int64_t row) {
    const int64_t target = args.target(row);
    while (busy[target].test_and_set(std::memory_order_acquire))
      busy[target].wait(true, std::memory_order_relaxed);
    tiles.add_scaled_row(source_row(args, row), DType::kFloat32, args.weight(row), width,
                         args.y + target * width);
    busy[target].clear(std::memory_order_release);
    busy[target].notify_all();
  });
}

void merge_exactly(const RoutingArgs& args, const Executor&) {
  const int64_t width = args.width();
  std::vector<double> sums(args.batch * width);
  for (int64_t i = 0; i < args.used * width; ++i)
    sums[args.target(i / width) * width + i % width] +=
        static_cast<double>(args.weight(i / width)) * source_row(args, 0)[i];
  for (int64_t i = 0; i < args.shared_rows().size() * width; ++i)
    sums[args.shared_offset * width + i] +=
        static_cast<double>(args.shared_weight) * read_float(args.shared.data, args.shared.dtype, i);
  std::ranges::copy(sums, args.y);
}

}  // namespace

KernelList<RoutingKernel> kernels(Of<RoutingKernel>) {
  return {{{"auto", "", "deterministic"}, kernel_of<merge_rows<false>>},
          {{"deterministic", "threads share the columns"}, kernel_of<merge_rows<false>>},
          {{"atomic", "threads share the rows, and add each as a whole; bits vary from run to run"},
           kernel_of<merge_rows<true>>},
          {kReference, kernel_of<merge_exactly>}};
}

}  // namespace catlass::cpu
