// Follows the arithmetic that exporters do on shapes, far enough to tell that two sizes are the same.
#pragma once

#include <map>

#include "ep/graph_node.h"

namespace catlass::ep {

// A number times some unknowns, none of which is negative.
struct Size {
  int64_t factor = 1;
  std::vector<std::string> unknowns = {};  // sorted

  bool operator==(const Size&) const = default;
  bool is_number() const { return unknowns.empty(); }
  Size times(const Size& other) const;
  Size divided(int64_t divisor) const;  // rounded down
  // Nothing unless the divisor is plainly a factor.
  std::optional<Size> over(const Size& divisor) const;
};

using Sizes = std::optional<std::vector<Size>>;

class SymbolicShapes {
 public:
  // Nothing if even the rank is unknown.
  Sizes shape(const GraphValue& value);
  // Of a small tensor of integers.
  Sizes elements(const GraphValue& value);
  std::optional<Size> only_element(const GraphValue& value);
  // A list of plain numbers, from an input or else from an attribute, as the op's version has it.
  std::optional<Integers> numbers(const GraphNode& node, size_t input, const char* attribute);
  // What a Reshape makes of an input of these sizes, with each 0 and -1 worked out where they allow it.
  Sizes reshaped(const GraphNode& reshape, const Sizes& input);

 private:
  Sizes remembered(std::map<std::string, Sizes>& known, const GraphValue& value,
                   Sizes (SymbolicShapes::*find)(const GraphValue&));
  Sizes find_shape(const GraphValue& value);
  Sizes shape_from(const GraphNode& node, const GraphValue& output);
  Sizes shape_along_axis(const GraphNode& node, const GraphValue& output, std::vector<Size> sizes);
  Sizes product_shape(const GraphNode& node, const std::string& name);
  Sizes find_elements(const GraphValue& value);
  Sizes part_of(const GraphNode& node);
  Sizes elementwise(const GraphNode& node);

  std::map<std::string, Sizes> shapes_, elements_;
  int depth_ = 0;
};

}  // namespace catlass::ep
