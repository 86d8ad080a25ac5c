#include "ep/read.h"

namespace catlass::ep {
namespace {

// onnxruntime turns a provider's options into config entries that start like this.
constexpr std::string_view kOptionPrefix = "ep.catlassexecutionprovider.";

// For getters that take a buffer and its size, and report the size with its terminator.
template <class Get, class... Arguments>
std::optional<std::string> read_string(const OrtApi& api, Get get, Arguments... arguments) {
  size_t size = 0;
  if (!succeeded(api, get(arguments..., nullptr, &size))) return std::nullopt;
  std::string text(size, '\0');
  check(api, get(arguments..., text.data(), &size));
  text.resize(size - 1);
  return text;
}

std::optional<AttributeValue> find_attribute(const OrtApi& api, const OrtKernelInfo* info, const char* name) {
  if (int64_t value; succeeded(api, api.KernelInfoGetAttribute_int64(info, name, &value))) return value;
  if (float value; succeeded(api, api.KernelInfoGetAttribute_float(info, name, &value))) return value;
  if (const auto text = read_string(api, api.KernelInfoGetAttribute_string, info, name)) return *text;
  size_t count = 0;
  if (!succeeded(api, api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &count)))
    return std::nullopt;
  Integers list(count);
  if (count > 0) check(api, api.KernelInfoGetAttributeArray_int64(info, name, list.data(), &count));
  return list;
}

AttributeValue settle(const AttributeDef& def, const std::optional<AttributeValue>& given) {
  const char* const kTypeNames[] = {"an integer", "a float", "a string", "a list of integers"};
  if (!given && def.required) fail("attribute ", def.name, " is missing");
  if (given && given->index() != def.fallback.index()) {
    fail("attribute ", def.name, " is ", kTypeNames[given->index()], ", but must be ",
         kTypeNames[def.fallback.index()]);
  }
  return given.value_or(def.fallback);
}

template <class Get>
StaticInput read_port(const OrtApi& api, const OrtKernelInfo* info, size_t index, Get get) {
  OrtTypeInfo* type = nullptr;
  if (!succeeded(api, get(info, index, &type))) return {};
  const Owned<OrtTypeInfo> owned(type, api.ReleaseTypeInfo);
  return read_type(api, type);
}

StaticInput read_input(const OrtApi& api, const OrtKernelInfo* info, size_t index) {
  const auto name = read_string(api, api.KernelInfo_GetInputName, info, index);
  if (!name || name->empty()) return {};
  int constant = 0;
  const OrtValue* value = nullptr;
  check(api, api.KernelInfoGetConstantInput_tensor(info, index, &constant, &value));
  StaticInput input = constant ? StaticInput{read_tensor(api, value), true, true}
                               : read_port(api, info, index, api.KernelInfo_GetInputTypeInfo);
  input.name = *name;
  return input;
}

}  // namespace

