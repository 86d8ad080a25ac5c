// Reads onnxruntime's descriptions of nodes, tensors and options into our own types.
#pragma once

#include "ep/ort.h"

namespace catlass::ep {

Tensor read_tensor(const OrtApi& api, const OrtValue* value);
StaticInput read_type(const OrtApi& api, const OrtTensorTypeAndShapeInfo* info);
StaticInput read_type(const OrtApi& api, const OrtTypeInfo* type);
// A constant that owns its data, for use after onnxruntime has dropped the graph.
StaticInput copy_of(StaticInput constant);

// Our entries among a session's config, without their prefix.
OptionMap read_options(const OrtApi& api, const OrtKeyValuePairs* config);

// A node as kernel creation sees it.
std::string read_node_name(const OrtApi& api, const OrtKernelInfo* info);
Node read_node(const OrtApi& api, const OpDef& op, const OrtKernelInfo* info);

AttributeValue read_attribute(const OrtApi& api, const std::string& name, const OrtOpAttr* stored);
// Also checks the attribute's type, and gives its default when `stored` is null.
AttributeValue read_attribute(const OrtApi& api, const AttributeDef& def, const OrtOpAttr* stored);

}  // namespace catlass::ep
