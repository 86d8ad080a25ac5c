#include "nodes/op_def.h"

#include <charconv>
#include <cmath>

#include "core/json.h"

namespace catlass {
std::string value_json(const AttributeValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return json::quote(*text);
  if (const auto* whole = std::get_if<int64_t>(&value)) return std::to_string(*whole);
  if (const auto* list = std::get_if<Integers>(&value)) return concat('[', join(*list, ","), ']');
  // The shortest text that reads back as the same float, spelled as Python's parser wants it.
  const float real = std::get<float>(value);
  if (!std::isfinite(real)) return std::isnan(real) ? "NaN" : real > 0 ? "Infinity" : "-Infinity";
  char text[32];
  return {text, std::to_chars(text, std::end(text), real, std::chars_format::scientific).ptr};
}

namespace {

std::string port_json(const Port& port) {
  return json::object(
      {{"name", json::quote(port.name)},
       {"types", json::array(port.types, [](DType type) { return json::quote(concat(type)); })},
       {"optional", json::boolean(port.optional)}});
}

std::string attribute_json(const AttributeDef& attribute) {
  const char* const kTypeNames[] = {"int", "float", "str", "tuple"};
  return json::object({{"name", json::quote(attribute.name)},
                       {"type", json::quote(kTypeNames[attribute.fallback.index()])},
                       {"default", attribute.required ? "null" : value_json(attribute.fallback)}});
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
  for (const AttributeDef& def : attributes) {
    if (!def.fixed || node.attributes.at(def.name) == def.fallback) continue;
    decline(def.name, "=", value_json(node.attributes.at(def.name)), " is not supported");
  }
  for (size_t index = 0; index < node.outputs.size(); ++index) {
    if (!node.has_output(index)) continue;
    if (index >= outputs.size()) decline("output ", index, " is not supported");
    if (outputs[index].types.empty()) decline("output ", outputs[index].name, " is not supported");
  }
}

bool OpDef::check_output_types(const Node& node) const {
  std::vector<OutputRule> rules;
  try {
    rules = infer(node);
  } catch (const InvalidArgument&) {
    return false;  // The adapter has a better message.
  }
  for (size_t index = 0; index < rules.size(); ++index) {
    if (!node.has_output(index) || node.output_types[index] == rules[index].dtype) continue;
    fail("onnxruntime takes output ", outputs[index].name, " for ", node.output_types[index], ", but it is ",
         rules[index].dtype, "; declare the inputs' ranks in the graph");
  }
  return !rules.empty();
}

std::string kernels_json(const std::vector<KernelName>& kernels) {
  return json::array(kernels, [](const KernelName& kernel) {
    const std::string summary = kernel.alias_of ? concat("alias of ", kernel.alias_of) : kernel.summary;
    return json::object({{"name", json::quote(kernel.name)},
                         {"summary", json::quote(summary)},
                         {"alias_of", kernel.alias_of ? json::quote(kernel.alias_of) : "null"}});
  });
}

std::string OpDef::to_json() const {
  return json::object({{"domain", json::quote(domain)},
                       {"type", json::quote(type)},
                       {"inputs", json::array(inputs, port_json)},
                       {"outputs", json::array(outputs, port_json)},
                       {"attributes", json::array(attributes, attribute_json)},
                       {"kernels", kernels_json(adapter.kernels())}});
}

void require_same_type(const Node& node, std::initializer_list<size_t> inputs) {
  const DType first = node.input(*inputs.begin()).dtype;
  for (const size_t index : inputs) {
    const DType type = node.input(index).dtype;
    if (type != DType::kNone && type != first) decline("its inputs mix ", first, " and ", type);
  }
}

std::optional<std::vector<Extent>> extents_of(const Node& node, int input) {
  if (!node.input(input).has_shape) return std::nullopt;
  std::vector<Extent> extents;
  for (int axis = 0; axis < node.input(input).shape.rank(); ++axis) extents.push_back({input, axis});
  return extents;
}

}  // namespace catlass
