// What the stock attention and rotary ops share.
#pragma once

#include "core/buffer.h"
#include "core/floats.h"
#include "nodes/op_def.h"

namespace catlass {

// An operand's sizes as [batch, heads, tokens, size], however it is stored.
struct HeadsInput {
  HeadsInput(const char* name, const Tensor& tensor, int64_t head_count) {
    if (tensor.shape.rank() == 4) {
      shape = tensor.shape;
      heads = Heads::head_major(tensor);
    } else if (tensor.shape.rank() == 3 && head_count > 0 && tensor.shape[2] % head_count == 0) {
      shape = {tensor.shape[0], head_count, tensor.shape[1], tensor.shape[2] / head_count};
      heads = Heads::token_major(tensor, shape[3]);
    } else {
      fail(name, " has shape ", tensor.shape,
           ", but needs four axes, or three and a number of heads that divides the last");
    }
  }

  Shape shape;
  Heads heads;
};

inline bool may_round_attention(const Node& node, const KernelChoice& choice) {
  const bool is_asked = node.precision == Precision::kInt8 || node.precision == Precision::kInt4;
  return is_asked && choice.options.compute != Compute::kFp32;
}

// The base of an attention op on float keys and values, to which the option `weights` gives integer products.
class FloatAttention : public KernelAdapter<AttentionKernel> {
 public:
  const char* compute() const override { return may_round_ ? "int8_attention" : "fp32"; }
  std::optional<Precision> precision() const override {
    return may_round_ ? Precision::kInt8 : Precision::kStored;
  }

 protected:
  FloatAttention(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), may_round_(may_round_attention(node, choice)) {}

  // Skips the keys that a mask hides, and runs the kernel.
  void attend(AttentionArgs& args, const Call& call) const {
    args.may_round = may_round_;
    if (!args.scores) args.trim_to_mask();
    run_and_report(args, call);
  }

  const bool may_round_;
};

// A cache that each run makes anew: the past inputs and the new tokens go to outputs 1 and 2.
class GrowingCache {
 public:
  // Makes that the keys and values to attend to. Returns the length of the past.
  int64_t add(const Call& call, size_t past_index, const bool (&wanted)[2], const HeadsInput& k,
              const HeadsInput& v, AttentionArgs& args);

 private:
  Buffer<float> unwanted_[2];
};

// What GroupQueryAttention and PagedAttention share. Their new tokens are inputs 0 to 2, or all in the first.
class StockDecoderAttention : public KernelAdapter<AttentionKernel> {
 protected:
  // `gains` is the input with the queries' gains, and the keys' come next.
  StockDecoderAttention(const Node& node, const KernelChoice& choice, size_t gains);

  // Each is [..., width]. A part's heads start at its `first` column.
  struct Part {
    Tensor tensor;
    int64_t first = 0;
  };
  struct Parts {
    Part q, k, v;
    std::vector<float> normed[2];
  };
  // Also sets the sizes of heads.
  Parts read_new_tokens(const Call& call, int rank, AttentionArgs& args) const;

  const int64_t window_;
  const float scale_;
  const bool rotates_;
  AttentionArgs fixed_;  // what the attributes decide

 private:
  void normalize(const Call& call, size_t index, int64_t heads, int64_t size, Part& part,
                 std::vector<float>& normed) const;

  std::unique_ptr<NormKernel> norm_;
  size_t gains_;
  float epsilons_[2];
};

// Adds a row of each table, [positions, pairs], to a rotary embedding.
void add_rotation(const Tensor& cos, const Tensor& sin, int64_t position, Rotary& rotary);

}  // namespace catlass
