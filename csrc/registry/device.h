// A device is a processor with memory of its own, such as a GPU. Its library comes from the same build as the
// plugin, so C++ types may cross between the two.
#pragma once

#include <span>
#include <string>

#include "ops/attention.h"
#include "ops/embedding.h"
#include "ops/gate.h"
#include "ops/linear.h"
#include "ops/norm.h"
#include "ops/product.h"
#include "ops/quantize.h"

namespace catlass {

struct DeviceState {
  std::string name;
  int64_t free_bytes = 0;
  int64_t held_bytes = 0;  // by live tensors and weights
  int64_t launched_kernels = 0;
  int64_t replayed_kernels = 0;  // as part of a graph
  int64_t replayed_graphs = 0;
};

// All work joins one queue for the whole process, so memory may be reused as soon as it is released.
class Device : public Memory {
 public:
  virtual DeviceState state() const = 0;
  virtual void* stream() const = 0;

  virtual void* allocate(int64_t bytes) const = 0;
  virtual void release(void* data) const noexcept = 0;
  // Gives cached memory back to the driver.
  virtual void trim() const noexcept = 0;

  // The host's memory is free for other uses when these return.
  virtual void upload(void* to, const void* from, int64_t bytes) const = 0;
  virtual void download(void* to, const void* from, int64_t bytes) const = 0;
  // to[o][i] = from[o][indices[i]], where `from` is [outer, size] items of `bytes`.
  virtual void take(void* to, const void* from, int64_t outer, int64_t size, int64_t bytes,
                    std::span<const int64_t> indices) const = 0;

  virtual void begin_run() const = 0;
  // Starts what is queued. If it waits, it also reports any failure of that work.
  virtual void flush(bool waits) const = 0;

  // An empty name asks for the family's default kernel.
  virtual void create(const std::string& name, std::unique_ptr<LinearKernel>& kernel) const = 0;
  virtual void create(const std::string& name, std::unique_ptr<EmbeddingKernel>& kernel) const = 0;
  virtual void create(const std::string& name, std::unique_ptr<NormKernel>& kernel) const = 0;
  virtual void create(const std::string& name, std::unique_ptr<GateKernel>& kernel) const = 0;
  virtual void create(const std::string& name, std::unique_ptr<AttentionKernel>& kernel) const = 0;
  virtual void create(const std::string& name, std::unique_ptr<ProductKernel>& kernel) const = 0;
  virtual void create(const std::string& name, std::unique_ptr<QuantizeKernel>& kernel) const = 0;

  template <class Family>
  std::unique_ptr<Family> kernel(const std::string& name) const {
    std::unique_ptr<Family> made;
    if constexpr (requires { create(name, made); }) create(name, made);
    if (!made) decline("the device has no kernel for this op");
    return made;
  }

 protected:
  ~Device() = default;
};

}  // namespace catlass
