#include "ep/factory.h"

#include "ep/custom_ops.h"
#include "ep/provider.h"

namespace catlass::ep {
namespace {

const Factory& of(const OrtEpFactory* self) { return *static_cast<const Factory*>(self); }

OrtStatus* offer_cpu(OrtEpFactory* self, const OrtHardwareDevice* const* devices, size_t count,
                     OrtEpDevice** offered, size_t room, size_t* offered_count) noexcept {
  const OrtApi& api = of(self).api;
  *offered_count = 0;
  for (size_t i = 0; i < count && room > 0; ++i) {
    if (api.HardwareDevice_Type(devices[i]) != OrtHardwareDeviceType_CPU) continue;
    OrtStatus* status = api.GetEpApi()->CreateEpDevice(self, devices[i], nullptr, nullptr, offered);
    if (!status) *offered_count = 1;
    return status;
  }
  return nullptr;
}

}  // namespace

Factory::Factory(const OrtApi& api, const char* ort_version)
    : OrtEpFactory{}, api(api), ort_version_(ort_version) {
  ort_version_supported = kApiVersion;
  GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
  GetVendor = [](const OrtEpFactory*) noexcept { return "catlass_ep"; };
  GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
  GetVersion = [](const OrtEpFactory*) noexcept { return CATLASS_VERSION; };
  GetSupportedDevices = offer_cpu;
  CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*, size_t,
                const OrtSessionOptions* options, const OrtLogger* logger, OrtEp** ep) noexcept {
    return of(self).guarded([&] { *ep = new Provider(of(self).api, options, logger); });
  };
  ReleaseEp = [](OrtEpFactory*, OrtEp* ep) noexcept { delete static_cast<Provider*>(ep); };
  // onnxruntime calls this without checking that it is set.
  CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
    *transfer = nullptr;
    return nullptr;
  };
  IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  GetNumCustomOpDomains = [](OrtEpFactory*, size_t* count) noexcept -> OrtStatus* {
    *count = 1;
    return nullptr;
  };
  GetCustomOpDomains = [](OrtEpFactory* self, OrtCustomOpDomain** domains, size_t) noexcept {
    return of(self).guarded([&] { domains[0] = custom_op_domain(of(self).api, of(self).ort_version_); });
  };
}

}  // namespace catlass::ep
