// What a decoder's attention and LatentAppend do with new tokens: rotate them, and add them to a pool.
#pragma once

#include "nodes/op_def.h"

namespace catlass {

// The rotary embedding that a node's attributes describe.
class Rotation {
 public:
  Rotation(float scale, bool interleaved) : scale_(scale), interleaved_(interleaved) {}
  explicit Rotation(const Node& node)
      : Rotation(node.real("rotary_scale"), node.flag("rotary_interleaved")) {}

  // Fills args.rotary. `frequencies` may be left out. Without `positions`, a token's position is its depth.
  void apply(const Tensor& frequencies, const int64_t* positions, const Memory& memory,
             AttentionArgs& args) const;
  // The same for an encoder, whose queries and keys are both turned by their places in their sequence.
  void apply_in_order(const Tensor& frequencies, AttentionArgs& args) const;

 private:
  float scale_;
  bool interleaved_;
};

// Returns the output for a pool, with the past in it. An output that is bound to its input is not copied.
inline void* updated_pool(const Call& call, size_t output, const Tensor& past) {
  void* present = call.output(output, past.shape);
  if (present != past.data) call.memory().copy(present, past.data, past.shape.count() * size_of(past.dtype));
  return present;
}

}  // namespace catlass
