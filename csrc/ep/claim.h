// Decides which nodes the provider takes.
#pragma once

#include "ep/glue.h"
#include "ep/patterns/group.h"

namespace catlass::ep {

NodeRecord& record_of(const GraphNode& node, SessionRecord& session);

// Records a reason for each node that it leaves. onnxruntime only logs an error from here, so a node that
// must fail the session is claimed as a group of its own with a refusal, which compile_group then reports.
void claim_nodes(const OrtApi& api, const OrtGraph* graph, OrtEpGraphSupportInfo* support,
                 const Options& options, SessionRecord& session, Claims& claims, Glue& glue);

}  // namespace catlass::ep
