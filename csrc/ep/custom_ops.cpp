#include "ep/custom_ops.h"

#include <cstring>
#include <deque>

#include "ep/node_kernel.h"
#include "ep/read.h"
#include "ep/shape_inference.h"

namespace catlass::ep {
namespace {

ONNXTensorElementDataType declared_type(const Port& port) {
  return static_cast<ONNXTensorElementDataType>(port.types.size() == 1 ? port.types[0] : DType::kNone);
}

OrtCustomOpInputOutputCharacteristic characteristic(const Port& port) {
  return port.optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
}

class CustomOp final : public OrtCustomOp {
 public:
  CustomOp(const OrtApi& api, const OpDef& op, bool infers_optional)
      : OrtCustomOp{}, api_(api), op_(op), infers_optional_(infers_optional) {
    version = kApiVersion;
    GetName = [](const OrtCustomOp* self) { return of(self).op_.type; };
    // Naming our provider here would override its own kernels, which can pre-pack.
    GetExecutionProviderType = [](const OrtCustomOp*) -> const char* { return nullptr; };
    GetInputTypeCount = [](const OrtCustomOp* self) { return of(self).op_.inputs.size(); };
    GetOutputTypeCount = [](const OrtCustomOp* self) { return of(self).op_.outputs.size(); };
    GetInputType = [](const OrtCustomOp* self, size_t i) { return declared_type(of(self).op_.inputs[i]); };
    GetOutputType = [](const OrtCustomOp* self, size_t i) { return declared_type(of(self).op_.outputs[i]); };
    GetInputCharacteristic = [](const OrtCustomOp* self, size_t i) {
      return characteristic(of(self).op_.inputs[i]);
    };
    GetOutputCharacteristic = [](const OrtCustomOp* self, size_t i) {
      return characteristic(of(self).op_.outputs[i]);
    };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
    GetStartVersion = [](const OrtCustomOp*) { return 1; };
    GetEndVersion = [](const OrtCustomOp*) { return 1; };
    InferOutputShapeFn = [](const OrtCustomOp* self, OrtShapeInferContext* context) {
      return infer_shapes(of(self).api_, of(self).op_, context, of(self).infers_optional_);
    };
    CreateKernelV2 = [](const OrtCustomOp* self, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
      return of(self).create_kernel(info, kernel);
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return static_cast<NodeKernel*>(kernel)->run(context);
    };
    KernelDestroy = [](void* kernel) { delete static_cast<NodeKernel*>(kernel); };
  }

 private:
  static const CustomOp& of(const OrtCustomOp* self) { return *static_cast<const CustomOp*>(self); }

  OrtStatus* create_kernel(const OrtKernelInfo* info, void** kernel) const {
    std::string where;
    return guard(api_, where, [&] {
      where = label(op_.type, read_node_name(api_, info));
      OrtKeyValuePairs* config = nullptr;
      check(api_, api_.KernelInfo_GetConfigEntries(info, &config));
      const Owned<OrtKeyValuePairs> owned(config, api_.ReleaseKeyValuePairs);
      *kernel = new NodeKernel(api_, op_, read_node(api_, op_, info),
                               parse_options(read_options(api_, config)).on_cpu(), SessionRecord::current());
    });
  }

  const OrtApi& api_;
  const OpDef& op_;
  bool infers_optional_;
};

struct Domain {
  OrtCustomOpDomain* handle = nullptr;
  std::deque<CustomOp> ops;
};

}  // namespace

OrtCustomOpDomain* custom_op_domain(const OrtApi& api, const char* ort_version) {
  static std::mutex mutex;
  static auto& domains = *new std::map<const OrtApi*, Domain>;
  const std::lock_guard lock(mutex);
  Domain& domain = domains[&api];
  if (domain.handle) return domain.handle;
  const bool infers_optional = strverscmp(ort_version, "1.30") >= 0;
  OrtCustomOpDomain* handle = nullptr;
  check(api, api.CreateCustomOpDomain(kDomain, &handle));
  for (const OpDef& op : all_ops()) {
    if (op.is_ours())
      check(api, api.CustomOpDomain_Add(handle, &domain.ops.emplace_back(api, op, infers_optional)));
  }
  return domain.handle = handle;
}

}  // namespace catlass::ep
