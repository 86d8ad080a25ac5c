// Offers a device to onnxruntime, and makes a provider for each session on it. This class offers the CPU.
#pragma once

#include "ep/ort.h"

namespace catlass::ep {

class Factory : public OrtEpFactory {
 public:
  Factory(const OrtApi& api, const char* ort_version, const Backend& backend);
  virtual ~Factory() = default;

  template <class Body>
  OrtStatus* guarded(Body body) const noexcept {
    return guard(api, provider_name(backend), body);
  }

  const OrtApi& api;
  const Backend& backend;

 private:
  const char* ort_version_;
};

}  // namespace catlass::ep
