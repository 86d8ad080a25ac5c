// Small tables on their way to the GPU. All that a segment needs travels in one copy ahead of it.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

namespace catlass::cuda {

class Staging {
 public:
  // Returns where the bytes will lie on the GPU, until the next reset.
  void* add(const void* data, size_t bytes);
  void send(cudaStream_t stream);
  // Only while the stream is idle.
  void reset();
  size_t used() const;

 private:
  struct Chunk {
    void *pinned, *device;
    size_t size, used, sent;
  };
  std::vector<Chunk> chunks_;
  // Lets a copy run beside the segment before.
  cudaStream_t own_stream_ = nullptr;
  cudaEvent_t arrived_ = nullptr;
};

}  // namespace catlass::cuda
