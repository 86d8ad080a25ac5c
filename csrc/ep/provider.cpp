#include "ep/provider.h"

#include <utility>

#include "ep/claim.h"
#include "ep/fused_kernel.h"
#include "ep/node_kernel.h"
#include "ep/read.h"
#include "registry/user_kernels.h"

namespace catlass::ep {
namespace {

Options session_options_of(const OrtApi& api, const OrtSessionOptions* session_options) {
  OrtKeyValuePairs* config = nullptr;
  check(api, api.GetSessionOptionsConfigEntries(session_options, &config));
  const Owned<OrtKeyValuePairs> owned(config, api.ReleaseKeyValuePairs);
  return parse_options(read_options(api, config));
}

}  // namespace

Provider::Provider(const OrtApi& api, const OrtSessionOptions* session_options)
    : OrtEp{},
      api_(api),
      ep_api_(*api.GetEpApi()),
      options_(session_options_of(api, session_options)),
      record_(SessionRecord::current()),
      registry_(nullptr, ep_api_.ReleaseKernelRegistry) {
  if (options_.ascend) ascend_backend();
  ort_version_supported = kApiVersion;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    const Provider& provider = *static_cast<Provider*>(self);
    return guard(provider.api_, kProviderName,
                 [&] { claim_nodes(provider.api_, graph, support, provider.options_, *provider.record_); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** kernels, OrtNode**) noexcept -> OrtStatus* {
    const Provider& provider = *static_cast<Provider*>(self);
    std::fill_n(kernels, count, nullptr);
    OrtStatus* status = nullptr;
    for (size_t i = 0; i < count && !status; ++i) {
      status =
          compile_group(provider.api_, graphs[i], fused[i], provider.options_, provider.record_, kernels[i]);
    }
    for (size_t i = 0; i < count && status; ++i) release_group(std::exchange(kernels[i], nullptr));
    return status;
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** kernels, size_t count) noexcept {
    std::for_each_n(kernels, count, release_group);
  };
  GetKernelRegistry = [](OrtEp* self, const OrtKernelRegistry** registry) noexcept -> OrtStatus* {
    *registry = static_cast<Provider*>(self)->registry_.get();
    return nullptr;
  };

  OrtKernelRegistry* registry = nullptr;
  check(api, ep_api_.CreateKernelRegistry(&registry));
  registry_.reset(registry);
  for (const OpDef& op : all_ops()) register_kernel(op);
}

void Provider::register_kernel(const OpDef& op) {
  OrtKernelDefBuilder* builder = nullptr;
  check(api_, ep_api_.CreateKernelDefBuilder(&builder));
  const Owned<OrtKernelDefBuilder> owned_builder(builder, ep_api_.ReleaseKernelDefBuilder);
  check(api_, ep_api_.KernelDefBuilder_SetDomain(builder, op.domain));
  check(api_, ep_api_.KernelDefBuilder_SetOperatorType(builder, op.type));
  check(api_, ep_api_.KernelDefBuilder_SetSinceVersion(builder, op.first_version, op.last_version));
  check(api_, ep_api_.KernelDefBuilder_SetExecutionProvider(builder, kProviderName));
  OrtKernelDef* def = nullptr;
  check(api_, ep_api_.KernelDefBuilder_Build(builder, &def));
  const Owned<OrtKernelDef> owned_def(def, ep_api_.ReleaseKernelDef);

  const OrtKernelCreateFunc create = [](void* state, const OrtKernelInfo* info, OrtKernelImpl** kernel) {
    const Provider& provider = static_cast<Registration*>(state)->provider;
    const OpDef& op = static_cast<Registration*>(state)->op;
    std::string where;
    return guard(provider.api_, where, [&] {
      where = label(op.type, read_node_name(provider.api_, info));
      *kernel = new NodeKernel(provider.api_, op, read_node(provider.api_, op, info), provider.options_,
                               provider.record_);
    });
  };
  registrations_.push_back({*this, op});
  check(api_, ep_api_.KernelRegistry_AddKernel(registry_.get(), def, create, &registrations_.back()));
}

}  // namespace catlass::ep
