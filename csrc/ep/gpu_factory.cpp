// onnxruntime creates the allocator and the transfer on registration, so they reach for the GPU only on use.
#include "ep/gpu_factory.h"

#include "ep/gpu_copy.h"
#include "registry/gpu.h"

namespace catlass::ep {
namespace {

constexpr uint32_t kNvidia = 0x10de;

class Allocator final : public OrtAllocator {
 public:
  explicit Allocator(const OrtMemoryInfo* info) : OrtAllocator{}, info_(info) {
    version = kApiVersion;
    // onnxruntime takes no status from here, and does not always check for null. Its callers catch this.
    Alloc = Reserve = [](OrtAllocator*, size_t bytes) { return gpu().allocate(static_cast<int64_t>(bytes)); };
    Free = [](OrtAllocator*, void* data) {
      if (data) gpu().release(data);
    };
    Info = [](const OrtAllocator* self) { return static_cast<const Allocator*>(self)->info_; };
  }

 private:
  const OrtMemoryInfo* info_;
};

class Transfer final : public OrtDataTransferImpl {
 public:
  Transfer(const OrtApi& api, const OrtMemoryInfo* info)
      : OrtDataTransferImpl{},
        api_(api),
        ep_api_(*api.GetEpApi()),
        ours_(ep_api_.MemoryInfo_GetMemoryDevice(info)) {
    ort_version_supported = kApiVersion;
    Release = [](OrtDataTransferImpl* self) noexcept { delete static_cast<Transfer*>(self); };
    CanCopy = [](const OrtDataTransferImpl* self, const OrtMemoryDevice* from,
                 const OrtMemoryDevice* to) noexcept {
      const Transfer& transfer = *static_cast<const Transfer*>(self);
      return transfer.reaches(from, to) || transfer.reaches(to, from);
    };
    CopyTensors = [](OrtDataTransferImpl* self, const OrtValue** from, OrtValue** to, OrtSyncStream**,
                     size_t count) noexcept {
      const Transfer& transfer = *static_cast<Transfer*>(self);
      return guard(transfer.api_, kGpuProviderName, [&] {
        for (size_t i = 0; i < count; ++i) copy_tensor(transfer.api_, from[i], to[i]);
      });
    };
  }

 private:
  bool is_ours(const OrtMemoryDevice* device) const { return ep_api_.MemoryDevice_AreEqual(device, ours_); }
  bool reaches(const OrtMemoryDevice* one, const OrtMemoryDevice* other) const {
    return is_ours(one) &&
           (is_ours(other) || ep_api_.MemoryDevice_GetDeviceType(other) == OrtMemoryInfoDeviceType_CPU);
  }

  const OrtApi& api_;
  const OrtEpApi& ep_api_;
  const OrtMemoryDevice* ours_;
};

// Every stream is the one queue, and a download waits for it, so there is nothing else to wait for.
class Notification final : public OrtSyncNotificationImpl {
 public:
  Notification() : OrtSyncNotificationImpl{} {
    ort_version_supported = kApiVersion;
    Release = [](OrtSyncNotificationImpl* self) noexcept { delete static_cast<Notification*>(self); };
    Activate = WaitOnHost = [](OrtSyncNotificationImpl*) noexcept -> OrtStatus* { return nullptr; };
    WaitOnDevice = [](OrtSyncNotificationImpl*, OrtSyncStream*) noexcept -> OrtStatus* { return nullptr; };
  }
};

class Stream final : public OrtSyncStreamImpl {
 public:
  explicit Stream(const OrtApi& api) : OrtSyncStreamImpl{}, api_(api), handle_(gpu().stream()) {
    ort_version_supported = kApiVersion;
    Release = [](OrtSyncStreamImpl* self) noexcept { delete static_cast<Stream*>(self); };
    GetHandle = [](OrtSyncStreamImpl* self) noexcept { return static_cast<Stream*>(self)->handle_; };
    CreateNotification = [](OrtSyncStreamImpl* self, OrtSyncNotificationImpl** made) noexcept {
      return guard(static_cast<Stream*>(self)->api_, kGpuProviderName, [&] { *made = new Notification; });
    };
    Flush = [](OrtSyncStreamImpl* self) noexcept {
      return guard(static_cast<Stream*>(self)->api_, kGpuProviderName, [] { gpu().flush(true); });
    };
    OnSessionRunEnd = [](OrtSyncStreamImpl*) noexcept -> OrtStatus* { return nullptr; };
  }

 private:
  const OrtApi& api_;
  void* handle_;
};

class GpuFactory final : public Factory {
 public:
  GpuFactory(const OrtApi& api, const char* ort_version)
      : Factory(api, ort_version, true),
        hardware_(nullptr, api.GetEpApi()->ReleaseHardwareDevice),
        memory_(nullptr, api.ReleaseMemoryInfo) {
    // A container may hide the GPU from onnxruntime's own search.
    OrtHardwareDevice* hardware = nullptr;
    check(api, api.GetEpApi()->CreateHardwareDevice(OrtHardwareDeviceType_GPU, kNvidia, 0, "NVIDIA", nullptr,
                                                    &hardware));
    hardware_.reset(hardware);
    OrtMemoryInfo* memory = nullptr;
    check(api, api.CreateMemoryInfo_V2("CatlassCuda", OrtMemoryInfoDeviceType_GPU, kNvidia, 0,
                                       OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator, &memory));
    memory_.reset(memory);

    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const*, size_t,
                             OrtEpDevice** offered, size_t room, size_t* count) noexcept {
      *count = 0;
      return of(self).guarded([&] {
        if (room < 1) return;
        const OrtEpApi& ep_api = *of(self).api.GetEpApi();
        check(of(self).api, ep_api.CreateEpDevice(self, of(self).hardware_.get(), nullptr, nullptr, offered));
        check(of(self).api, ep_api.EpDevice_AddAllocatorInfo(*offered, of(self).memory_.get()));
        *count = 1;
      });
    };
    CreateAllocator = [](OrtEpFactory* self, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                         OrtAllocator** made) noexcept {
      return of(self).guarded([&] { *made = new Allocator(of(self).memory_.get()); });
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* made) noexcept {
      delete static_cast<Allocator*>(made);
    };
    CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** made) noexcept {
      return of(self).guarded([&] { *made = new Transfer(of(self).api, of(self).memory_.get()); });
    };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return true; };
    CreateSyncStreamForDevice = [](OrtEpFactory* self, const OrtMemoryDevice*, const OrtKeyValuePairs*,
                                   OrtSyncStreamImpl** made) noexcept {
      return of(self).guarded([&] { *made = new Stream(of(self).api); });
    };
  }

 private:
  static GpuFactory& of(OrtEpFactory* self) { return *static_cast<GpuFactory*>(self); }

  Owned<OrtHardwareDevice> hardware_;
  Owned<OrtMemoryInfo> memory_;
};

}  // namespace

std::unique_ptr<Factory> make_gpu_factory(const OrtApi& api, const char* ort_version) {
  return std::make_unique<GpuFactory>(api, ort_version);
}

}  // namespace catlass::ep
