// The functions that onnxruntime looks for.
#include "ep/custom_ops.h"
#include "ep/device_factory.h"

namespace catlass::ep {
namespace {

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
    std::vector<std::unique_ptr<Factory>> made;
    made.push_back(std::make_unique<Factory>(api, base->GetVersionString(), cpu_backend()));
    for (const Backend* backend : all_backends()) {
      if (backend->provider && backend->provider->is_built() && made.size() < room)
        made.push_back(make_device_factory(api, base->GetVersionString(), *backend));
    }
    *count = made.size();
    for (auto& factory : made) *factories++ = factory.release();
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
