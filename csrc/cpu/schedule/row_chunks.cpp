#include "cpu/schedule/row_chunks.h"

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kFewestRows = 48;
constexpr int64_t kMostRows = 132;
// A multiple of the height of most tiles.
constexpr int64_t kBand = 6;

class OneThread final : public Executor {
 public:
  int threads() const override { return 1; }
  void run(const ParallelStep& step) const override {
    for (int lane = 0; lane < step.lanes; ++lane) step.task(step.state, lane);
  }
};

}  // namespace

void for_row_chunks(const Executor& executor, int64_t rows,
                    const std::function<void(Range rows, const Executor& executor)>& steps) {
  const int64_t items = items_for(executor);
  if (rows < items * kFewestRows) return steps({0, rows}, executor);
  const int64_t chunks = round_up(ceil_div(rows, kMostRows), items);
  const int64_t bands = ceil_div(rows, kBand);
  for_each_item(executor, executor.threads(), chunks, [&](int, int64_t chunk) {
    const Range own = share(bands, chunks, chunk);
    steps({own.begin * kBand, std::min(own.end * kBand, rows)}, OneThread());
  });
}

}  // namespace catlass::cpu
