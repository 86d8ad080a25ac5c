// Offers a device to onnxruntime, and makes a provider for each session on it. As it stands, for the CPU.
#pragma once

#include "ep/ort.h"

namespace catlass::ep {

class Factory : public OrtEpFactory {
 public:
  Factory(const OrtApi& api, const char* ort_version, bool on_gpu);
  virtual ~Factory() = default;

  template <class Body>
  OrtStatus* guarded(Body body) const noexcept {
    return guard(api, provider_name(on_gpu_), body);
  }

  const OrtApi& api;

 private:
  const char* ort_version_;
  bool on_gpu_;
};

}  // namespace catlass::ep
