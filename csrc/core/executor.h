// The threads that a kernel may borrow.
#pragma once

#include <cstddef>
#include <cstdint>

namespace catlass {

// What a run must do at the least: multiplications and additions, and bytes of weights or cache to read.
struct Cost {
  int64_t operations = 0;
  int64_t bytes = 0;
};

class Executor {
 public:
  // How many lanes are worth starting. The pool may be smaller, so lanes must never wait on each other.
  virtual int threads() const = 0;
  // Calls task(state, lane) once for each lane and returns when all are done. Tasks must not throw.
  virtual void run(int lanes, void (*task)(void* state, size_t lane), void* state) const = 0;

 protected:
  ~Executor() = default;
};

}  // namespace catlass
