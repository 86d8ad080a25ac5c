// Where a kernel's operands lie. An adapter touches bulk data only through this, so it serves any device.
#pragma once

#include <memory>

#include "core/tensor.h"

namespace catlass {

class Memory {
 public:
  virtual bool is_host() const = 0;
  virtual std::shared_ptr<void> scratch(int64_t bytes) const = 0;
  virtual void zero(void* to, int64_t bytes) const = 0;
  virtual void copy(void* to, const void* from, int64_t bytes) const = 0;
  // Writes floats, with each row of `from` stretched to `width` by repeating each element `repeat` times. A
  // uint64 holds a float's bits, of which the lowest 13 do not count.
  virtual void spread(float* to, const Tensor& from, int64_t repeat, int64_t width) const = 0;

 protected:
  ~Memory() = default;
};

constexpr uint32_t kWideScaleBits = ~0x1fffu;

const Memory& host_memory();

}  // namespace catlass
