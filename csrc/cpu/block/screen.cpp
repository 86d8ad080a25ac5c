#include "cpu/block/screen.h"

#include <cmath>
#include <cstring>

#include "cpu/block/linear_blocks.h"
#include "cpu/block/rotated_panels.h"
#include "cpu/schedule/parallel.h"
#include "platform/weight_memory.h"

namespace catlass::cpu {
namespace {

constexpr int kBits = 3;
// In standard errors. An element that only just leads is missed about once in three million times.
constexpr float kMargin = 5;
// A smaller weight stays in the CPU's caches.
constexpr int64_t kFewestBytes = 4 << 20;
// With more rows, arithmetic sets the pace and not memory.
constexpr int64_t kMostRows = 4;
constexpr int kRests = 3;

const Panels& weight_of(const LinearArgs& args) { return static_cast<const Panels&>(*args.parts[0]); }

}  // namespace

bool Screen::suits(const LinearArgs& args, const Tiles& tiles) {
  const Panels& weight = weight_of(args);
  const bool is_bare = args.parts.size() == 1 && !args.bias && !args.residual && args.alpha == 1 &&
                       args.activation == Activation::kNone && args.x_rows.empty();
  return args.only_largest && is_bare && weight.rotated() && args.compute != Compute::kFp32 &&
         weight.format.bits > kBits + 1 && weight.bytes() >= kFewestBytes &&
         args.rows().count() <= std::min<int64_t>(kMostRows, tiles.int8_rows);
}

bool Screen::rests() const {
  int left = rests_left_;
  return left > 0 && rests_left_.compare_exchange_strong(left, left - 1);
}

void Screen::build(const Panels& weight, const Tiles& tiles, const Executor& executor) const {
  const int64_t depth = round_up(weight.k, kRotation);
  const PanelFormat format = rotated_format(kBits, weight.k);
  const std::shared_ptr<uint8_t> memory =
      allocate_weight(weight.count() * format.panel_bytes, Lifetime::kConstant);
  errors_.resize(weight.count() * kLanes);
  const LaneBuffer<uint8_t> unpacked(executor.threads(), depth * kLanes);
  for_each_item(executor, executor.threads(), weight.count(), [&](int lane, int64_t panel) {
    const RotatedRun run = rotated_run(weight, {panel, panel + 1}, {0, depth});
    if (run.bits < 8) tiles.rotated.unpack(run, true, unpacked[lane]);
    uint8_t* out = memory.get() + panel * format.panel_bytes;
    std::memcpy(out, weight.panel(panel), kLanes * sizeof(float));
    tiles.rotated.coarsen(run.bits < 8 ? unpacked[lane] : run.codes, run.blocks, out,
                          errors_.data() + panel * kLanes);
  });
  panels_ = std::make_shared<const Panels>(weight, format, memory);
}

std::vector<int64_t> Screen::contenders(const LinearArgs& args, const float* bests,
                                        const Tiles& tiles) const {
  const int64_t n = weight_of(args).n, k = weight_of(args).k;
  std::vector<uint8_t> flags(weight_of(args).count());
  for (int64_t row = 0; row < args.rows().count(); ++row) {
    const float* x = static_cast<const float*>(args.rows().at(row));
    const float margin = kMargin * std::sqrt(tiles.dot(x, x, DType::kFloat32, k));
    tiles.flag_reaching(static_cast<const float*>(args.y) + row * n, errors_.data(), margin, bests[row], n,
                        flags.data());
  }
  std::vector<int64_t> panels;
  for (int64_t panel = 0; panel < std::ssize(flags); ++panel) {
    if (flags[panel]) panels.push_back(panel);
  }
  return panels;
}

void Screen::multiply(const LinearArgs& args, const Tiles& tiles, const Executor& executor) const {
  const Panels& weight = weight_of(args);
  std::call_once(built_, [&] { build(weight, tiles, executor); });
  LinearArgs rough = args;
  rough.parts = {&panels_, 1};
  run_whole_blocks(LinearBlocks(rough, LinearBlocks::Mode::kStream, false, tiles, executor), executor);

  const int64_t rows = args.rows().count();
  const RotatedRows x(args, false, tiles, executor);
  float* y = static_cast<float*>(args.y);
  const auto multiply_exactly = [&](int64_t panel) {
    alignas(kCacheLine) float sums[kMostRows * kLanes], scratch[kMostRows * kStrip];
    x.multiply(weight, {0, rows}, {panel, panel + 1}, {0, weight.k}, sums, kLanes, scratch, {});
    const Range columns = piece(weight.n, kLanes, panel);
    for (int64_t row = 0; row < rows; ++row)
      std::copy_n(sums + row * kLanes, columns.size(), y + row * weight.n + columns.begin);
  };
  float bests[kMostRows];
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t leader = tiles.place_of_largest(y + row * weight.n, weight.n);
    multiply_exactly(leader / kLanes);
    bests[row] = y[row * weight.n + leader];
  }
  const std::vector<int64_t> panels = contenders(args, bests, tiles);
  if (panels_->bytes() + std::ssize(panels) * weight.format.panel_bytes > weight.bytes())
    rests_left_ = kRests;
  const double work = static_cast<double>(std::ssize(panels) * weight.format.panel_bytes * kLanes);
  for_each_item(executor, lanes_for(executor, work, kProductWorkForLane), std::ssize(panels),
                [&](int, int64_t item) { multiply_exactly(panels[item]); });
}

}  // namespace catlass::cpu
