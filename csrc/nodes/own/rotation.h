// What a decoder's attention and LatentAppend do with new tokens: rotate them, and add them to a pool.
#pragma once

#include "core/buffer.h"
#include "nodes/op_def.h"

namespace catlass {

// Where tokens lie in an image. Some rotary pairs then also turn by a token's row, and others by its column.
struct Places {
  // Checks the inputs `places` and `pair_axes`. Without places, or with none in them, this is empty.
  static Places of(const Tensor& places, const Tensor& pair_axes, const Tensor& frequencies, int64_t tokens);

  bool operator==(const Places&) const = default;
  bool empty() const { return rows_and_columns.empty(); }
  // What a token's place adds to its position for a pair.
  int64_t shift(int64_t token, int64_t pair) const {
    return empty() || axes[pair] == 0 ? 0 : rows_and_columns[2 * token + axes[pair] - 1];
  }

  std::vector<int64_t> rows_and_columns;
  std::vector<int64_t> axes;
};

// The rotary embedding that a node's attributes describe.
class Rotation {
 public:
  Rotation(float scale, bool interleaved) : scale_(scale), interleaved_(interleaved) {}
  explicit Rotation(const Node& node)
      : Rotation(node.real("rotary_scale"), node.flag("rotary_interleaved")) {}

  // Fills args.rotary. `frequencies` may be left out. Without `positions`, a token's position is its depth.
  void apply(const Tensor& frequencies, const int64_t* positions, AttentionArgs& args,
             Places places = {}) const;
  // The same for an encoder, whose queries and keys are both turned: by their places in an image if those are
  // given, and otherwise by their order in their sequence.
  void apply_to_encoder(const Tensor& frequencies, Places places, AttentionArgs& args) const;

 private:
  float scale_;
  bool interleaved_;
};

// Returns the output for a pool, with the past in it. An output that is bound to its input is not copied.
inline void* updated_pool(const Call& call, size_t output, const Tensor& past) {
  void* present = call.output(output, past.shape);
  if (present != past.data) copy_bytes(present, past.data, past.shape.count() * size_of(past.dtype));
  return present;
}

}  // namespace catlass
