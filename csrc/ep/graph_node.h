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
  bool operator==(const GraphValue& other) const { return name() == other.name(); }
  // Its type and shape. `read` also loads a constant's data.
  StaticInput declared() const;
  StaticInput read() const;
  bool is_constant() const;
  bool is_outer_constant() const;
  bool is_graph_output() const;
  std::optional<GraphNode> producer() const;
  std::vector<GraphNode> users() const;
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
  GraphValue output() const;  // the first
  int since_version() const;
  const OrtOpAttr* attribute(const char* name) const;
  int64_t integer(const char* name, int64_t fallback) const;
  std::optional<Integers> integers(const char* name) const;
  std::vector<std::string> attribute_names() const;
};

}  // namespace catlass::ep
