// The entry points that onnxruntime looks for.
#include "ep/custom_ops.h"
#include "ep/provider.h"

namespace catlass::ep {
namespace {

class Factory final : public OrtEpFactory {
 public:
  Factory(const OrtApi& api, const char* ort_version) : OrtEpFactory{}, api_(api), ort_version_(ort_version) {
    ort_version_supported = kApiVersion;
    GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
    GetVendor = [](const OrtEpFactory*) noexcept { return "catlass_ep"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
    GetVersion = [](const OrtEpFactory*) noexcept { return CATLASS_VERSION; };
    GetSupportedDevices = offer_cpu;
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*, size_t,
                  const OrtSessionOptions* options, const OrtLogger*, OrtEp** ep) noexcept {
      return guard(api_of(self), kProviderName, [&] { *ep = new Provider(api_of(self), options); });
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
      return guard(api_of(self), kProviderName, [&] {
        domains[0] = custom_op_domain(api_of(self), static_cast<Factory*>(self)->ort_version_);
      });
    };
  }

 private:
  static const OrtApi& api_of(OrtEpFactory* self) { return static_cast<Factory*>(self)->api_; }

  static OrtStatus* offer_cpu(OrtEpFactory* self, const OrtHardwareDevice* const* devices, size_t count,
                              OrtEpDevice** offered, size_t room, size_t* offered_count) noexcept {
    const OrtApi& api = api_of(self);
    *offered_count = 0;
    for (size_t i = 0; i < count && room > 0; ++i) {
      if (api.HardwareDevice_Type(devices[i]) != OrtHardwareDeviceType_CPU) continue;
      OrtStatus* status = api.GetEpApi()->CreateEpDevice(self, devices[i], nullptr, nullptr, offered);
      if (!status) *offered_count = 1;
      return status;
    }
    return nullptr;
  }

  const OrtApi& api_;
  const char* ort_version_;
};

// Runs `body` with the API table, or reports that this onnxruntime is too old.
template <class Body>
OrtStatus* with_api(const OrtApiBase* base, Body body) {
  if (const OrtApi* api = base->GetApi(kApiVersion)) return guard(*api, kProviderName, [&] { body(*api); });
  return guard(*base->GetApi(1), kProviderName, [&] {
    fail("this is onnxruntime ", base->GetVersionString(), ", but 1.25 or later is needed");
  });
}

}  // namespace

CATLASS_EXPORT OrtStatus* CreateEpFactories(const char*, const OrtApiBase* base, const OrtLogger*,
                                            OrtEpFactory** factories, size_t room, size_t* count) {
  return with_api(base, [&](const OrtApi& api) {
    if (room < 1) fail("onnxruntime left no room for a factory");
    factories[0] = new Factory(api, base->GetVersionString());
    *count = 1;
  });
}

CATLASS_EXPORT OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<Factory*>(factory);
  return nullptr;
}

CATLASS_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  return with_api(base, [&](const OrtApi& api) {
    check(api, api.AddCustomOpDomain(options, custom_op_domain(api, base->GetVersionString())));
  });
}

}  // namespace catlass::ep
