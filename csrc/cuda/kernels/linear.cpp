// The kernels that read packed weights.
#include "cuda/block/gemm.h"
#include "cuda/block/move.h"
#include "cuda/block/stream_product.h"
#include "cuda/epilogue/finish.h"
#include "cuda/kernels/kernels.h"
#include "cuda/runtime/allocator.h"

namespace catlass::cuda {
namespace {

// Up to here, streaming the weight again for each 16 rows is faster than decoding it.
constexpr int64_t kMostStreamedRows = 128;
constexpr int64_t kMostDecodedBytes = 256 << 20;

template <class Family>
struct PacksWeights : Family {
  WeightPtr pack(const WeightView& view, Lifetime lifetime) const override {
    return pack_weight(view, lifetime);
  }
};

// The output from a column on, for parts that are multiplied one by one.
LinearOutput from_column(LinearOutput output, int64_t column) {
  if (output.bias) output.bias = advance(output.bias, output.bias_type, column);
  if (output.residual) output.residual = advance(output.residual, output.type, column);
  output.y = advance(output.y, output.type, column);
  return output;
}

// Applies no more of the epilogue than the bias.
void multiply_decoded(const Turn& turn, const Activations& x, const Records& weight,
                      const LinearOutput& output) {
  const int64_t pitch = int64_t{x.steps} * kRecordDepth * 2;
  const int64_t slab = std::min<int64_t>(weight.n, round_up(kMostDecodedBytes / (pitch + 1) + 1, 256));
  const auto decoded = scratch(slab * pitch);
  const auto widened =
      scratch<float>(output.bias && output.bias_type != DType::kFloat32 ? weight.n * sizeof(float) : 0);
  if (widened) spread(turn, widened.get(), {output.bias_type, {weight.n}, output.bias}, 1, weight.n);
  const float* bias = widened ? widened.get() : static_cast<const float*>(output.bias);
  for (int64_t first = 0; first < weight.n; first += slab) {
    const int64_t count = std::min(slab, weight.n - first);
    decode_rows(turn, weight, static_cast<int>(first), static_cast<int>(count), decoded.get());
    const Gemm gemm = {{x.halves.get(), x.rows, pitch},
                       {decoded.get(), count, pitch},
                       pitch,
                       x.factors.get(),
                       weight.factors + first,
                       bias ? bias + first : nullptr,
                       advance(output.y, output.type, first),
                       output.width};
    run_gemms(turn, {&gemm, 1}, DType::kFloat16, output.type);
  }
}

class Linear final : public PacksWeights<LinearKernel> {
 public:
  explicit Linear(int64_t most_streamed_rows) : most_streamed_rows_(most_streamed_rows) {}

  void run(const LinearArgs& args, const Executor&) const override {
    const Turn turn;
    const bool streams = args.x.shape.rows() <= most_streamed_rows_;
    std::optional<Activations> in_basis[2];
    const auto x_for = [&](const Records& part) -> const Activations& {
      auto& x = in_basis[part.is_rotated];
      const auto order = streams ? Activations::Order::kLanes : Activations::Order::kRows;
      return x ? *x : x.emplace(turn, args.x, args.alpha, part.is_rotated, order);
    };
    const int64_t rows = args.x.shape.rows();
    std::vector<Records> parts;
    int64_t columns = 0;
    for (const WeightPtr& part : args.parts) columns += parts.emplace_back(records_of(*part)).n;
    const int64_t width = args.gated ? columns / 2 : columns;
    LinearOutput output = {args.bias.data, args.residual.data, args.y,          width,
                           args.x.dtype,   args.bias.dtype,    args.activation, args.gated};
    const auto is_like_first = [&](const Records& part) {
      return part.bits == parts[0].bits && part.is_rotated == parts[0].is_rotated;
    };
    if (streams && std::ranges::all_of(parts, is_like_first))
      return stream_product(turn, x_for(parts[0]), parts, output);

    const bool finishes_apart =
        args.gated || (!streams && (args.residual || args.activation != Activation::kNone));
    const auto z = scratch<float>(finishes_apart ? checked_product(rows, columns * sizeof(float)) : 0);
    if (finishes_apart)
      output = {args.bias.data,  nullptr,         z.get(),           columns,
                DType::kFloat32, args.bias.dtype, Activation::kNone, false};
    for (const Records& part : parts) {
      const Activations& x = x_for(part);
      streams ? stream_product(turn, x, {&part, 1}, output) : multiply_decoded(turn, x, part, output);
      output = from_column(output, part.n);
    }
    if (!finishes_apart) return;
    finish(turn,
           {z.get(), args.gated ? z.get() + width : nullptr, DType::kFloat32, rows, width, columns,
            args.activation, args.y, args.x.dtype},
           args.residual.data);
  }

 private:
  int64_t most_streamed_rows_;
};

struct Embedding final : PacksWeights<EmbeddingKernel> {
  void run(const EmbeddingArgs& args, const Executor&) const override {
    std::vector<int> rows(args.ids.shape.count());
    for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = static_cast<int>(args.row(i));
    look_up_rows(Turn(), records_of(*args.table), rows, static_cast<int>(args.table->k), args.y, args.y_type);
  }
};

}  // namespace

std::unique_ptr<LinearKernel> make_linear(const std::string& name) {
  return std::make_unique<Linear>(name == kCudaStreamKernel ? INT64_MAX
                                  : name == kCudaGemmKernel ? 0
                                                            : kMostStreamedRows);
}

std::unique_ptr<EmbeddingKernel> make_embedding() { return std::make_unique<Embedding>(); }

}  // namespace catlass::cuda
