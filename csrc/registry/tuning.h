// Reads the files that `catlass-ep tune` writes. docs/kernels.md describes the format.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace catlass {

// For each node signature, the fastest kernel at each row count that was timed.
using Tuning = std::map<std::string, std::map<int64_t, std::string>>;

struct TuningFile {
  Tuning kernels;
  std::map<std::string, std::string> weights;  // the name of a precision, by node
};

// Fails if the file is damaged or newer than this library, or chooses kernels for another CPU or
// instruction set.
TuningFile read_tuning(const std::string& path, const std::string& isa);

}  // namespace catlass
