#include "ep/graph_node.h"

#include "ep/outer_constant.h"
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

template <class Wrapper, class Handle>
std::vector<Wrapper> wrap(const OrtApi& api, const std::vector<const Handle*>& handles) {
  std::vector<Wrapper> wrapped;
  for (const Handle* handle : handles) wrapped.push_back({&api, handle});
  return wrapped;
}

template <class Ask>
bool holds(const GraphValue& value, Ask ask) {
  bool answer = false;
  if (value.handle) check(*value.api, ask(value.handle, &answer));
  return answer;
}

}  // namespace

std::string GraphValue::name() const { return text(*api, handle, api->GetValueInfoName); }

StaticInput GraphValue::declared() const {
  const OrtTypeInfo* type = nullptr;
  return handle && succeeded(*api, api->GetValueInfoTypeInfo(handle, &type)) ? read_type(*api, type)
                                                                             : StaticInput{};
}

StaticInput GraphValue::read() const {
  if (!is_constant()) return declared();
  if (const auto stored = is_outer_constant() ? read_outer_constant(*this) : std::nullopt) return *stored;
  const OrtValue* value = nullptr;
  check(*api, api->ValueInfo_GetInitializerValue(handle, &value));
  return {read_tensor(*api, value), true, true};
}

bool GraphValue::is_constant() const { return holds(*this, api->ValueInfo_IsConstantInitializer); }
bool GraphValue::is_outer_constant() const {
  return is_constant() && holds(*this, api->ValueInfo_IsFromOuterScope);
}
bool GraphValue::is_graph_output() const { return holds(*this, api->ValueInfo_IsGraphOutput); }

std::optional<GraphNode> GraphValue::producer() const {
  const OrtNode* node = nullptr;
  if (!handle || !succeeded(*api, api->ValueInfo_GetValueProducer(handle, &node, nullptr)) || !node)
    return {};
  return GraphNode{api, node};
}

std::vector<GraphNode> GraphValue::users() const {
  size_t count = 0;
  if (!handle || !succeeded(*api, api->ValueInfo_GetValueNumConsumers(handle, &count)) || count == 0)
    return {};
  std::vector<const OrtNode*> nodes(count);
  std::vector<int64_t> ports(count);
  check(*api, api->ValueInfo_GetValueConsumers(handle, nodes.data(), ports.data(), count));
  return wrap<GraphNode>(*api, nodes);
}

std::optional<GraphNode> GraphValue::only_user() const {
  const std::vector<GraphNode> all = users();
  return all.size() == 1 && !is_graph_output() ? std::optional(all[0]) : std::nullopt;
}

std::vector<GraphNode> GraphNode::all(const OrtApi& api, const OrtGraph* graph) {
  return wrap<GraphNode>(api, list<OrtNode>(api, graph, api.Graph_GetNumNodes, api.Graph_GetNodes));
}

std::string GraphNode::name() const { return text(*api, handle, api->Node_GetName); }
std::string GraphNode::op_type() const { return text(*api, handle, api->Node_GetOperatorType); }

std::string GraphNode::domain() const {
  const std::string domain = text(*api, handle, api->Node_GetDomain);
  return domain == "ai.onnx" ? "" : domain;
}

std::vector<GraphValue> GraphNode::inputs() const {
  return wrap<GraphValue>(*api,
                          list<OrtValueInfo>(*api, handle, api->Node_GetNumInputs, api->Node_GetInputs));
}
std::vector<GraphValue> GraphNode::outputs() const {
  return wrap<GraphValue>(*api,
                          list<OrtValueInfo>(*api, handle, api->Node_GetNumOutputs, api->Node_GetOutputs));
}

GraphValue GraphNode::input(size_t index) const {
  const std::vector<GraphValue> all = inputs();
  return index < all.size() ? all[index] : GraphValue{api, nullptr};
}

GraphValue GraphNode::output() const {
  const std::vector<GraphValue> all = outputs();
  return all.empty() ? GraphValue{api, nullptr} : all[0];
}

int GraphNode::since_version() const {
  int version = 0;
  check(*api, api->Node_GetSinceVersion(handle, &version));
  return version;
}

int64_t GraphNode::integer(const char* name, int64_t fallback) const {
  return std::get<int64_t>(read_attribute(*api, AttributeDef{name, fallback}, attribute(name)));
}

std::optional<Integers> GraphNode::integers(const char* name) const {
  if (!attribute(name)) return {};
  return std::get<Integers>(read_attribute(*api, AttributeDef{name, Integers{}}, attribute(name)));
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
