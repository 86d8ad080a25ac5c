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

  std::vector<std::span<const std::byte>> own_memory() const override {
    return {memory_of(*this), memory_of(*kernel_)};
  }
  const char* compute() const override { return rounds_ ? "int8_attention" : "fp32"; }

  static std::vector<AttributeDef> attributes();
  static std::vector<DType> cache_types() { return {DType::kFloat32, DType::kFloat16, DType::kInt8}; }
  static Extent output_width(const Node& node);

 protected:
  // Both take the heads and their size from the cache, and check qkv against them. Without `appends` it holds
  // only queries. The first also reads the sequences from the mask.
  AttentionArgs read_padded(const Tensor& qkv, const Tensor& keys, const Tensor& values, const Tensor& mask,
                            bool appends) const;
  AttentionArgs measure_paged(const Tensor& qkv, const Tensor& keys, const Tensor& values,
                              bool appends) const;
  static Heads pages_of(const Tensor& pool);

  std::unique_ptr<AttentionKernel> kernel_;
  Rotation rotation_;
  int64_t q_heads_, window_;

 private:
  AttentionArgs measure(const Tensor& qkv, const Tensor& cache, bool appends) const;

  float scale_, softcap_, growth_;
  int64_t growth_period_;
  bool rounds_;
};

}  // namespace catlass
