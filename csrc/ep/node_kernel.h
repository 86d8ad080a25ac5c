// One node of a session, behind either door: the provider's kernel registry or the custom-op library.
#pragma once

#include "ep/ort.h"
#include "nodes/op_def.h"
#include "registry/record.h"

namespace catlass::ep {

// How errors name a node.
std::string label(std::string_view op_type, std::string_view name);

class NodeKernel final : public OrtKernelImpl {
 public:
  NodeKernel(const OrtApi& api, const OpDef& op, const OrtKernelInfo* info, const Options& options,
             std::shared_ptr<SessionRecord> session);

  OrtStatus* run(OrtKernelContext* context) const noexcept;

 private:
  OrtStatus* prepack(int index, bool* packed) noexcept;

  const OrtApi& api_;
  const int threads_;
  const std::shared_ptr<SessionRecord> session_;
  std::string label_;
  size_t inputs_;
  std::unique_ptr<Adapter> adapter_;
  NodeRecord* record_;
};

}  // namespace catlass::ep
