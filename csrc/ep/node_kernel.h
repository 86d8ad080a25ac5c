// One node of a session, behind any door: the kernel registry, a fused group or the custom-op library.
#pragma once

#include <atomic>

#include "ep/ort.h"
#include "nodes/op_def.h"
#include "nodes/runnable.h"

namespace catlass::ep {

// How errors name a node.
std::string label(std::string_view op_type, std::string_view name);

// For a fused group: where onnxruntime passes one of the adapter's inputs, or the constant that it is.
struct InputSource {
  size_t index = SIZE_MAX;
  Tensor constant;
};

class NodeKernel final : public OrtKernelImpl {
 public:
  NodeKernel(const OrtApi& api, const OpDef& op, Node node, const Options& options,
             std::shared_ptr<SessionRecord> session);

  OrtStatus* run(OrtKernelContext* context) const noexcept;

  OrtStatus* prepack(int index, bool* packed) noexcept;

  // Lets step plans run it. Its constants must last as long as the session.
  void offer_to_plans() const;

  std::vector<InputSource> sources;
  std::vector<size_t> output_places;  // for a fused group, where onnxruntime wants each; empty if in order

 private:
  class OrtCall;

  void check_output_types(const Call& call) const;

  const OrtApi& api_;
  const OpDef& op_;
  const Node node_;  // for a shape rule; its constants' data may be gone
  mutable std::atomic<bool> types_checked_;
  const int threads_;
  const bool own_pool_;
  const bool keeps_rows_;
  const bool weighs_;
  const int slow_threads_;
  const std::shared_ptr<SessionRecord> session_;
  const std::shared_ptr<Runnable> runnable_;
  NodeRecord* record_;
};

}  // namespace catlass::ep
