// Offers the CPU to onnxruntime, and makes a provider for each session on it.
#pragma once

#include "ep/ort.h"

namespace catlass::ep {

class Factory final : public OrtEpFactory {
 public:
  Factory(const OrtApi& api, const char* ort_version);

  template <class Body>
  OrtStatus* guarded(Body body) const noexcept {
    return guard(api, kProviderName, body);
  }

  const OrtApi& api;

 private:
  const char* ort_version_;
};

}  // namespace catlass::ep
