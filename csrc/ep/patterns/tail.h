// The nodes behind a matmul that its epilogue can run.
#pragma once

#include <functional>

#include "ep/patterns/match.h"

namespace catlass::ep {

// Whether a node is free to become part of a group.
using MayJoin = std::function<bool(const GraphNode&)>;

// Whether the value is a constant with one float for each column.
bool is_constant_row(const GraphValue& value, int64_t columns);

// Grows from a value towards the graph's outputs. Each `take_` function takes in the nodes that it looks for,
// and says so, if no other node reads the values between them.
class Tail {
 public:
  // `columns` is the size of the last axis of `start`.
  Tail(const GraphValue& start, int64_t columns, MayJoin may_join);

  // Also takes the activation, where one node has both.
  bool take_bias();
  bool take_activation();
  // The residual's shape is known only in a run, so it may still broadcast. nodes/residual.h sees to that.
  bool take_residual();
  // Takes these nodes, whose result is `result`.
  bool take(const std::vector<MaybeNode>& more, const GraphValue& result);

  std::vector<GraphNode> nodes;
  GraphValue output;
  GraphValue bias;  // this and the residual have no handle until they are taken
  GraphValue residual;
  Activation activation = Activation::kNone;

 private:
  int64_t columns_;
  MayJoin may_join_;
};

}  // namespace catlass::ep
