#pragma once

#include "ep/ort.h"
#include "nodes/op_def.h"

namespace catlass::ep {

// Applies one of our ops' shape rules for onnxruntime.
OrtStatus* infer_shapes(const OrtApi& api, const OpDef& op, OrtShapeInferContext* context) noexcept;

}  // namespace catlass::ep
