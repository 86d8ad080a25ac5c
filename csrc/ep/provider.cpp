#include "ep/provider.h"

#include <utility>

#include "ep/fused_kernel.h"
#include "ep/node_kernel.h"
#include "ep/precisions.h"
#include "ep/read.h"

namespace catlass::ep {
namespace {

Options session_options_of(const OrtApi& api, const OrtSessionOptions* session_options) {
  const auto config =
      create(api, api.ReleaseKeyValuePairs, api.GetSessionOptionsConfigEntries, session_options);
  const Options options = parse_options(read_options(api, config.get()));
  const Backend& asked = backend_of(options);
  if (&asked != &cpu_backend() && asks_for_rounding(options))
    fail("option weights rounds weights for the CPU's kernels, so it cannot go with backend=", asked.name);
  asked.open();
  return options;
}

}  // namespace

Provider::Provider(const OrtApi& api, const OrtSessionOptions* session_options, const OrtLogger* logger)
    : OrtEp{},
      api_(api),
      ep_api_(*api.GetEpApi()),
      logger_(logger),
      options_(session_options_of(api, session_options)),
      backend_(backend_of(options_)),
      record_(SessionRecord::current()),
      registry_(create(api, ep_api_.ReleaseKernelRegistry, ep_api_.CreateKernelRegistry)) {
  ort_version_supported = kApiVersion;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    Provider& provider = *static_cast<Provider*>(self);
    return guard(provider.api_, kProviderName, [&] {
      claim_nodes(provider.api_, graph, support, provider.options_, *provider.record_, provider.claims_,
                  provider.glue_);
    });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** kernels, OrtNode**) noexcept -> OrtStatus* {
    const Provider& provider = *static_cast<Provider*>(self);
    std::fill_n(kernels, count, nullptr);
    OrtStatus* status = nullptr;
    for (size_t i = 0; i < count && !status; ++i) {
      status = compile_group(provider.api_, graphs[i], fused[i], provider.options_, provider.record_,
                             provider.claims_, kernels[i]);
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

  for (const Offer& offer : backend_.offers) {
    if (!offer.op->only_fused) register_kernel(*offer.op);
  }
  warn_on_first_run();
}

// onnxruntime does not tell a provider when a session is complete.
void Provider::warn_on_first_run() {
  if (!logger_ || !asks_for_rounding(options_)) return;
  OnRunStart = [](OrtEp* ep, const OrtRunOptions*) noexcept {
    Provider& self = *static_cast<Provider*>(ep);
    const auto warn = [&] {
      const std::string warning = precision_warning(self.options_, *self.record_);
      if (warning.empty()) return;
      check(self.api_, self.api_.Logger_LogMessage(self.logger_, ORT_LOGGING_LEVEL_WARNING, warning.c_str(),
                                                   ORT_TSTR("catlass_ep"), 0, "weights"));
    };
    return guard(self.api_, kProviderName, [&] { std::call_once(self.warned_, warn); });
  };
}

void Provider::register_kernel(const OpDef& op) {
  const OrtKernelCreateFunc make_kernel = [](void* state, const OrtKernelInfo* info, OrtKernelImpl** kernel) {
    const Provider& provider = static_cast<Registration*>(state)->provider;
    const OpDef& op = static_cast<Registration*>(state)->op;
    std::string where;
    return guard(provider.api_, where, [&] {
      where = label(op.type, read_node_name(provider.api_, info));
      auto made = std::make_unique<NodeKernel>(provider.api_, op, read_node(provider.api_, op, info),
                                               provider.options_, provider.record_);
      made->offer_to_plans();
      *kernel = made.release();
    });
  };
  const auto owner = create(api_, ep_api_.ReleaseKernelDefBuilder, ep_api_.CreateKernelDefBuilder);
  OrtKernelDefBuilder* builder = owner.get();
  check(api_, ep_api_.KernelDefBuilder_SetDomain(builder, op.domain));
  check(api_, ep_api_.KernelDefBuilder_SetOperatorType(builder, op.type));
  check(api_, ep_api_.KernelDefBuilder_SetSinceVersion(builder, op.first_version, op.last_version));
  check(api_, ep_api_.KernelDefBuilder_SetExecutionProvider(builder, kProviderName));
  const auto def = create(api_, ep_api_.ReleaseKernelDef, ep_api_.KernelDefBuilder_Build, builder);
  registrations_.push_back({*this, op});
  check(api_,
        ep_api_.KernelRegistry_AddKernel(registry_.get(), def.get(), make_kernel, &registrations_.back()));
}

}  // namespace catlass::ep
