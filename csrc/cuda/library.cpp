// The library as the plugin sees it.
#include <cstring>

#include "cuda/block/move.h"
#include "cuda/kernels/kernels.h"
#include "cuda/runtime/allocator.h"

namespace catlass {
namespace cuda {
namespace {

class Library final : public Device {
 public:
  DeviceState state() const override {
    const Turn turn;
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the free memory");
    turn->state.free_bytes = static_cast<int64_t>(free);
    return turn->state;
  }
  void* stream() const override { return Queue::get().stream; }
  void flush(bool waits) const override { waits ? Turn()->wait() : Turn()->start(); }
  void begin_run() const override { Turn()->begin_run(); }

  bool is_host() const override { return false; }
  void* allocate(int64_t bytes) const override { return cuda::allocate(bytes); }
  void release(void* data) const noexcept override { cuda::release(data); }
  void trim() const noexcept override { cuda::trim(); }
  std::shared_ptr<void> scratch(int64_t bytes) const override { return cuda::scratch(bytes); }

  void upload(void* to, const void* from, int64_t bytes) const override {
    cuda::upload(Turn(), to, from, bytes);
  }
  void download(void* to, const void* from, int64_t bytes) const override {
    cuda::download(Turn(), to, from, bytes);
  }
  void zero(void* to, int64_t bytes) const override { move_rows(Turn(), {to, nullptr, 1, bytes, 0}); }
  void copy(void* to, const void* from, int64_t bytes) const override {
    move_rows(Turn(), {to, from, 1, bytes, bytes});
  }
  void take(void* to, const void* from, int64_t outer, int64_t size, int64_t bytes,
            std::span<const int64_t> indices) const override {
    const Turn turn;
    const auto* staged = static_cast<const int64_t*>(turn->stage(indices.data(), indices.size_bytes()));
    move_rows(turn, {to, from, outer * std::ssize(indices), bytes, bytes, staged, std::ssize(indices), size});
  }
  void spread(float* to, const Tensor& from, int64_t repeat, int64_t width) const override {
    cuda::spread(Turn(), to, from, repeat, width);
  }

  void create(const std::string& name, std::unique_ptr<LinearKernel>& made) const override {
    made = make_linear(name);
  }
  void create(const std::string& name, std::unique_ptr<AttentionKernel>& made) const override {
    made = make_attention(name);
  }
  void create(const std::string&, std::unique_ptr<EmbeddingKernel>& made) const override {
    made = make_embedding();
  }
  void create(const std::string&, std::unique_ptr<NormKernel>& made) const override { made = make_norm(); }
  void create(const std::string&, std::unique_ptr<GateKernel>& made) const override { made = make_gate(); }
  void create(const std::string&, std::unique_ptr<ProductKernel>& made) const override {
    made = make_product();
  }
  void create(const std::string&, std::unique_ptr<QuantizeKernel>& made) const override {
    made = make_quantize();
  }
};

}  // namespace
}  // namespace cuda

const Device* catlass_cuda_open(const char* version) {
  if (std::strcmp(version, CATLASS_VERSION) != 0)
    fail("the CUDA library has version " CATLASS_VERSION ", but the plugin needs ", version,
         "; build both at once");
  cuda::Queue::get();
  static const cuda::Library library;
  return &library;
}

}  // namespace catlass
