// Runs a group of nodes as one, through onnxruntime's compile interface.
#pragma once

#include "ep/patterns/group.h"
#include "registry/options.h"
#include "registry/record.h"

namespace catlass::ep {

OrtStatus* compile_group(const OrtApi& api, const OrtGraph* graph, const OrtNode* fused,
                         const Options& options, std::shared_ptr<SessionRecord> session, const Claims& claims,
                         OrtNodeComputeInfo*& kernel) noexcept;
void release_group(OrtNodeComputeInfo* kernel) noexcept;

}  // namespace catlass::ep
