#include "core/memory.h"

#include <cstring>

#include "core/buffer.h"
#include "core/scalar.h"

namespace catlass {
namespace {

float read_scale(const Tensor& from, int64_t index) {
  if (from.dtype != DType::kUint64) return read_float(from.data, from.dtype, index);
  return std::bit_cast<float>(static_cast<uint32_t>(static_cast<const uint64_t*>(from.data)[index]) &
                              kWideScaleBits);
}

class HostMemory final : public Memory {
 public:
  bool is_host() const override { return true; }

  std::shared_ptr<void> scratch(int64_t bytes) const override {
    const auto buffer = std::make_shared<Buffer<char>>(bytes);
    return {buffer, buffer->data()};
  }

  void zero(void* to, int64_t bytes) const override {
    if (bytes > 0) std::memset(to, 0, bytes);
  }

  void copy(void* to, const void* from, int64_t bytes) const override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  void spread(float* to, const Tensor& from, int64_t repeat, int64_t width) const override {
    const int64_t across = from.shape[-1];
    for (int64_t row = 0, rows = from.shape.rows(); row < rows; ++row, to += width) {
      for (int64_t index = 0; index < across; ++index) {
        const Range columns = piece(width, repeat, index);
        std::fill_n(to + columns.begin, columns.size(), read_scale(from, row * across + index));
      }
    }
  }
};

}  // namespace

const Memory& host_memory() {
  static const HostMemory memory;
  return memory;
}

}  // namespace catlass
