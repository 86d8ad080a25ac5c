// Follows attention's queries, keys and values back through the nodes that only arrange or scale them.
#pragma once

#include "ep/patterns/spelled.h"

namespace catlass::ep {

// How much a match takes in. Each step adds to those before it, and fails if other nodes need the same
// values.
enum class Reach { kProducts, kTransposes, kReshapes, kRotary };

// A tensor, with its stored axis for each of batch, heads, tokens and size.
struct Arranged {
  GraphValue value;
  Integers axes;

  bool operator==(const Arranged&) const = default;
};

struct AttentionOperand : Arranged {
  Sizes sizes = {};  // of batch, heads, tokens and size
  int64_t repeats = 1;
  // If set, `value` has three axes, and its last holds parts of several heads each. These are a head's size,
  // the number of parts, and this operand's part. `axes` then refers to [batch, tokens, heads, size].
  Integers columns = {};
  std::vector<Arranged> tables = {};  // the cosines and sines that turn it
};

class OperandTracer {
 public:
  OperandTracer(Match& match, SymbolicShapes& shapes, Reach reach)
      : match_(match), shapes_(shapes), reach_(reach) {}

  AttentionOperand trace(const GraphValue& value, const Integers& axes, bool is_in_scores);
  // Goes past a product with one number, if `value` is one.
  bool skip_factor(GraphValue& value);

  // What the scores are multiplied by: this number, and up to two that only a run knows.
  float scale = 1;
  std::vector<GraphValue> factors;

 private:
  std::optional<float> fold(const GraphValue& value, std::vector<GraphNode>& nodes, int depth = 0);
  bool reshapes_to(const GraphNode& reshape, const std::vector<Size>& sizes);
  bool skip_transpose(AttentionOperand& operand);
  bool skip_flat_transpose(AttentionOperand& operand);
  bool skip_repeat(AttentionOperand& operand);
  bool skip_rotary(AttentionOperand& operand);
  bool has_equal_halves(GraphValue table);
  std::optional<int64_t> head_size_after(const MaybeNode& reshape, size_t rank);
  bool skip_heads(AttentionOperand& operand);
  bool skip_packed_heads(AttentionOperand& operand);

  Match& match_;
  SymbolicShapes& shapes_;
  const Reach reach_;
};

// The same table before any transposes, which onnxruntime moves about.
Arranged untransposed(Arranged table);

}  // namespace catlass::ep
