// Stands in for the CUDA library. Its addresses crash the host that reads them, and only RmsNorm and the
// moves compute anything. It counts downloads as `replayed_graphs`.
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>

#include "registry/cuda_library.h"

namespace catlass {
namespace {

constexpr uintptr_t kTag = uintptr_t{1} << 54;

template <class T = char>
T* real(const void* device) {
  const auto address = reinterpret_cast<uintptr_t>(device);
  if (address && !(address & kTag)) fail("the fake GPU was given the host's memory");
  return reinterpret_cast<T*>(address & ~kTag);
}

struct Weight : PackedWeight {
  explicit Weight(const WeightView& view) : PackedWeight(view.n, view.k) {
    if (n && k) static_cast<void>(*static_cast<const volatile char*>(view.values.data));
  }
  int64_t bytes() const override { return 1; }
};

template <class Family, class Args>
struct Idle : Family {
  void run(const Args&, const Executor&) const override {}
};

template <class Family, class Args>
struct IdleWithWeights : Idle<Family, Args> {
  WeightPtr pack(const WeightView& view, Lifetime) const override { return std::make_shared<Weight>(view); }
};

struct Products : Idle<ProductKernel, ProductArgs> {
  WeightPtr pack(const Operand& b) const override {
    real(b.data);
    return nullptr;
  }
};

struct Norm : NormKernel {
  void run(const HeadNormArgs&, const Executor&) const override {}
  void run(const NormArgs& args, const Executor&) const override {
    const int64_t width = args.x.shape[-1];
    for (int64_t row = 0; args.x.dtype == DType::kFloat32 && row < args.x.shape.rows(); ++row) {
      const float* x = real<float>(args.x.data) + row * width;
      float squares = 0;
      for (int64_t i = 0; i < width; ++i) squares += x[i] * x[i];
      for (int64_t i = 0; i < width; ++i)
        real<float>(args.y)[row * width + i] =
            x[i] / std::sqrt(squares / width + args.epsilon) * real<float>(args.weight.data)[i];
    }
  }
};

struct Fake final : Device {
  DeviceState state() const override { return counts; }
  void* stream() const override { return const_cast<Fake*>(this); }
  void trim() const noexcept override {}
  void flush(bool) const override {}
  void begin_run() const override {}
  bool is_host() const override { return false; }

  void* allocate(int64_t bytes) const override {
    if (bytes > counts.free_bytes) fail("the GPU is out of memory");
    if (bytes == 0) return nullptr;
    void* data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(std::calloc(bytes, 1)) | kTag);
    counts.held_bytes += sizes[data] = bytes;
    return data;
  }
  void release(void* data) const noexcept override {
    counts.held_bytes -= sizes[data];
    std::free(real(data));
  }
  std::shared_ptr<void> scratch(int64_t bytes) const override {
    return {allocate(bytes), [this](void* data) { release(data); }};
  }

  void upload(void* to, const void* from, int64_t bytes) const override {
    std::memcpy(real(to), from, bytes);
  }
  void download(void* to, const void* from, int64_t bytes) const override {
    std::memcpy(to, real(from), bytes);
    ++counts.replayed_graphs;
  }
  void zero(void* to, int64_t bytes) const override { std::memset(real(to), 0, bytes); }
  void copy(void* to, const void* from, int64_t bytes) const override { upload(to, real(from), bytes); }
  void spread(float* to, const Tensor& from, int64_t, int64_t) const override { real(to), real(from.data); }
  void take(void* to, const void* from, int64_t outer, int64_t size, int64_t bytes,
            std::span<const int64_t> indices) const override {
    char* next = real(to);
    for (int64_t run = 0; run < outer; ++run) {
      for (const int64_t index : indices)
        next = std::copy_n(real(from) + (run * size + index) * bytes, bytes, next);
    }
  }

#define CREATES(Family, ...)                                                      \
  void create(const std::string&, std::unique_ptr<Family>& made) const override { \
    made.reset(new __VA_ARGS__);                                                  \
  }
  CREATES(LinearKernel, IdleWithWeights<LinearKernel, LinearArgs>)
  CREATES(EmbeddingKernel, IdleWithWeights<EmbeddingKernel, EmbeddingArgs>)
  CREATES(NormKernel, Norm)
  CREATES(GateKernel, Idle<GateKernel, GateArgs>)
  CREATES(AttentionKernel, Idle<AttentionKernel, AttentionArgs>)
  CREATES(ProductKernel, Products)
  CREATES(QuantizeKernel, Idle<QuantizeKernel, QuantizeArgs>)

  mutable DeviceState counts = {"fake", int64_t{1} << 30};
  mutable std::map<void*, int64_t> sizes;
};

}  // namespace

const Device* catlass_cuda_open(const char*) { return new Fake; }

}  // namespace catlass
