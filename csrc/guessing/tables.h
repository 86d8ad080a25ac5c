// The tensors of a guesser's file, by name. The file may come from anyone, so each is checked as it is read.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace catlass::guessing {

class Tables {
 public:
  void add(const std::string& name, const Tensor& tensor) { tensors_[name] = tensor; }
  bool has(const std::string& name) const { return tensors_.contains(name); }

  // A size of -1 allows any.
  const Tensor& get(const std::string& name, DType dtype, const Shape& shape) const {
    if (!has(name)) fail("it has no tensor '", name, "'");
    const Tensor& tensor = tensors_.at(name);
    const auto fits = [](int64_t size, int64_t wanted) { return size == wanted || wanted == -1; };
    if (tensor.dtype != dtype || !std::ranges::equal(tensor.shape, shape, fits))
      fail("'", name, "' is ", tensor.dtype, " ", tensor.shape, ", but must be ", dtype, " ", shape);
    return tensor;
  }

  template <class Element>
  std::vector<Element> copy(const std::string& name, DType dtype, const Shape& shape) const {
    const Tensor& tensor = get(name, dtype, shape);
    const auto* first = static_cast<const Element*>(tensor.data);
    return {first, first + tensor.shape.count()};
  }
  std::vector<float> floats(const std::string& name, const Shape& shape) const {
    return copy<float>(name, DType::kFloat32, shape);
  }

  // A list of the ids of a model's tokens.
  std::vector<int32_t> tokens(const std::string& name, int64_t vocabulary) const {
    std::vector<int32_t> ids = copy<int32_t>(name, DType::kInt32, {-1});
    for (const int32_t id : ids) {
      if (id < 0 || id >= vocabulary)
        fail("'", name, "' holds the token ", id, ", but the model has ", vocabulary);
    }
    return ids;
  }

 private:
  std::map<std::string, Tensor> tensors_;
};

}  // namespace catlass::guessing
