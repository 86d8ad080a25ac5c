#include "core/thread_pool.h"

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace catlass {
namespace {

class Pool {
 public:
  bool try_run(int lanes, void (*task)(void*, size_t), void* state) {
    std::unique_lock lock(mutex_);
    if (task_) return false;
    try {
      for (; workers_ < lanes - 1; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // Fewer threads only take longer.
    }
    task_ = task;
    state_ = state;
    waiting_ = unfinished_ = lanes;
    work_.notify_all();
    take_lanes(lock);
    done_.wait(lock, [&] { return unfinished_ == 0; });
    task_ = nullptr;
    return true;
  }

  const pid_t process = getpid();

 private:
  void take_lanes(std::unique_lock<std::mutex>& lock) {
    while (waiting_ > 0) {
      const int lane = --waiting_;
      lock.unlock();
      task_(state_, lane);
      lock.lock();
      if (--unfinished_ == 0) done_.notify_one();
    }
  }

  [[noreturn]] void serve() {
    for (std::unique_lock lock(mutex_);; take_lanes(lock)) work_.wait(lock, [&] { return waiting_ > 0; });
  }

  std::mutex mutex_;
  std::condition_variable work_, done_;
  void (*task_)(void*, size_t) = nullptr;
  void* state_ = nullptr;
  int workers_ = 0, waiting_ = 0, unfinished_ = 0;
};

// Never destroyed, since its threads outlive static destructors. A forked child has none of them, and starts
// anew.
Pool& current_pool() {
  static std::atomic<Pool*> current = nullptr;
  for (Pool* pool = current;;) {
    if (pool && pool->process == getpid()) return *pool;
    Pool* fresh = new Pool;
    if (current.compare_exchange_strong(pool, fresh)) return *fresh;
    delete fresh;
  }
}

}  // namespace

void run_on_own_threads(int lanes, void (*task)(void*, size_t), void* state) {
  if (current_pool().try_run(lanes, task, state)) return;
  for (int lane = 0; lane < lanes; ++lane) task(state, lane);
}

}  // namespace catlass
