// What a decoder's attention has in common, whatever its cache.
#pragma once

#include "nodes/op_def.h"
#include "ops/paged_batch.h"

namespace catlass {

// The rotary embedding that a node's attributes describe.
class Rotation {
 public:
  explicit Rotation(const Node& node)
      : scale_(node.real("rotary_scale")), interleaved_(node.flag("rotary_interleaved")) {}

  // Fills args.rotary. `frequencies` may be left out. Without `positions`, a token's position is its depth.
  void apply(const Tensor& frequencies, const Memory& memory, AttentionArgs& args,
             const int64_t* positions = nullptr) const;

 private:
  float scale_;
  bool interleaved_;
};

// A node's first three inputs are qkv, the keys' cache and the values', with the KV heads on axis 1.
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
  // Both take the number of KV heads and their size from the cache, and check qkv against them. Without
  // `appends`, qkv holds only queries. read_padded also reads the sequences from the mask.
  AttentionArgs read_padded(const Tensor& qkv, const Tensor& keys, const Tensor& values, const Tensor& mask,
                            bool appends) const;
  AttentionArgs measure_paged(const Tensor& qkv, const Tensor& keys, const Tensor& values,
                              bool appends) const;
  // Fills in the sequences of a paged call and their rotation. Both paged ops end with these two inputs.
  enum : size_t { kPositions = 8, kParents };
  void place_tokens(const Call& call, const PagedBatch& batch, const Tensor& frequencies,
                    AttentionArgs& args) const;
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
