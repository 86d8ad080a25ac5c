#include <numeric>

#include "core/buffer.h"
#include "nodes/linear_adapter.h"
#include "nodes/own/shared.h"

namespace catlass {
namespace {

enum : size_t { kX, kExperts, kWeight, kMix = 5, kResidual, kUp };
constexpr int64_t kMaxExperts = 1 << 16;

struct PackedExperts final : PackedWeight {
  using PackedWeight::PackedWeight;
  int64_t bytes() const override {
    return std::transform_reduce(each.begin(), each.end(), int64_t{0}, std::plus(),
                                 std::mem_fn(&PackedWeight::bytes));
  }

  std::vector<WeightPtr> each;
};

class ExpertLinear final : public LinearAdapter, WeightPacker {
 public:
  ExpertLinear(const Node& node, const KernelChoice& choice)
      : LinearAdapter(choice), merger_(choice.helper<RoutingKernel>()), count_(node.integer("num_experts")) {
    if (count_ < 1 || count_ > kMaxExperts)
      fail("attribute num_experts is ", count_, ", but must be from 1 to ", kMaxExperts);
    if (node.input(kResidual) && !node.input(kMix)) fail("residual needs mix");
    fixed_.activation = read_activation(node);
    fixed_.gated = bool(node.input(kUp));
    if (!fixed_.gated && (node.input(kUp + 1) || node.input(kUp + 2)))
      fail("there are scales or zero points for weight_2, but no weight");
    const auto view = [view_of = linear_weight_view(node), count = count_](const auto&... tensors) {
      const WeightView all = view_of(tensors...);
      if (all.n % count != 0)
        fail("the weight has ", all.n, " rows, which ", count, " experts cannot share evenly");
      return all;
    };
    for (const size_t first : {kWeight, kUp}) {
      if (node.input(first)) add_weight(node, {first, first + 1, first + 2}, view, this);
      fixed_.compute = std::max(fixed_.compute, read_compute(node, first, choice.options));
    }
  }

  void run(const Call& call) const override {
    const Tensor experts = call.input(kExperts), mix = call.input(kMix), residual = call.input(kResidual);
    WeightPtr weights[2];
    for (size_t part = 0; part < weights_.size(); ++part) weights[part] = weights_[part].get(call);
    LinearArgs all = fixed_;
    all.x = call.input(kX);
    all.parts = {weights, weights_.size()};
    const int64_t width = all.check()[-1];
    check_shapes(all.x, experts, mix, residual, width);
    const int64_t slots = experts.shape.count();
    if (!mix) {
      Shape shape = experts.shape;
      shape.append(width);
      all.y = call.output(0, shape);
      return multiply_all(call, all, experts, experts.shape[-1], width);
    }
    const Buffer<float> products(checked_product(slots, width));
    all.y = products.data();
    multiply_all(call, all, experts, 1, width);

    std::vector<int64_t> tokens(slots);
    for (int64_t slot = 0; slot < slots; ++slot) tokens[slot] = slot / experts.shape[-1];
    RoutingArgs merge = {.x = {DType::kFloat32, {slots, width}, products.data()},
                         .logit = mix,
                         .row_index = {DType::kInt64, {slots}, tokens.data()},
                         .shared = {residual.dtype, {experts.shape.rows(), width}, residual.data},
                         .used = slots,
                         .batch = experts.shape.rows()};
    merge.y = static_cast<float*>(call.output(0, experts.shape.with(-1, width)));
    if (merge.batch * width > 0) merger_->run(merge, call);
  }

 private:
  WeightPtr pack(const WeightView& weight, Lifetime lifetime) const override {
    const auto packed = std::make_shared<PackedExperts>(weight.n / count_, weight.k);
    for (int64_t expert = 0; expert < count_; ++expert)
      packed->each.push_back(kernel_->pack(weight.only_rows(share(weight.n, count_, expert)), lifetime));
    return packed;
  }

