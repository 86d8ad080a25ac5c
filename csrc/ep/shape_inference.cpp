#include "ep/shape_inference.h"

#include <atomic>

#include "ep/read.h"

namespace catlass::ep {
namespace {

using Symbols = std::vector<const char*>;

// onnxruntime takes equal symbols for equal sizes when it reuses buffers, so each unknown gets its own.
std::string fresh_symbol() {
  static std::atomic<uint64_t> count = 0;
  return concat("catlass_unknown_", count++);
}

void set_output(const OrtApi& api, OrtShapeInferContext* context, size_t index, const OutputRule& rule,
                const Node& node, const std::vector<Symbols>& input_symbols) {
  std::vector<int64_t> sizes;
  std::vector<std::string> names;
  for (const Extent& extent : rule.extents) {
    const bool copied = extent.input >= 0;
    sizes.push_back(copied ? node.inputs[extent.input].shape[extent.axis] : extent.size);
    const char* symbol = copied ? input_symbols[extent.input][extent.axis] : nullptr;
    names.push_back(sizes.back() >= 0 ? "" : symbol && *symbol ? symbol : fresh_symbol());
  }
  Symbols symbols;
  for (const std::string& name : names) symbols.push_back(name.c_str());
  const auto owner = create(api, api.ReleaseTensorTypeAndShapeInfo, api.CreateTensorTypeAndShapeInfo);
  OrtTensorTypeAndShapeInfo* info = owner.get();
  check(api, api.SetTensorElementType(info, static_cast<ONNXTensorElementDataType>(rule.dtype)));
  check(api, api.SetDimensions(info, sizes.data(), sizes.size()));
  check(api, api.SetSymbolicDimensions(info, symbols.data(), symbols.size()));
  check(api, api.ShapeInferContext_SetOutputTypeShape(context, index, info));
}

}  // namespace

OrtStatus* infer_shapes(const OrtApi& api, const OpDef& op, OrtShapeInferContext* context,
                        bool infers_optional) noexcept {
  return guard(api, op.type, [&] {
    Node node;
    std::vector<Symbols> symbols;
    size_t inputs = 0;
    check(api, api.ShapeInferContext_GetInputCount(context, &inputs));
    for (size_t i = 0; i < inputs; ++i) {
      OrtTensorTypeAndShapeInfo* info = nullptr;  // the context owns it
      if (!succeeded(api, api.ShapeInferContext_GetInputTypeShape(context, i, &info))) info = nullptr;
      node.inputs.push_back(read_type(api, info));
      // Here an unknown rank looks like rank 0.
      node.inputs.back().has_shape = node.inputs.back().shape.rank() > 0;
      Symbols& names = symbols.emplace_back(node.inputs.back().shape.rank());
      if (!names.empty()) check(api, api.GetSymbolicDimensions(info, names.data(), names.size()));
    }
    std::vector<OutputRule> rules;
    try {
      for (const AttributeDef& def : op.attributes) {
        const OrtOpAttr* stored = nullptr;
        if (!succeeded(api, api.ShapeInferContext_GetAttribute(context, def.name, &stored))) stored = nullptr;
        node.attributes[def.name] = read_attribute(api, def, stored);
      }
      rules = op.infer(node);
    } catch (const InvalidArgument&) {
      return;  // Kernel creation reports it, and knows the node's name.
    }
    for (size_t i = 0; i < rules.size(); ++i) {
      if (op.outputs[i].optional && !infers_optional) continue;
      try {
        set_output(api, context, i, rules[i], node, symbols);
      } catch (const std::exception&) {
        if (!op.outputs[i].optional) throw;
      }
    }
  });
}

}  // namespace catlass::ep
