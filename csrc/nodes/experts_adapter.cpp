#include "nodes/experts_adapter.h"

#include <numeric>
#include <utility>

#include "core/buffer.h"

namespace catlass {
namespace {

struct PackedExperts final : PackedWeight {
  using PackedWeight::PackedWeight;
  int64_t bytes() const override {
    return std::transform_reduce(each.begin(), each.end(), int64_t{0}, std::plus(),
                                 std::mem_fn(&PackedWeight::bytes));
  }

  std::vector<WeightPtr> each;
};

}  // namespace

ExpertsAdapter::ExpertsAdapter(const KernelChoice& choice, int64_t count)
    : LinearAdapter(choice), count_(count), merger_(choice.helper<RoutingKernel>()) {
  if (count_ < 1 || count_ > kMaxExperts)
    fail("num_experts is ", count_, ", but must be from 1 to ", kMaxExperts);
}

void ExpertsAdapter::add_experts(const Node& node, WeightInput::Indices indices,
                                 const WeightInput::View& view,
                                 std::function<WeightView(const WeightView&)> part) {
  add_weight(node, indices, view, [this, part](const WeightView& all, Lifetime lifetime) {
    const auto rows_of = [&](int64_t expert) { return part(all.only_rows(share(all.n, count_, expert))); };
    const auto packed = std::make_shared<PackedExperts>(rows_of(0).n, all.k);
    for (int64_t expert = 0; expert < count_; ++expert)
      packed->each.push_back(kernel_->pack(rows_of(expert), lifetime));
    return packed;
  });
}

void ExpertsAdapter::multiply_all(const Call& call, const LinearArgs& all, const Tensor& experts,
                                  int64_t slots_in_row) const {
  const std::span chosen(static_cast<const int64_t*>(experts.data), experts.shape.count());
  // A counting sort groups the slots by expert.
  std::vector<int64_t> starts(count_ + 2), x_rows(chosen.size()), y_rows(chosen.size());
  for (const int64_t expert : chosen) {
    if (expert < 0 || expert >= count_)
      fail("experts holds ", expert, ", but must be from 0 to ", count_ - 1);
    ++starts[expert + 2];
  }
  if (chosen.empty() || all.parts[0]->n == 0) return;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t slot = 0; slot < std::ssize(chosen); ++slot) {
    const int64_t place = starts[chosen[slot] + 1]++;
    x_rows[place] = slot / slots_in_row;
    y_rows[place] = slot;
  }
  std::vector<WeightPtr> parts(2 * count_);
  std::vector<LinearArgs> products;
  products.reserve(std::min<int64_t>(count_, std::ssize(chosen)));
  for (int64_t expert = 0; expert < count_; ++expert) {
    const Range slots = {starts[expert], starts[expert + 1]};
    if (slots.empty()) continue;
    for (size_t part = 0; part < all.parts.size(); ++part)
      parts[2 * expert + part] = static_cast<const PackedExperts&>(*all.parts[part]).each[expert];
    LinearArgs& args = products.emplace_back(all);
    args.parts = std::span(parts).subspan(2 * expert, all.parts.size());
    args.x_rows = std::span(x_rows).subspan(slots.begin, slots.size());
    args.y_rows = std::span(y_rows).subspan(slots.begin, slots.size());
    if (all.bias) args.bias.data = advance(all.bias.data, all.bias.dtype, expert * all.bias.shape[-1]);
    call.report(args.cost());
  }
  kernel_->run_all(products, call);
}

void ExpertsAdapter::multiply_and_mix(const Call& call, LinearArgs all, const Tensor& experts,
                                      const Tensor& mix, const Tensor& residual) const {
  const int64_t slots = experts.shape.count();
  const int64_t width = all.parts[0]->n;
  const Buffer<float> products(checked_product(slots, width));
  float* y = static_cast<float*>(std::exchange(all.y, products.data()));
  multiply_all(call, all, experts, 1);

  std::vector<int64_t> tokens(slots);
  for (int64_t slot = 0; slot < slots; ++slot) tokens[slot] = slot / experts.shape[-1];
  RoutingArgs merge = {.x = {DType::kFloat32, {slots, width}, products.data()},
                       .logit = mix,
                       .row_index = {DType::kInt64, {slots}, tokens.data()},
                       .shared = {residual.dtype, {experts.shape.rows(), width}, residual.data},
                       .used = slots,
                       .batch = experts.shape.rows()};
  merge.y = y;
  if (merge.batch * width > 0) merger_->run(merge, call);
}

}  // namespace catlass
