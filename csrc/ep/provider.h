// The execution provider of one session.
#pragma once

#include <deque>

#include "ep/claim.h"

namespace catlass::ep {

class Provider final : public OrtEp {
 public:
  // `offered` is the back end of the factory that onnxruntime asked.
  Provider(const OrtApi& api, const OrtSessionOptions* session_options, const OrtLogger* logger,
           const Backend& offered);
  ~Provider();

 private:
  struct Registration {
    const Provider& provider;
    const OpDef& op;
  };

  void serve_device();
  void warn_on_first_run();
  void register_kernel(const OpDef& op, std::span<const size_t> host_inputs);
  void add_kernel(const OpDef& op, std::span<const size_t> host_inputs, bool host_output,
                  OrtKernelCreateFunc make_kernel, void* state);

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
