#include "nodes/own/chosen_queries.h"

#include "ops/paged_batch.h"

namespace catlass {
namespace {

std::span<const int64_t> integers_of(const char* name, const Tensor& tensor) {
  if (tensor.shape.rank() != 1) fail(name, " has shape ", tensor.shape, ", but needs one axis");
  return {static_cast<const int64_t*>(tensor.data), static_cast<size_t>(tensor.shape[0])};
}

// Where each sequence's new tokens end.
std::vector<int64_t> ends_of(const Tensor& q_lens) {
  std::vector<int64_t> ends;
  for (const int64_t length : integers_of("q_lens", q_lens)) {
    if (length < 0 || length > INT32_MAX) fail("q_lens holds ", length, ", but needs 0 to ", INT32_MAX);
    ends.push_back((ends.empty() ? 0 : ends.back()) + length);
  }
  return ends;
}

}  // namespace

bool ChosenQueries::are_needed(const Call& call, const Ports& ports) {
  if (!call.input(ports.rows)) return false;
  const std::span<const int64_t> rows = integers_of("rows", call.input(ports.rows));
  const Shape q = call.input(0).shape;
  if (q.rank() != 2 || q[0] != std::ssize(rows))
    fail("q has shape ", q, ", but needs [", rows.size(), ", width], with a query for each of rows");
  for (int64_t index = 0; index < std::ssize(rows); ++index) {
    if (rows[index] != index) return true;
  }
  const std::vector<int64_t> ends = ends_of(call.input(ports.q_lens));
  return !ends.empty() && ends.back() != std::ssize(rows);
}

ChosenQueries::ChosenQueries(const Call& call, const Ports& ports)
    : call_(call), ports_(ports), width_(call.input(0).shape[1]) {
  const std::span<const int64_t> rows = integers_of("rows", call.input(ports.rows));
  const std::vector<int64_t> ends = ends_of(call.input(ports.q_lens));
  const int64_t all_tokens = ends.empty() ? 0 : ends.back();
  const int64_t* positions = per_token("positions", call.input(ports.positions), all_tokens);
  const int64_t* ahead = per_token("ahead", call.input(ports.ahead), all_tokens);
  const auto sequence_of = [&](int64_t row) { return std::ranges::upper_bound(ends, row) - ends.begin(); };

  std::vector<int64_t> firsts = ends;
  for (const int64_t row : rows) {
    if (row < 0 || row >= all_tokens) fail("rows holds ", row, ", but there are ", all_tokens, " new tokens");
    firsts[sequence_of(row)] = std::min(firsts[sequence_of(row)], row);
  }
  // Parents are counted from a sequence's first new token, so a step with a tree keeps all tokens.
  const bool has_tree = per_token("parents", call.input(ports.parents), all_tokens) != nullptr;
  std::vector<int64_t> dropped;  // up to each sequence's first token that is left
  for (size_t sequence = 0; sequence < ends.size(); ++sequence) {
    const int64_t first = has_tree ? tokens_ : firsts[sequence];
    dropped.push_back(first - tokens_);
    q_lens_.push_back(ends[sequence] - first);
    tokens_ += q_lens_.back();
    if (positions) positions_.insert(positions_.end(), positions + first, positions + ends[sequence]);
    if (ahead) ahead_.insert(ahead_.end(), ahead + first, ahead + ends[sequence]);
  }
  for (const int64_t row : rows) places_.push_back(row - dropped[sequence_of(row)]);

  queries_ = Buffer<float>(checked_product(tokens_, width_));
  results_ = Buffer<float>(tokens_ * width_);
  std::fill_n(queries_.data(), tokens_ * width_, 0.0f);
  const float* chosen = static_cast<const float*>(call.input(0).data);
  for (size_t index = 0; index < places_.size(); ++index)
    std::copy_n(chosen + index * width_, width_, queries_.data() + places_[index] * width_);
}

Tensor ChosenQueries::input(size_t index) const {
  if (index == 0) return {DType::kFloat32, {tokens_, width_}, queries_.data()};
  if (index == ports_.q_lens) return {DType::kInt64, {std::ssize(q_lens_)}, q_lens_.data()};
  if (index == ports_.positions) return {DType::kInt64, {std::ssize(positions_)}, positions_.data()};
  if (index == ports_.ahead) return {DType::kInt64, {std::ssize(ahead_)}, ahead_.data()};
  return call_.input(index);
}

void ChosenQueries::finish() const {
  float* y = static_cast<float*>(call_.output(0, call_.input(0).shape));
  for (const int64_t place : places_) y = std::copy_n(results_.data() + place * width_, width_, y);
}

}  // namespace catlass
