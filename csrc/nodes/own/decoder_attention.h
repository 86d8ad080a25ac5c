// What a decoder's attention has in common, whatever its cache.
#pragma once

#include "nodes/op_def.h"

namespace catlass {

// The rotary embedding that a node's attributes describe.
class Rotation {
 public:
  explicit Rotation(const Node& node)
      : scale_(node.real("rotary_scale")), interleaved_(node.flag("rotary_interleaved")) {}

  // Fills args.rotary from the sequences' positions. `frequencies` may be left out.
  void apply(const Tensor& frequencies, const Memory& memory, AttentionArgs& args) const;

 private:
  float scale_;
  bool interleaved_;
};

// Its first three inputs are qkv, the keys' cache and the values', with the KV heads on axis 1.
class DecoderAttention : public Adapter {
 public:
  DecoderAttention(const Node& node, const KernelChoice& choice);

  static std::vector<AttributeDef> attributes();
  static std::vector<DType> cache_types() { return {DType::kFloat32, DType::kFloat16, DType::kInt8}; }
  static Extent output_width(const Node& node);

 protected:
  // Takes the heads and their size from the cache, and checks qkv against them.
  AttentionArgs measure(const Tensor& qkv, const Tensor& cache) const;

  std::unique_ptr<AttentionKernel> kernel_;
  Rotation rotation_;
  int64_t q_heads_, window_;
  float scale_, softcap_;
};

}  // namespace catlass
