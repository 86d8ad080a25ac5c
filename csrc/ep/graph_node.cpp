#include "ep/graph_node.h"

#include "ep/read.h"

namespace catlass::ep {
namespace {

// For pairs of getters: one counts and the other fills an array.
template <class Item, class Owner, class Count, class Fill>
std::vector<const Item*> list(const OrtApi& api, const Owner* owner, Count count, Fill fill) {
  size_t size = 0;
  check(api, count(owner, &size));
  std::vector<const Item*> items(size);
  if (size > 0) check(api, fill(owner, items.data(), size));
  return items;
}

template <class Owner, class Get>
std::string text(const OrtApi& api, const Owner* owner, Get get) {
  const char* value = "";
  if (owner) check(api, get(owner, &value));
  return value;
}

template <class Count, class Fill>
std::vector<GraphValue> values(const OrtApi& api, const OrtNode* node, Count count, Fill fill) {
  std::vector<GraphValue> wrapped;
  for (const OrtValueInfo* value : list<OrtValueInfo>(api, node, count, fill))
    wrapped.push_back({&api, value});
  return wrapped;
}

}  // namespace

std::string GraphValue::name() const { return text(*api, handle, api->GetValueInfoName); }

StaticInput GraphValue::read() const {
  if (!handle) return {};
  bool constant = false;
  check(*api, api->ValueInfo_IsConstantInitializer(handle, &constant));
  if (constant) {
    const OrtValue* value = nullptr;
    check(*api, api->ValueInfo_GetInitializerValue(handle, &value));
    return {read_tensor(*api, value), true, true};
  }
  const OrtTypeInfo* type = nullptr;
  return succeeded(*api, api->GetValueInfoTypeInfo(handle, &type)) ? read_type(*api, type) : StaticInput{};
}

bool GraphValue::is_outer_constant() const {
  bool outer = false, constant = false;
  if (!handle) return false;
  check(*api, api->ValueInfo_IsFromOuterScope(handle, &outer));
  check(*api, api->ValueInfo_IsConstantInitializer(handle, &constant));
  return outer && constant;
}

std::optional<GraphNode> GraphValue::producer() const {
  const OrtNode* node = nullptr;
  if (!handle || !succeeded(*api, api->ValueInfo_GetValueProducer(handle, &node, nullptr)) || !node)
    return {};
  return GraphNode{api, node};
}

std::optional<GraphNode> GraphValue::only_user() const {
  bool is_output = false;
  size_t users = 0;
  check(*api, api->ValueInfo_IsGraphOutput(handle, &is_output));
  check(*api, api->ValueInfo_GetValueNumConsumers(handle, &users));
  if (is_output || users != 1) return {};
  const OrtNode* node = nullptr;
  int64_t index = 0;
  check(*api, api->ValueInfo_GetValueConsumers(handle, &node, &index, 1));
  return GraphNode{api, node};
}

std::vector<GraphNode> GraphNode::all(const OrtApi& api, const OrtGraph* graph) {
  std::vector<GraphNode> nodes;
  for (const OrtNode* node : list<OrtNode>(api, graph, api.Graph_GetNumNodes, api.Graph_GetNodes))
    nodes.push_back({&api, node});
  return nodes;
}

std::string GraphNode::name() const { return text(*api, handle, api->Node_GetName); }
std::string GraphNode::op_type() const { return text(*api, handle, api->Node_GetOperatorType); }

std::string GraphNode::domain() const {
  const std::string domain = text(*api, handle, api->Node_GetDomain);
  return domain == "ai.onnx" ? "" : domain;
}

std::vector<GraphValue> GraphNode::inputs() const {
  return values(*api, handle, api->Node_GetNumInputs, api->Node_GetInputs);
}
std::vector<GraphValue> GraphNode::outputs() const {
  return values(*api, handle, api->Node_GetNumOutputs, api->Node_GetOutputs);
}

GraphValue GraphNode::input(size_t index) const {
  const std::vector<GraphValue> all = inputs();
  return index < all.size() ? all[index] : GraphValue{api, nullptr};
}

const OrtOpAttr* GraphNode::attribute(const char* name) const {
  const OrtOpAttr* found = nullptr;
  return succeeded(*api, api->Node_GetAttributeByName(handle, name, &found)) ? found : nullptr;
}

std::vector<std::string> GraphNode::attribute_names() const {
  std::vector<std::string> names;
  for (const OrtOpAttr* attribute :
       list<OrtOpAttr>(*api, handle, api->Node_GetNumAttributes, api->Node_GetAttributes)) {
    names.push_back(text(*api, attribute, api->OpAttr_GetName));
  }
  return names;
}

}  // namespace catlass::ep
