// Lets SharedAttention run with the queries of only some of its new tokens.
#pragma once

#include "core/buffer.h"
#include "nodes/node.h"

namespace catlass {

// Stands for the node's call. In it, each sequence begins at its first chosen token, and the tokens that are
// not chosen have queries of zeros. Input 0 has the queries, and output 0 their results.
class ChosenQueries final : public Call {
 public:
  struct Ports {
    size_t q_lens, positions, parents, rows, ahead;
  };

  // Whether the input `rows` chooses anything but all tokens in their order.
  static bool are_needed(const Call& call, const Ports& ports);

  ChosenQueries(const Call& call, const Ports& ports);

  // Gives the node's output the chosen tokens' results.
  void finish() const;

  Tensor input(size_t index) const override;
  void* output(size_t, const Shape&) const override { return results_.data(); }
  void report(Cost cost) const override { call_.report(cost); }
  int threads() const override { return call_.threads(); }
  void run(const ParallelStep& step) const override { call_.run(step); }

 private:
  const Call& call_;
  const Ports ports_;
  const int64_t width_;
  int64_t tokens_ = 0;
  std::vector<int64_t> q_lens_, positions_, ahead_;
  std::vector<int64_t> places_;  // of each chosen token, among those that are left
  Buffer<float> queries_, results_;
};

}  // namespace catlass
