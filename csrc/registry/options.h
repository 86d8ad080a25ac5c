// What a user may set, as provider options or as session config entries.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ops/linear.h"

namespace catlass {

using OptionMap = std::map<std::string, std::string>;

struct OptionHelp {
  std::string key;
  std::string values;
  std::string summary;
};

struct Options {
  std::string isa;
  std::optional<Compute> compute;  // unset: what each node asks for
  int threads = 1;

  // Fails on the first unknown key or value, and lists the valid ones.
  static Options parse(const OptionMap& given);
  static std::vector<OptionHelp> help();
};

// The CPUs that this process may run on.
int affinity_count();

}  // namespace catlass