Tensor read_tensor(const OrtApi& api, const OrtValue* value) {
  if (!value) return {};
  ONNXTensorElementDataType type;
  const int64_t* sizes = nullptr;
  size_t rank = 0;
  const void* data = nullptr;
  check(api, api.GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
  check(api, api.GetTensorData(value, &data));
  return {static_cast<DType>(type), Shape(std::span(sizes, rank)), data};
}

StaticInput read_type(const OrtApi& api, const OrtTensorTypeAndShapeInfo* info) {
  StaticInput input;
  if (!info) return input;
  ONNXTensorElementDataType type;
  size_t rank = 0;
  check(api, api.GetTensorElementType(info, &type));
  check(api, api.GetDimensionsCount(info, &rank));
  if (rank > Shape::kMaxRank) decline("an input has ", rank, " axes, and the limit is ", Shape::kMaxRank);
  int64_t sizes[Shape::kMaxRank];
  check(api, api.GetDimensions(info, sizes, rank));
  input.dtype = static_cast<DType>(type);
  input.shape = Shape(std::span(sizes, rank));
  input.has_shape = api.TensorTypeAndShape_HasShape(info);
  return input;
}

StaticInput read_type(const OrtApi& api, const OrtTypeInfo* type) {
  const OrtTensorTypeAndShapeInfo* tensor = nullptr;
  if (type) check(api, api.CastTypeInfoToTensorInfo(type, &tensor));
  return read_type(api, tensor);
}

StaticInput copy_of(StaticInput constant) {
  const char* data = static_cast<const char*>(constant.data);
  const auto copy = std::make_shared<std::vector<char>>(
      data, data + ceil_div(constant.shape.count() * bits_of(constant.dtype), 8));
  constant.data = copy->data();
  constant.storage = copy;
  return constant;
}

OptionMap read_options(const OrtApi& api, const OrtKeyValuePairs* config) {
  const char* const* keys = nullptr;
  const char* const* values = nullptr;
  size_t count = 0;
  api.GetKeyValuePairs(config, &keys, &values, &count);
  OptionMap options;
  for (size_t i = 0; i < count; ++i) {
    const std::string_view key = keys[i];
    if (key == kDequantizedLevel || key == kSavesContext) options.emplace(key, values[i]);
    if (key.starts_with(kOptionPrefix)) options.emplace(key.substr(kOptionPrefix.size()), values[i]);
  }
  return options;
}

std::string read_node_name(const OrtApi& api, const OrtKernelInfo* info) {
  return read_string(api, api.KernelInfo_GetNodeName, info).value_or("");
}

Node read_node(const OrtApi& api, const OpDef& op, const OrtKernelInfo* info) {
  Node node;
  node.name = read_node_name(api, info);
  size_t inputs = 0, outputs = 0;
  check(api, api.KernelInfo_GetInputCount(info, &inputs));
  check(api, api.KernelInfo_GetOutputCount(info, &outputs));
  for (size_t i = 0; i < inputs; ++i) node.inputs.push_back(read_input(api, info, i));
  for (size_t i = 0; i < outputs; ++i) {
    node.outputs.push_back(read_string(api, api.KernelInfo_GetOutputName, info, i).value_or(""));
    node.output_types.push_back(
        node.has_output(i) ? read_port(api, info, i, api.KernelInfo_GetOutputTypeInfo).dtype : DType::kNone);
  }
  for (const AttributeDef& def : op.attributes)
    node.attributes[def.name] = settle(def, find_attribute(api, info, def.name));
  return node;
}

AttributeValue read_attribute(const OrtApi& api, const std::string& name, const OrtOpAttr* stored) {
  OrtOpAttrType type;
  size_t size = 0;
  check(api, api.OpAttr_GetType(stored, &type));
  const auto read = [&](auto value) {
    check(api, api.ReadOpAttr(stored, type, &value, sizeof value, &size));
    return value;
  };
  if (type == ORT_OP_ATTR_INT) return read(int64_t{});
  if (type == ORT_OP_ATTR_FLOAT) return read(float{});
  if (type != ORT_OP_ATTR_STRING && type != ORT_OP_ATTR_INTS)
    fail("attribute ", name, " must be a number, a string or a list of integers");
  succeeded(api, api.ReadOpAttr(stored, type, nullptr, 0, &size));
  if (type == ORT_OP_ATTR_INTS) {
    Integers list(size / sizeof(int64_t));
    if (size > 0) check(api, api.ReadOpAttr(stored, type, list.data(), size, &size));
    return list;
  }
  std::string text(size, '\0');
  if (size > 0) check(api, api.ReadOpAttr(stored, type, text.data(), size, &size));
  return text;
}

AttributeValue read_attribute(const OrtApi& api, const AttributeDef& def, const OrtOpAttr* stored) {
  return settle(def, stored ? std::optional(read_attribute(api, def.name, stored)) : std::nullopt);
}

}  // namespace catlass::ep
