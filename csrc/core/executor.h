// The threads that a kernel may borrow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/range.h"

namespace catlass {

// What a run must do at the least: multiplications and additions, and bytes of weights or cache to read.
struct Cost {
  int64_t operations = 0;
  int64_t bytes = 0;
};

struct Stretch {
  std::weak_ptr<const uint8_t> data;
  int64_t bytes;
};

// The weights that a step streams from memory.
class Reads {
 public:
  // Tells this step from the others of a model; null if it streams nothing.
  virtual const void* key() const { return nullptr; }
  // What a lane reads first, if it has these items.
  virtual std::vector<Stretch> first_of(Range) const { return {}; }

 protected:
  ~Reads() = default;
};

// task(state, lane) for each lane. Tasks must not throw.
struct ParallelStep {
  int lanes;
  void (*task)(void* state, size_t lane);
  void* state;
  int64_t items;  // that the lanes share
  const Reads* reads;
};

struct Rehearsal {
  int slow_lanes = 0;  // given: the last so many have half the speed
  int lanes = 0;
  double evenness = 0;  // the time that perfect sharing would take, over that of the last lane to end
};

class Executor {
 public:
  // How many lanes are worth starting. The pool may be smaller, so lanes must never wait on each other.
  virtual int threads() const = 0;
  // Returns when every lane is done.
  virtual void run(const ParallelStep& step) const = 0;
  // If this is not null, a step is rehearsed on one thread, and reports here how it would have gone.
  virtual Rehearsal* rehearsal() const { return nullptr; }

 protected:
  ~Executor() = default;
};

}  // namespace catlass
