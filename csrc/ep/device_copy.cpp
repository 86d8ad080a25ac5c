#include "ep/device_copy.h"

#include "ep/read.h"

namespace catlass::ep {
namespace {

class CopyKernel final : public OrtKernelImpl {
 public:
  CopyKernel(const OrtApi& api, const DeviceProvider& provider)
      : OrtKernelImpl{}, api_(api), provider_(provider) {
    ort_version_supported = kApiVersion;
    Release = [](OrtKernelImpl* self) noexcept { delete static_cast<CopyKernel*>(self); };
    Compute = [](OrtKernelImpl* self, OrtKernelContext* context) noexcept {
      const OrtApi& api = static_cast<CopyKernel*>(self)->api_;
      const DeviceProvider& provider = static_cast<CopyKernel*>(self)->provider_;
      return guard(api, provider.name, [&] {
        const OrtValue* source = nullptr;
        OrtValue* target = nullptr;
        check(api, api.KernelContext_GetInput(context, 0, &source));
        const Shape shape = read_tensor(api, source).shape;
        check(api, api.KernelContext_GetOutput(context, 0, shape.begin(), shape.rank(), &target));
        copy_tensor(api, provider.device(), source, target);
      });
    };
  }

 private:
  const OrtApi& api_;
  const DeviceProvider& provider_;
};

}  // namespace

OrtKernelImpl* new_copy_kernel(const OrtApi& api, const DeviceProvider& provider) {
  return new CopyKernel(api, provider);
}

void copy_tensor(const OrtApi& api, const Device& device, const OrtValue* source, OrtValue* target) {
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
  if (is_on_host(source)) return device.upload(to, from, bytes);
  if (is_on_host(target)) return device.download(to, from, bytes);
  if (to != from) device.copy(to, from, bytes);
}

}  // namespace catlass::ep
