// Makes a kernel of a plain function.
#pragma once

#include "cpu/isa.h"
#include "registry/kernels.h"

namespace catlass::cpu {

// Calls function(args, tiles, executor), or function(args, executor) if the function takes no tiles.
template <auto function, class Args>
class FunctionKernel final : public Kernel<Args> {
 public:
  explicit FunctionKernel(const Options& options) : tiles_(kTakesTiles ? &tiles_for(options.isa) : nullptr) {}

  void run(const Args& args, const Executor& executor) const override {
    if constexpr (kTakesTiles) {
      function(args, *tiles_, executor);
    } else {
      function(args, executor);
    }
  }

 private:
  static constexpr bool kTakesTiles = std::invocable<decltype(function), Args, Tiles, const Executor&>;
  const Tiles* tiles_;
};

// The arguments' type is deduced from the entry that this is stored in.
template <auto function, class Args>
std::unique_ptr<Kernel<Args>> kernel_of(const Options& options) {
  return std::make_unique<FunctionKernel<function, Args>>(options);
}

}  // namespace catlass::cpu
