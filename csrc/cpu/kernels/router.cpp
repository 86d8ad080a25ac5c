// Chooses experts. A token has a few hundred scores at most, so this needs no tile.
#include <cmath>
#include <numeric>

#include "cpu/kernels/function_kernel.h"
#include "cpu/kernels/reference.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// One lane's working memory.
template <class Real>
class Chooser {
 public:
  explicit Chooser(const RouterArgs& args)
      : args_(args),
        scores_(args.experts()),
        ratings_(args.experts()),
        group_ratings_(args.groups),
        order_(args.experts()) {}

  void route(int64_t token) {
    const bool has_nan = score(static_cast<const float*>(args_.logits.data) + token * args_.experts());
    if (args_.top_groups < args_.groups) drop_groups();
    const std::span<const int64_t> chosen = best(ratings_, args_.top_k);
    Real total = 0;
    for (const int64_t expert : chosen) total += scores_[expert];
    const Real factor = args_.normalize ? args_.scale / (total + Real(1e-20)) : args_.scale;
    for (int64_t place = token * args_.top_k; const int64_t expert : chosen) {
      args_.chosen[place] = expert;
      args_.mix[place++] = has_nan ? NAN : static_cast<float>(scores_[expert] * factor);
    }
  }

 private:
  // Returns whether any rating is NaN. Those become the lowest, so that sorting stays defined.
  bool score(const float* logits) {
    const Real largest = *std::max_element(logits, logits + args_.experts());
    Real total = 0;
    for (size_t i = 0; i < scores_.size(); ++i)
      total += scores_[i] =
          args_.sigmoid ? 1 / (1 + std::exp(-Real(logits[i]))) : std::exp(logits[i] - largest);
    bool has_nan = false;
    for (size_t i = 0; i < scores_.size(); ++i) {
      if (!args_.sigmoid) scores_[i] /= total;
      ratings_[i] = scores_[i] + (args_.bias ? static_cast<const float*>(args_.bias.data)[i] : 0);
      has_nan |= std::isnan(ratings_[i]);
      ratings_[i] = std::isnan(ratings_[i]) ? -kHuge : std::clamp(ratings_[i], -kHuge, kHuge);
    }
    return has_nan;
  }

  void drop_groups() {
    const int64_t size = args_.experts() / args_.groups;
    for (int64_t group = 0; group < args_.groups; ++group) {
      const std::span members = std::span(ratings_).subspan(group * size, size);
      group_ratings_[group] = 0;
      for (const int64_t expert : best(members, args_.group_top_k)) group_ratings_[group] += members[expert];
    }
    for (const int64_t group : best(group_ratings_, args_.groups).subspan(args_.top_groups))
      std::fill_n(ratings_.begin() + group * size, size, -INFINITY);
  }

  // The places of the highest ratings, in descending order; the lower place wins a tie.
  std::span<const int64_t> best(std::span<const Real> ratings, int64_t count) {
    const auto end = order_.begin() + ratings.size();
    std::iota(order_.begin(), end, 0);
    std::partial_sort(order_.begin(), order_.begin() + count, end, [&](int64_t a, int64_t b) {
      return ratings[a] > ratings[b] || (ratings[a] == ratings[b] && a < b);
    });
    return std::span(order_).first(count);
  }

  static constexpr Real kHuge = 1e30f;
  const RouterArgs& args_;
  std::vector<Real> scores_, ratings_, group_ratings_;
  std::vector<int64_t> order_;
};

template <class Real>
void choose_experts(const RouterArgs& args, const Executor& executor) {
  const int lanes = lanes_for_elements(executor, 16 * args.logits.shape.count());
  std::vector<Chooser<Real>> choosers(lanes, Chooser<Real>(args));
  for_each_item(executor, lanes, args.logits.shape.rows(),
                [&](int lane, int64_t token) { choosers[lane].route(token); });
}

}  // namespace

KernelList<RouterKernel> kernels(Of<RouterKernel>) {
  return {{{"basic", "threads share the tokens"}, kernel_of<choose_experts<float>>},
          {kReference, kernel_of<choose_experts<double>>}};
}

}  // namespace catlass::cpu
