// A node as the provider sees it while claiming.
#pragma once

#include <vector>

#include "ep/ort.h"
#include "nodes/op_def.h"

namespace catlass::ep {

struct GraphNode;

// An input or output; the handle is null if it is left out.
struct GraphValue {
  const OrtApi* api;
  const OrtValueInfo* handle;

  std::string name() const;
  StaticInput read() const;
  bool is_outer_constant() const;
  std::optional<GraphNode> producer() const;
  // The node that uses this value, if nothing else does.
  std::optional<GraphNode> only_user() const;
};

struct GraphNode {
  const OrtApi* api;
  const OrtNode* handle;

  static std::vector<GraphNode> all(const OrtApi& api, const OrtGraph* graph);

  std::string name() const;
  std::string domain() const;
  std::string op_type() const;
  bool is(std::string_view onnx_op_type) const { return domain().empty() && op_type() == onnx_op_type; }
  std::vector<GraphValue> inputs() const;
  GraphValue input(size_t index) const;
  std::vector<GraphValue> outputs() const;
  const OrtOpAttr* attribute(const char* name) const;
  std::vector<std::string> attribute_names() const;
};

}  // namespace catlass::ep
