// onnxruntime creates the allocator and the transfer on registration, so they reach for the device only on
// use.
#include "ep/device_factory.h"

#include "ep/device_copy.h"

namespace catlass::ep {
namespace {

class Allocator final : public OrtAllocator {
 public:
  Allocator(const OrtMemoryInfo* info, const DeviceProvider& provider)
      : OrtAllocator{}, info_(info), provider_(provider) {
    version = kApiVersion;
    // onnxruntime takes no status from here, and does not always check for null. Its callers catch this.
    Alloc = Reserve = [](OrtAllocator* self, size_t bytes) {
      return device_of(self).allocate(static_cast<int64_t>(bytes));
    };
    Free = [](OrtAllocator* self, void* data) {
      if (data) device_of(self).release(data);
    };
    Info = [](const OrtAllocator* self) { return static_cast<const Allocator*>(self)->info_; };
  }

 private:
  static const Device& device_of(OrtAllocator* self) {
    return static_cast<Allocator*>(self)->provider_.device();
  }

  const OrtMemoryInfo* info_;
  const DeviceProvider& provider_;
};

class Transfer final : public OrtDataTransferImpl {
 public:
  Transfer(const Factory& factory, const OrtMemoryInfo* info)
      : OrtDataTransferImpl{},
        factory_(factory),
        ep_api_(*factory.api.GetEpApi()),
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
      const Factory& factory = static_cast<Transfer*>(self)->factory_;
      return factory.guarded([&] {
        for (size_t i = 0; i < count; ++i)
          copy_tensor(factory.api, factory.backend.provider->device(), from[i], to[i]);
      });
    };
  }

 private:
  bool is_ours(const OrtMemoryDevice* device) const { return ep_api_.MemoryDevice_AreEqual(device, ours_); }
  bool reaches(const OrtMemoryDevice* one, const OrtMemoryDevice* other) const {
    return is_ours(one) &&
           (is_ours(other) || ep_api_.MemoryDevice_GetDeviceType(other) == OrtMemoryInfoDeviceType_CPU);
  }

  const Factory& factory_;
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
  explicit Stream(const Factory& factory)
      : OrtSyncStreamImpl{}, factory_(factory), device_(factory.backend.provider->device()) {
    ort_version_supported = kApiVersion;
    Release = [](OrtSyncStreamImpl* self) noexcept { delete static_cast<Stream*>(self); };
    GetHandle = [](OrtSyncStreamImpl* self) noexcept { return static_cast<Stream*>(self)->device_.stream(); };
    CreateNotification = [](OrtSyncStreamImpl* self, OrtSyncNotificationImpl** made) noexcept {
      return static_cast<Stream*>(self)->factory_.guarded([&] { *made = new Notification; });
    };
    Flush = [](OrtSyncStreamImpl* self) noexcept {
      const Stream& stream = *static_cast<Stream*>(self);
      return stream.factory_.guarded([&] { stream.device_.flush(true); });
    };
    OnSessionRunEnd = [](OrtSyncStreamImpl*) noexcept -> OrtStatus* { return nullptr; };
  }

 private:
  const Factory& factory_;
  const Device& device_;
};

class DeviceFactory final : public Factory {
 public:
  DeviceFactory(const OrtApi& api, const char* ort_version, const Backend& backend)
      : Factory(api, ort_version, backend),
        // A container may hide the device from onnxruntime's own search.
        hardware_(create(api, api.GetEpApi()->ReleaseHardwareDevice, api.GetEpApi()->CreateHardwareDevice,
                         OrtHardwareDeviceType_GPU, backend.provider->vendor_id, 0, backend.provider->vendor,
                         nullptr)),
        memory_(create(api, api.ReleaseMemoryInfo, api.CreateMemoryInfo_V2, backend.provider->name,
                       OrtMemoryInfoDeviceType_GPU, backend.provider->vendor_id, 0,
                       OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator)) {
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
      return of(self).guarded(
          [&] { *made = new Allocator(of(self).memory_.get(), *of(self).backend.provider); });
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* made) noexcept {
      delete static_cast<Allocator*>(made);
    };
    CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** made) noexcept {
      return of(self).guarded([&] { *made = new Transfer(of(self), of(self).memory_.get()); });
    };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return true; };
    CreateSyncStreamForDevice = [](OrtEpFactory* self, const OrtMemoryDevice*, const OrtKeyValuePairs*,
                                   OrtSyncStreamImpl** made) noexcept {
      return of(self).guarded([&] { *made = new Stream(of(self)); });
    };
  }

 private:
  static DeviceFactory& of(OrtEpFactory* self) { return *static_cast<DeviceFactory*>(self); }

  Owned<OrtHardwareDevice> hardware_;
  Owned<OrtMemoryInfo> memory_;
};

}  // namespace

std::unique_ptr<Factory> make_device_factory(const OrtApi& api, const char* ort_version,
                                             const Backend& backend) {
  return std::make_unique<DeviceFactory>(api, ort_version, backend);
}

}  // namespace catlass::ep
