// The interface of every family of kernels that only has to run.
#pragma once

#include "core/executor.h"
#include "core/tensor.h"

namespace catlass {

template <class Args>
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Args& args, const Executor& executor) const = 0;
};

}  // namespace catlass
