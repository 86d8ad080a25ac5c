// The execution provider of one session.
#pragma once

#include <deque>

#include "ep/claim.h"

namespace catlass::ep {

class Provider final : public OrtEp {
 public:
  Provider(const OrtApi& api, const OrtSessionOptions* session_options, const OrtLogger* logger);

 private:
  struct Registration {
    const Provider& provider;
    const OpDef& op;
  };

  void warn_on_first_run();
  void register_kernel(const OpDef& op);

  const OrtApi& api_;
  const OrtEpApi& ep_api_;
  const OrtLogger* const logger_;
  std::once_flag warned_;
  const Options options_;
  const Backend& backend_;
  const std::shared_ptr<SessionRecord> record_;
  Claims claims_;
  Glue glue_;
  std::deque<Registration> registrations_;
  const Owned<OrtKernelRegistry> registry_;
};

}  // namespace catlass::ep
