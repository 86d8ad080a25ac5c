#include "ep/custom_ops.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <deque>

#include "backends/backend.h"
#include "ep/node_kernel.h"
#include "ep/read.h"
#include "ep/shape_inference.h"

namespace catlass::ep {
namespace {

// An output that gets no rule takes the type of the last input that has several, which may be a weight. So an
// op with such an output is declared once for each type of its first input, and leaves nothing to guess.
std::vector<DType> first_input_types(const OpDef& op, bool infers_optional) {
  const auto is_guessed = [](const Port& port) { return port.optional && port.types.size() > 1; };
  if (infers_optional || std::ranges::none_of(op.outputs, is_guessed)) return {DType::kNone};
  return op.inputs[0].types;
}

OrtCustomOpInputOutputCharacteristic characteristic(const Port& port) {
  return port.optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
}

class CustomOp final : public OrtCustomOp {
 public:
  CustomOp(const OrtApi& api, const OpDef& op, bool infers_optional, DType first_type)
      : OrtCustomOp{}, api_(api), op_(op), infers_optional_(infers_optional), first_type_(first_type) {
    version = kApiVersion;
    GetName = [](const OrtCustomOp* self) { return of(self).op_.type; };
    // Naming our provider here would override its own kernels, which can pre-pack.
    GetExecutionProviderType = [](const OrtCustomOp*) -> const char* { return nullptr; };
    GetInputTypeCount = [](const OrtCustomOp* self) { return of(self).op_.inputs.size(); };
    GetOutputTypeCount = [](const OrtCustomOp* self) { return of(self).op_.outputs.size(); };
    GetInputType = [](const OrtCustomOp* self, size_t i) {
      return of(self).declared(of(self).op_.inputs[i]);
    };
    GetOutputType = [](const OrtCustomOp* self, size_t i) {
      return of(self).declared(of(self).op_.outputs[i]);
    };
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

  ONNXTensorElementDataType declared(const Port& port) const {
    const DType of_several = port.types == op_.inputs[0].types ? first_type_ : DType::kNone;
    return static_cast<ONNXTensorElementDataType>(port.types.size() == 1 ? port.types[0] : of_several);
  }

  OrtStatus* create_kernel(const OrtKernelInfo* info, void** kernel) const {
    std::string where;
    return guard(api_, where, [&] {
      where = label(op_.type, read_node_name(api_, info));
      const auto config = create(api_, api_.ReleaseKeyValuePairs, api_.KernelInfo_GetConfigEntries, info);
      const Options options = parse_options(read_options(api_, config.get()));
      *kernel = new NodeKernel(api_, op_, read_node(api_, op_, info), options, SessionRecord::current());
    });
  }

  const OrtApi& api_;
  const OpDef& op_;
  bool infers_optional_;
  DType first_type_;  // of the ports that list the first input's types; kNone leaves it open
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
  std::pair<int, int> version;
  const char* end = ort_version + std::strlen(ort_version);
  if (const char* dot = std::from_chars(ort_version, end, version.first).ptr; dot != end)
    std::from_chars(dot + 1, end, version.second);
  const bool infers_optional = version >= std::pair(1, 30);
  OrtCustomOpDomain* handle = nullptr;
  check(api, api.CreateCustomOpDomain(kDomain, &handle));
  for (const OpDef& op : all_ops()) {
    if (!op.is_ours()) continue;
    for (const DType type : first_input_types(op, infers_optional))
      check(api, api.CustomOpDomain_Add(handle, &domain.ops.emplace_back(api, op, infers_optional, type)));
  }
  return domain.handle = handle;
}

}  // namespace catlass::ep
