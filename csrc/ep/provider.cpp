#include "ep/provider.h"

#include <utility>

#include "ep/device_copy.h"
#include "ep/fused_kernel.h"
#include "ep/node_kernel.h"
#include "ep/precisions.h"
#include "ep/read.h"

namespace catlass::ep {
namespace {

Options session_options_of(const OrtApi& api, const OrtSessionOptions* session_options,
                           const Backend& offered) {
  const auto config =
      create(api, api.ReleaseKeyValuePairs, api.GetSessionOptionsConfigEntries, session_options);
  OptionMap given = read_options(api, config.get());
  given.emplace("backend", offered.name);
  const Options options = parse_options(given);
  const Backend& asked = backend_of(options);
  if (&asked != &cpu_backend() && asks_for_rounding(options))
    fail("option weights rounds weights for the CPU's kernels, so it cannot go with backend=", asked.name);
  asked.open();
  if (asked.provider != offered.provider)
    fail("option backend is '", asked.name, "', which needs the device of ", provider_name(asked));
  return options;
}

}  // namespace

Provider::Provider(const OrtApi& api, const OrtSessionOptions* session_options, const OrtLogger* logger,
                   const Backend& offered)
    : OrtEp{},
      api_(api),
      ep_api_(*api.GetEpApi()),
      logger_(logger),
      options_(session_options_of(api, session_options, offered)),
      backend_(backend_of(options_)),
      record_(SessionRecord::current()),
      registry_(create(api, ep_api_.ReleaseKernelRegistry, ep_api_.CreateKernelRegistry)) {
  ort_version_supported = kApiVersion;
  GetName = [](const OrtEp* self) noexcept {
    return provider_name(static_cast<const Provider*>(self)->backend_);
  };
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
    if (!offer.op->only_fused) register_kernel(*offer.op, offer.host_inputs);
  }
  backend_.provider ? serve_device() : warn_on_first_run();
}

Provider::~Provider() {
  if (backend_.provider) backend_.provider->device().trim();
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

void Provider::serve_device() {
  const OrtKernelCreateFunc create = [](void* state, const OrtKernelInfo*, OrtKernelImpl** kernel) {
    const Provider& self = *static_cast<Provider*>(state);
    const DeviceProvider& provider = *self.backend_.provider;
    return guard(self.api_, provider.name, [&] { *kernel = new_copy_kernel(self.api_, provider); });
  };
  // onnxruntime's own kernels for these leave the tensor on the host.
  OpDef copy = {"", "MemcpyFromHost", {}, {}, {}, {}};
  add_kernel(copy, std::array{size_t{0}}, false, create, this);
  copy.type = "MemcpyToHost";
  add_kernel(copy, {}, true, create, this);
  OnRunStart = [](OrtEp* ep, const OrtRunOptions*) noexcept {
    const Provider& self = *static_cast<Provider*>(ep);
    return guard(self.api_, provider_name(self.backend_),
                 [&] { self.backend_.provider->device().begin_run(); });
  };
  OnRunEnd = [](OrtEp* ep, const OrtRunOptions*, bool waits) noexcept {
    const Provider& self = *static_cast<Provider*>(ep);
    return guard(self.api_, provider_name(self.backend_),
                 [&] { self.backend_.provider->device().flush(waits); });
  };
}

void Provider::add_kernel(const OpDef& op, std::span<const size_t> host_inputs, bool host_output,
                          OrtKernelCreateFunc make_kernel, void* state) {
  const auto owner = create(api_, ep_api_.ReleaseKernelDefBuilder, ep_api_.CreateKernelDefBuilder);
  OrtKernelDefBuilder* builder = owner.get();
  check(api_, ep_api_.KernelDefBuilder_SetDomain(builder, op.domain));
  check(api_, ep_api_.KernelDefBuilder_SetOperatorType(builder, op.type));
  check(api_, ep_api_.KernelDefBuilder_SetSinceVersion(builder, op.first_version, op.last_version));
  check(api_, ep_api_.KernelDefBuilder_SetExecutionProvider(builder, provider_name(backend_)));
  for (const size_t index : host_inputs)
    check(api_, ep_api_.KernelDefBuilder_SetInputMemType(builder, index, OrtMemTypeCPUInput));
  if (host_output) check(api_, ep_api_.KernelDefBuilder_SetOutputMemType(builder, 0, OrtMemTypeCPUOutput));
  const auto def = create(api_, ep_api_.ReleaseKernelDef, ep_api_.KernelDefBuilder_Build, builder);
  check(api_, ep_api_.KernelRegistry_AddKernel(registry_.get(), def.get(), make_kernel, state));
}

void Provider::register_kernel(const OpDef& op, std::span<const size_t> host_inputs) {
  const OrtKernelCreateFunc create = [](void* state, const OrtKernelInfo* info, OrtKernelImpl** kernel) {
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
  registrations_.push_back({*this, op});
  add_kernel(op, host_inputs, false, create, &registrations_.back());
}

}  // namespace catlass::ep
