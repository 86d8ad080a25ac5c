#include "nodes/op_def.h"

#include <iomanip>

#include "core/json.h"

namespace catlass {
namespace {

std::string port_json(const Port& port) {
  return json::object(
      {{"name", json::quote(port.name)},
       {"types", json::array(port.types, [](DType type) { return json::quote(concat(type)); })},
       {"optional", json::boolean(port.optional)}});
}

std::string attribute_json(const AttributeDef& attribute) {
  const char* const kTypeNames[] = {"int", "float", "str"};
  const auto* text = std::get_if<std::string>(&attribute.fallback);
  const std::string fallback =
      text ? json::quote(*text)
           : std::visit([](const auto& value) { return concat(std::setprecision(7), value); },
                        attribute.fallback);
  return json::object({{"name", json::quote(attribute.name)},
                       {"type", json::quote(kTypeNames[attribute.fallback.index()])},
                       {"default", attribute.required ? "null" : fallback}});
}

}  // namespace

void OpDef::check_inputs(const Node& node) const {
  for (size_t index = 0; index < std::max(inputs.size(), node.inputs.size()); ++index) {
    const StaticInput& given = node.input(index);
    if (index >= inputs.size()) {
      if (given) decline("input ", index, " is not supported");
      continue;
    }
    const Port& port = inputs[index];
    if (!given) {
      if (!port.optional) decline("input ", port.name, " is missing or has no known type");
    } else if (port.types.empty()) {
      decline("input ", port.name, " is not supported");
    } else if (std::find(port.types.begin(), port.types.end(), given.dtype) == port.types.end()) {
      decline("input ", port.name, " is ", given.dtype, ", but must be ", join(port.types, " or "));
    }
  }
  for (size_t index = 0; index < node.outputs.size(); ++index) {
    if (!node.has_output(index)) continue;
    if (index >= outputs.size()) decline("output ", index, " is not supported");
    if (outputs[index].types.empty()) decline("output ", outputs[index].name, " is not supported");
  }
}

std::string OpDef::to_json() const {
  const auto kernel_json = [](const KernelName& kernel) {
    return json::object({{"name", json::quote(kernel.name)}, {"summary", json::quote(kernel.summary)}});
  };
  return json::object({{"domain", json::quote(domain)},
                       {"type", json::quote(type)},
                       {"inputs", json::array(inputs, port_json)},
                       {"outputs", json::array(outputs, port_json)},
                       {"attributes", json::array(attributes, attribute_json)},
                       {"kernels", json::array(kernels(), kernel_json)}});
}

std::optional<std::vector<Extent>> extents_of(const Node& node, int input) {
  if (!node.input(input).has_shape) return std::nullopt;
  std::vector<Extent> extents;
  for (int axis = 0; axis < node.input(input).shape.rank(); ++axis) extents.push_back({input, axis});
  return extents;
}

}  // namespace catlass
