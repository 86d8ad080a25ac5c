// The CPU runs every op, with the built-in kernels and with those that users register.
#pragma once

#include "backends/backend.h"

namespace catlass {

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(const char* name);

  std::vector<std::string> kernel_names(const Offer& offer) const override;

 protected:
  void choose(Plan& plan, const OpDef& op, const Node& node, const Options& options,
              const std::string& variant) const override;
};

}  // namespace catlass
