#include "backends/check.h"

#include <cmath>

#include "backends/several.h"
#include "core/buffer.h"

namespace catlass {
namespace {

// Passes a call on, keeping sight of output 0. With `diverted`, all outputs go to scratch memory.
class WatchedCall final : public Call {
 public:
  WatchedCall(const Call& call, bool diverted) : call_(call), diverted_(diverted) {}

  Tensor input(size_t index) const override { return call_.input(index); }
  int threads() const override { return call_.threads(); }
  void run(const ParallelStep& step) const override { call_.run(step); }
  void* output(size_t index, const Shape& shape) const override {
    void* data = diverted_ ? scratch_.emplace_back(shape.count()).data() : call_.output(index, shape);
    if (index == 0) result = {DType::kNone, shape, data};
    return data;
  }

  mutable Tensor result;

 private:
  const Call& call_;
  bool diverted_;
  mutable std::vector<Buffer<int64_t>> scratch_;  // of the widest element
};

class Checked final : public Several {
 public:
  Checked(DType type, std::atomic<float>& error) : type_(type), error_(error) {}

  void run(const Call& call) const override {
    // The reference goes first, because the real run may update a cache in place.
    const WatchedCall expected(call, true), found(call, false);
    adapters[1]->run(expected);
    adapters[0]->run(found);
    const auto at = [&](const WatchedCall& side, int64_t i) -> double {
      return read_element(side.result.data, type_, i);
    };
    double worst = found.result.shape == expected.result.shape ? 0 : kWrong, largest = 1e-30;
    for (int64_t i = 0, count = expected.result.shape.count(); i < count && worst < kWrong; ++i) {
      const double wanted = at(expected, i), difference = std::abs(at(found, i) - wanted) - one_step(wanted);
      if (!std::isfinite(wanted)) continue;
      largest = std::max(largest, std::abs(wanted));
      worst = difference < kWrong ? std::max(worst, difference) : kWrong;
    }
    error_ = std::max<float>(error_, static_cast<float>(std::min(worst / largest, kWrong)));
  }

 private:
  // A right result may round the other way.
  double one_step(double value) const {
    if (type_ == DType::kInt8) return 1;
    return std::abs(value) * (type_ == DType::kFloat16 ? 0x1p-10 : type_ == DType::kBfloat16 ? 0x1p-7 : 0);
  }

  static constexpr double kWrong = 1e30;
  DType type_;
  std::atomic<float>& error_;
};

}  // namespace

void add_check(Plan& plan, const OpDef& op, const Node& node, const Options& options,
               std::atomic<float>& error) {
  auto checked = std::make_unique<Checked>(node.output_types.at(0), error);
  checked->adapters.push_back(std::move(plan.adapter));
  checked->adapters.push_back(op.adapter.create(node, {"reference", options, true}));
  plan.adapter = std::move(checked);
}

}  // namespace catlass
