#include "nodes/own/rotation.h"

#include <cmath>
#include <utility>

namespace catlass {
namespace {

constexpr int64_t kMostKeptAngles = 1 << 18;

// All that decides the cosines and sines of a run.
struct Angles {
  std::vector<float> frequencies;
  // For each token, where its frequencies start, and its position.
  std::vector<std::pair<int64_t, int64_t>> tokens;
  int64_t pairs;
  float scale;
  Places places;

  bool operator==(const Angles&) const = default;

  void compute(Rotary& rotary) const {
    for (int64_t token = 0; token < std::ssize(tokens); ++token) {
      const auto [first, position] = tokens[token];
      for (int64_t pair = 0; pair < pairs; ++pair) {
        const float shifted = static_cast<float>(position) + static_cast<float>(places.shift(token, pair));
        const float angle = shifted * frequencies[first + pair];
        rotary.cos.push_back(std::cos(angle) * scale);
        rotary.sin.push_back(std::sin(angle) * scale);
      }
    }
  }
};

// Every layer asks for the same angles while the other threads wait, so the last results are kept. Local and
// global layers may take turns with two sets of frequencies.
void compute_or_recall(Angles angles, Rotary& rotary) {
  struct Result {
    Angles angles;
    std::vector<float> cos, sin;
  };
  thread_local std::array<Result, 2> last = {};
  if (const auto kept = std::ranges::find(last, angles, &Result::angles); kept != last.end()) {
    rotary.cos = kept->cos;
    rotary.sin = kept->sin;
    return;
  }
  angles.compute(rotary);
  if (std::ssize(rotary.cos) > kMostKeptAngles) return;
  Result result = {std::move(angles), rotary.cos, rotary.sin};
  last[1] = std::exchange(last[0], std::move(result));
}

}  // namespace

Places Places::of(const Tensor& places, const Tensor& pair_axes, const Tensor& frequencies, int64_t tokens) {
  if (!places || places.shape.count() == 0) return {};
  if (places.shape != Shape{tokens, 2})
    fail("places has shape ", places.shape, ", but must be empty or [", tokens, ", 2]");
  if (!pair_axes || !frequencies || frequencies.shape.rank() < 1 ||
      pair_axes.shape != Shape{frequencies.shape[-1]})
    fail("places needs frequencies, and pair_axes with an entry for each of them");
  const auto listed = [](const Tensor& tensor) {
    const int64_t* data = static_cast<const int64_t*>(tensor.data);
    return std::vector<int64_t>(data, data + tensor.shape.count());
  };
  Places result = {listed(places), listed(pair_axes)};
  for (const int64_t axis : result.axes) {
    if (axis < 0 || axis > 2) fail("pair_axes holds ", axis, ", but may hold only 0, 1 and 2");
  }
  return result;
}

void Rotation::apply(const Tensor& frequencies, const int64_t* positions, AttentionArgs& args,
                     Places places) const {
  if (!frequencies) return;
  const Shape& shape = frequencies.shape;
  const int64_t batch = std::ssize(args.sequences);
  if (shape.rank() != 1 && (shape.rank() != 2 || shape[0] != batch))
    fail("frequencies has shape ", shape, ", but needs one axis, or a row for each of the ", batch,
         " sequences");
  Rotary& rotary = args.rotary;
  rotary.pairs = shape[-1];
  rotary.interleaved = interleaved_;
  args.check_heads();
  const float* given = static_cast<const float*>(frequencies.data);
  const int64_t stride = shape.rank() == 2 ? rotary.pairs : 0;
  Angles angles = {{given, given + shape.count()}, {}, rotary.pairs, scale_, std::move(places)};
  for (int64_t index = 0; index < batch; ++index) {
    rotary.starts.push_back(std::ssize(angles.tokens));
    for (const Range& keys : args.sequences[index].visible) {
      const int64_t position = positions ? *positions++ : std::max<int64_t>(keys.end - 1, 0);
      if (position < 0)
        fail("positions[", angles.tokens.size(), "] is ", position, ", but must not be negative");
      angles.tokens.emplace_back(index * stride, position);
    }
  }
  compute_or_recall(std::move(angles), rotary);
}

void Rotation::apply_to_encoder(const Tensor& frequencies, Places places, AttentionArgs& args) const {
  if (frequencies.shape.rank() != 1)
    fail("frequencies has shape ", frequencies.shape, ", but needs one axis");
  Rotary& rotary = args.rotary;
  rotary.pairs = frequencies.shape[0];
  rotary.interleaved = interleaved_;
  rotary.turns_keys = true;
  rotary.starts.assign(args.sequences.size(), 0);
  args.check_heads();
  const float* given = static_cast<const float*>(frequencies.data);
  Angles angles = {{given, given + rotary.pairs}, {}, rotary.pairs, scale_, std::move(places)};
  if (angles.places.empty()) {
    for (int64_t position = 0; position < args.queries; ++position) angles.tokens.emplace_back(0, position);
  } else {
    for (size_t index = 0; index < args.sequences.size(); ++index) {
      rotary.starts[index] = std::ssize(angles.tokens);
      angles.tokens.resize(angles.tokens.size() + args.sequences[index].visible.size());
    }
  }
  compute_or_recall(std::move(angles), rotary);
}

}  // namespace catlass
