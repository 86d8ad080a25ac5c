#include "ops/guessed_rows.h"

namespace catlass {
namespace {

// Null for an empty tensor.
const int64_t* integers_of(const Tensor& tensor) {
  return tensor.shape.count() > 0 ? static_cast<const int64_t*>(tensor.data) : nullptr;
}

void require_shape_or_empty(const char* name, const Tensor& tensor, const Shape& shape) {
  if (tensor.shape != shape && tensor.shape != Shape{0})
    fail(name, " has shape ", tensor.shape, ", but needs ", shape, " or [0]");
}

void append(std::vector<Range>& runs, int64_t row) {
  if (runs.empty() || runs.back().end != row) runs.push_back({row, row});
  ++runs.back().end;
}

// The children of the last certain token, and then those of each guess, as indices among the guesses.
using Children = std::vector<std::vector<int64_t>>;

Children read_children(const int64_t* parents, int64_t certain, int64_t tokens, int64_t sequence) {
  Children children(tokens - certain + 1);
  for (int64_t token = parents ? 0 : certain; token < tokens; ++token) {
    const int64_t parent = parents ? parents[token] : token - 1;
    const int64_t lowest = std::min(token, certain) - 1;
    if (parent < lowest || parent >= token)
      fail("parents holds ", parent, " for new token ", token, " of sequence ", sequence, ", but needs ",
           lowest, " to ", token - 1, ", since only guesses can branch");
    if (token >= certain) children[parent - certain + 1].push_back(token - certain);
  }
  return children;
}

std::vector<GuessedRows::Stretch> stretches_of(const Children& children, int64_t first_row) {
  struct Start {
    int64_t guess, forks;
  };
  std::vector<Start> starts;
  for (const int64_t guess : children[0]) starts.push_back({guess, 0});
  std::vector<GuessedRows::Stretch> stretches;
  while (!starts.empty()) {
    int64_t guess = starts.back().guess;
    GuessedRows::Stretch stretch = {{}, starts.back().forks};
    starts.pop_back();
    append(stretch.runs, first_row + guess);
    while (children[guess + 1].size() == 1) {
      guess = children[guess + 1][0];
      append(stretch.runs, first_row + guess);
    }
    for (const int64_t child : children[guess + 1]) starts.push_back({child, stretch.forks + 1});
    stretch.is_leaf = children[guess + 1].empty();
    stretches.push_back(std::move(stretch));
  }
  return stretches;
}

}  // namespace

GuessedRows::GuessedRows(const TokenRuns& tokens, const Inputs& inputs, std::vector<Source> sources,
                         float* present)
    : sources_(std::move(sources)),
      past_(static_cast<const float*>(inputs.past_guesses.data)),
      present_(present) {
  for (const Source& source : sources_) width_ += source.width;
  const Shape& saved = inputs.past_guesses.shape;
  if (saved.rank() != 3 || (saved[0] != tokens.sequences() && saved[0] != 0) || saved[2] != width_)
    fail("past_guesses has shape ", saved, ", but needs [", tokens.sequences(), " or 0, slots, ", width_,
         "]");
  require_shape("accepted", inputs.accepted, {saved[0], saved[1]});
  require_shape_or_empty("guess_counts", inputs.guess_counts, {tokens.sequences()});
  require_shape_or_empty("parents", inputs.parents, {tokens.rows});
  int64_t row = 0;
  for (int64_t sequence = 0; sequence < tokens.sequences(); ++sequence) {
    const std::span<const Range> runs = tokens.of(sequence);
    const Range rows = runs.empty() ? Range{row, row} : runs.front();
    add_sequence(rows, inputs);
    row = rows.end;
  }
  if (present_ != past_) std::copy_n(past_, saved.count(), present_);
}

void GuessedRows::add_sequence(Range rows, const Inputs& inputs) {
  const int64_t index = std::ssize(sequences_);
  const int64_t* flags = integers_of(inputs.accepted);
  const int64_t* counts = integers_of(inputs.guess_counts);
  const int64_t* parents = integers_of(inputs.parents);
  const int64_t slots = flags ? inputs.accepted.shape[1] : 0;
  const int64_t count = counts ? counts[index] : 0;
  if (count < 0 || count > std::min(rows.size(), slots))
    fail("guess_counts[", index, "] is ", count, ", but the sequence has ", rows.size(),
         " new tokens, and past_guesses has ", slots, " slots for it");
  Sequence& sequence = sequences_.emplace_back();
  for (int64_t slot = index * slots; slot < (index + 1) * slots; ++slot) {
    if (flags[slot] & ~int64_t{1}) fail("accepted holds ", flags[slot], ", but may hold only 0 and 1");
    if (flags[slot]) append(sequence.accepted, slot);
  }
  sequence.certain = {rows.begin, rows.end - count};
  const Children children =
      read_children(parents ? parents + rows.begin : nullptr, sequence.certain.size(), rows.size(), index);
  sequence.stretches = stretches_of(children, sequence.certain.end);
  for (const Stretch& stretch : sequence.stretches)
    spare_states_ = std::max(spare_states_, stretch.forks + 1);
  for (int64_t guess = 0; guess < count; ++guess)
    saves_.push_back({sequence.certain.end + guess, index * slots + guess});
  if (count > 0 || !sequence.accepted.empty()) is_empty_ = false;
}

void GuessedRows::save(int64_t guess) const {
  float* to = present_ + saves_[guess].slot * width_;
  for (const Source& source : sources_)
    to = std::copy_n(source.data + saves_[guess].row * source.stride, source.width, to);
}

}  // namespace catlass
