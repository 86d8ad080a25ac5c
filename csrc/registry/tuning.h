// Reads the files that `catlass-ep tune` writes. docs/kernels.md describes the format.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace catlass {

// For each node signature, the fastest kernel at each row count that was timed.
using Tuning = std::map<std::string, std::map<int64_t, std::string>>;

// Fails if the file is damaged, newer than this library, or from another CPU or instruction set.
Tuning read_tuning(const std::string& path, const std::string& isa);

}  // namespace catlass
