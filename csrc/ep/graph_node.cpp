#include "ep/graph_node.h"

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

}  // namespace

std::vector<GraphNode> GraphNode::all(const OrtApi& api, const OrtGraph* graph) {
  std::vector<GraphNode> nodes;
  for (const OrtNode* node : list<OrtNode>(api, graph, api.Graph_GetNumNodes, api.Graph_GetNodes)) {
    nodes.push_back({api, node});
  }
  return nodes;
}

std::string GraphNode::name() const { return text(api, handle, api.Node_GetName); }
std::string GraphNode::domain() const { return text(api, handle, api.Node_GetDomain); }
std::string GraphNode::op_type() const { return text(api, handle, api.Node_GetOperatorType); }

std::vector<std::string> GraphNode::output_names() const {
  std::vector<std::string> names;
  for (const OrtValueInfo* value :
       list<OrtValueInfo>(api, handle, api.Node_GetNumOutputs, api.Node_GetOutputs)) {
    names.push_back(text(api, value, api.GetValueInfoName));
  }
  return names;
}

std::vector<std::string> GraphNode::attribute_names() const {
  std::vector<std::string> names;
  for (const OrtOpAttr* attribute :
       list<OrtOpAttr>(api, handle, api.Node_GetNumAttributes, api.Node_GetAttributes)) {
    names.push_back(text(api, attribute, api.OpAttr_GetName));
  }
  return names;
}

}  // namespace catlass::ep
