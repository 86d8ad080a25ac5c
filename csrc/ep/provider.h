// The execution provider of one session.
#pragma once

#include <deque>

#include "ep/ort.h"
#include "nodes/op_def.h"
#include "registry/record.h"

namespace catlass::ep {

class Provider final : public OrtEp {
 public:
  Provider(const OrtApi& api, const OrtSessionOptions* session_options);

 private:
  struct Registration {
    const Provider& provider;
    const OpDef& op;
  };

  void register_kernel(const OpDef& op);

  const OrtApi& api_;
  const OrtEpApi& ep_api_;
  const Options options_;
  const std::shared_ptr<SessionRecord> record_;
  std::deque<Registration> registrations_;
  Owned<OrtKernelRegistry> registry_;
};

}  // namespace catlass::ep
