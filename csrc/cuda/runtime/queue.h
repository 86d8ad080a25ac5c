// The one stream. Launches are held back and started in segments, which lets a run that repeats an earlier
// one replay as CUDA graphs while every check on the host still runs.
#pragma once

#include <map>
#include <mutex>

#include "cuda/runtime/check.h"
#include "cuda/runtime/graphs.h"
#include "cuda/runtime/staging.h"
#include "registry/device.h"

namespace catlass::cuda {

class Queue {
 public:
  // Throws if there is no usable GPU.
  static Queue& get();

  void add(Launch launch, const void* parameter);
  void* stage(const void* data, size_t bytes) { return staging_.add(data, bytes); }
  void start();
  void wait();
  void begin_run() {
    place_ = 0;
    was_full_ = false;
  }

  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  DeviceState state;

 private:
  friend class Turn;
  Queue();

  std::recursive_mutex mutex_;
  int turns_ = 0;
  int place_ = 0;          // of the next segment in its run
  bool was_full_ = false;  // the last segment
  Segment pending_;
  Staging staging_;
  Graphs graphs_;
  std::map<const void*, unsigned> shared_limits_;
};

// Hold one to use the queue. Staged tables last until it ends, and then until their kernels are done.
class Turn {
 public:
  Turn();
  ~Turn() { --queue_.turns_; }

  Queue* operator->() const { return &queue_; }

  template <class T>
  const T* stage(const std::vector<T>& items) const {
    return static_cast<const T*>(queue_.stage(items.data(), items.size() * sizeof(T)));
  }

  // A kernel starts while the one before it runs, so it must call await_previous before it touches anything
  // but weights and staged tables.
  template <class Parameter>
  void launch(void (*kernel)(Parameter), int64_t blocks, unsigned threads, size_t shared_bytes,
              const Parameter& parameter) const {
    if (blocks == 0) return;
    queue_.add(
        {reinterpret_cast<const void*>(kernel), static_cast<unsigned>(small(blocks, "blocks of threads")),
         threads, static_cast<unsigned>(shared_bytes), 0, sizeof parameter},
        &parameter);
  }

 private:
  Queue& queue_;
  std::lock_guard<std::recursive_mutex> lock_;
};

}  // namespace catlass::cuda
