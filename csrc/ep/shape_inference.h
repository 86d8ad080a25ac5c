#pragma once

#include "ep/ort.h"
#include "nodes/op_def.h"

namespace catlass::ep {

// Applies one of our ops' shape rules for onnxruntime. It does not say how many outputs a node has, and an
// old release aborts on a rule for one that is missing, so there optional outputs get none.
OrtStatus* infer_shapes(const OrtApi& api, const OpDef& op, OrtShapeInferContext* context,
                        bool infers_optional) noexcept;

}  // namespace catlass::ep
