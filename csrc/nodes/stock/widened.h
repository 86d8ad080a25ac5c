// For kernels that take only fp32, in ops that also allow 16-bit floats.
#pragma once

#include <vector>

#include "core/floats.h"
#include "nodes/node.h"

namespace catlass {

// One run's inputs and outputs as fp32. Those that are fp32 already are not copied.
class Widened {
 public:
  explicit Widened(const Call& call) : call_(call) {}

  Tensor input(size_t index) {
    const Tensor given = call_.input(index);
    return given ? Tensor{DType::kFloat32, given.shape, as_floats(given, copies_.emplace_back())} : given;
  }

  float* output(size_t index, const Shape& shape, DType type) {
    void* data = call_.output(index, shape);
    if (type == DType::kFloat32) return static_cast<float*>(data);
    return pending_.emplace_back(data, type, std::vector<float>(shape.count())).values.data();
  }

  // Call it last.
  void store_outputs() const {
    for (const auto& [to, type, values] : pending_) {
      for (int64_t i = 0; i < std::ssize(values); ++i) write_float(to, type, i, values[i]);
    }
  }

 private:
  struct Pending {
    void* to;
    DType type;
    std::vector<float> values;
  };

  const Call& call_;
  std::vector<std::vector<float>> copies_;
  std::vector<Pending> pending_;
};

}  // namespace catlass
