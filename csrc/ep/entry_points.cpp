// The functions that onnxruntime looks for.
#include "ep/custom_ops.h"
#include "ep/factory.h"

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
