#include "ep/patterns/group.h"

#include "ep/read.h"
#include "registry/suggest.h"

namespace catlass::ep {

Node Group::read() const {
  Node node;
  node.name = main.name();
  for (const GraphValue& input : inputs) node.inputs.push_back(input.read());
  for (const GraphValue& output : main.outputs()) {
    node.outputs.push_back(output.name());
    node.output_types.push_back(output.read().dtype);
  }
  if (!outputs.empty()) {
    // A record goes by the main node's first output, so that name stays.
    node.outputs.resize(1);
    node.output_types = {outputs[0].declared().dtype};
    for (const GraphValue& output : std::span(outputs).subspan(1)) {
      node.outputs.push_back(output.name());
      node.output_types.push_back(output.declared().dtype);
    }
  }
  if (attributes) {
    node.attributes = *attributes;
    for (const AttributeDef& def : op->attributes) node.attributes.emplace(def.name, def.fallback);
    return node;
  }

  std::vector<std::string> known;
  for (const AttributeDef& def : op->attributes) {
    const OrtOpAttr* stored = main.attribute(def.name);
    for (const GraphNode& other : others) stored = stored ? stored : other.attribute(def.name);
    node.attributes[def.name] = read_attribute(*main.api, def, stored);
    if (stored && def.zero_is_absent && node.attributes.at(def.name) == def.fallback)
      decline(def.name, "=0 is not supported");
    known.emplace_back(def.name);
  }
  // A newer attribute of a stock op may change its result, and onnxruntime lets any through on our own ops.
  for (const std::string& name : main.attribute_names()) {
    if (node.attributes.contains(name)) continue;
    if (op->is_ours()) fail("unknown attribute '", name, "'; ", suggest(name, known));
    decline("attribute ", name, " is not supported");
  }
  return node;
}

}  // namespace catlass::ep
