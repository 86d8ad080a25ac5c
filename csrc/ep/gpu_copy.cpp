#include "ep/gpu_copy.h"

#include "ep/read.h"
#include "registry/gpu.h"

namespace catlass::ep {
namespace {

class CopyKernel final : public OrtKernelImpl {
 public:
  explicit CopyKernel(const OrtApi& api) : OrtKernelImpl{}, api_(api) {
    ort_version_supported = kApiVersion;
    Release = [](OrtKernelImpl* self) noexcept { delete static_cast<CopyKernel*>(self); };
    Compute = [](OrtKernelImpl* self, OrtKernelContext* context) noexcept {
      const OrtApi& api = static_cast<CopyKernel*>(self)->api_;
      return guard(api, kGpuProviderName, [&] {
        const OrtValue* source = nullptr;
        OrtValue* target = nullptr;
        check(api, api.KernelContext_GetInput(context, 0, &source));
        const Shape shape = read_tensor(api, source).shape;
        check(api, api.KernelContext_GetOutput(context, 0, shape.begin(), shape.rank(), &target));
        copy_tensor(api, source, target);
      });
    };
  }

 private:
  const OrtApi& api_;
};

}  // namespace

OrtStatus* create_copy_kernel(void* state, const OrtKernelInfo*, OrtKernelImpl** kernel) noexcept {
  const OrtApi& api = *static_cast<const OrtApi*>(state);
  return guard(api, kGpuProviderName, [&] { *kernel = new CopyKernel(api); });
}

void copy_tensor(const OrtApi& api, const OrtValue* source, OrtValue* target) {
  const auto is_on_host = [&ep_api = *api.GetEpApi()](const OrtValue* value) {
    return ep_api.MemoryDevice_GetDeviceType(ep_api.Value_GetMemoryDevice(value)) ==
           OrtMemoryInfoDeviceType_CPU;
  };
  const void* from = nullptr;
  void* to = nullptr;
  size_t bytes = 0, room = 0;
  check(api, api.GetTensorData(source, &from));
  check(api, api.GetTensorMutableData(target, &to));
  check(api, api.GetTensorSizeInBytes(source, &bytes));
  check(api, api.GetTensorSizeInBytes(target, &room));
  if (bytes != room) fail("a tensor of ", bytes, " bytes cannot be copied to one of ", room);
  if (is_on_host(source)) return gpu().upload(to, from, bytes);
  if (is_on_host(target)) return gpu().download(to, from, bytes);
  if (to != from) gpu().copy(to, from, bytes);
}

}  // namespace catlass::ep
