// Kernel launches as data, so that they can be compared and replayed.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

namespace catlass::cuda {

struct Launch {
  const void* function;
  unsigned blocks, threads, shared_bytes;
  size_t first_byte, bytes;  // of its one parameter
};

struct Segment {
  std::vector<Launch> launches;
  std::vector<char> parameters;

  void* parameter(const Launch& launch) { return parameters.data() + launch.first_byte; }
};

}  // namespace catlass::cuda
