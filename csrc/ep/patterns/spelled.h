// What the patterns for attention and for the rotary embedding share.
#pragma once

#include "ep/patterns/match.h"
#include "ep/patterns/shapes.h"

namespace catlass::ep {

inline const Integers kInOrder = {0, 1, 2, 3};

// The permutation of a Transpose that has this many axes.
std::optional<Integers> order_of(const MaybeNode& transpose, size_t rank = 4);

// The start and the end of a Slice that cuts only the last axis.
std::optional<std::pair<Size, Size>> cut_of(const MaybeNode& slice, SymbolicShapes& shapes);

// x * cos + concat(-second half of x, first half) * sin
struct SpelledRotary {
  GraphValue x, cos, sin;
  int64_t half;  // 0 if the graph takes it from the size
  GraphNode sum;
  std::vector<GraphNode> nodes;
};
std::optional<SpelledRotary> find_rotary(const GraphNode& negation, SymbolicShapes& shapes);

std::optional<Group> match_attention(const GraphNode& softmax, SymbolicShapes& shapes);

}  // namespace catlass::ep