  static void check_shapes(const Tensor& x, const Tensor& experts, const Tensor& mix, const Tensor& residual,
                           int64_t width) {
    if (experts.shape.rank() == 0) fail("experts has no axis, but needs [..., S]");
    Shape wanted = mix ? experts.shape : experts.shape.with(-1, x.shape[-1]);
    if (mix) wanted.append(x.shape[-1]);
    if (x.shape != wanted)
      fail("x has shape ", x.shape, ", but experts of shape ", experts.shape, " need ", wanted);
    if (mix && mix.shape != experts.shape)
      fail("mix has shape ", mix.shape, ", but needs that of experts, ", experts.shape);
    if (residual && residual.shape != experts.shape.with(-1, width))
      fail("residual has shape ", residual.shape, ", but needs the output's, ",
           experts.shape.with(-1, width));
  }

  // A slot is one choice of one token. It has a row of Y, and `slots_in_row` of them share a row of X.
  void multiply_all(const Call& call, const LinearArgs& all, const Tensor& experts, int64_t slots_in_row,
                    int64_t width) const {
    const std::span chosen(static_cast<const int64_t*>(experts.data), experts.shape.count());
    std::vector<int64_t> starts(count_ + 2), x_rows(chosen.size()), y_rows(chosen.size());
    for (const int64_t expert : chosen) {
      if (expert < 0 || expert >= count_)
        fail("experts holds ", expert, ", but must be from 0 to ", count_ - 1);
      ++starts[expert + 2];
    }
    if (chosen.empty() || width == 0) return;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t slot = 0; slot < std::ssize(chosen); ++slot) {
      const int64_t place = starts[chosen[slot] + 1]++;
      x_rows[place] = slot / slots_in_row;
      y_rows[place] = slot;
    }
    std::vector<WeightPtr> parts(2 * count_);
    std::vector<LinearArgs> products;
    products.reserve(std::min(count_, std::ssize(chosen)));
    for (int64_t expert = 0; expert < count_; ++expert) {
      const Range own = {starts[expert], starts[expert + 1]};
      if (own.empty()) continue;
      for (size_t part = 0; part < all.parts.size(); ++part)
        parts[2 * expert + part] = static_cast<const PackedExperts&>(*all.parts[part]).each[expert];
      LinearArgs& args = products.emplace_back(all);
      args.parts = std::span(parts).subspan(2 * expert, all.parts.size());
      args.x_rows = std::span(x_rows).subspan(own.begin, own.size());
      args.y_rows = std::span(y_rows).subspan(own.begin, own.size());
      call.report(args.cost());
    }
    kernel_->run_all(products, call);
  }

  std::unique_ptr<RoutingKernel> merger_;
  int64_t count_;
};

std::vector<OutputRule> infer(const Node& node) {
  auto extents = extents_of(node, kExperts);
  const int64_t count = node.integer("num_experts");
  if (!extents || extents->empty() || node.input(kWeight).shape.rank() == 0 || count < 1) return {};
  if (node.input(kMix)) extents->pop_back();
  extents->push_back(Extent{kWeight, 0}.in_runs(node, count));
  return {{DType::kFloat32, *extents}};
}

}  // namespace

OpDef expert_linear_op() {
  std::vector<Port> inputs = {{"x", kFloat32}, {"experts", {DType::kInt64}}};
  for (const std::vector<Port>& ports : {weight_ports("", false),
                                         {{"mix", kFloat32, true}, {"residual", kFloat32, true}},
                                         weight_ports("_2", true)})
    inputs.insert(inputs.end(), ports.begin(), ports.end());
  return {.domain = kDomain,
          .type = "ExpertLinear",
          .inputs = inputs,
          .outputs = {{"y", kFloat32}},
          .attributes = {{"num_experts", int64_t{0}, true},
                         {"k", int64_t{0}, true},
                         {"block_size", int64_t{32}},
                         {"compute", "int8"},
                         {"activation", "none"}},
          .kernels = kernel_names<LinearKernel>,
          .create = make_adapter<ExpertLinear>,
          .infer = infer};
}

}  // namespace catlass
