#pragma once

#include <sched.h>

#include <atomic>
#include <mutex>
#include <utility>

namespace graphtrace {

class SpinLock {
 public:
  void lock() {
    while (taken_.exchange(true, std::memory_order_acquire))
      for (int spins = 0; taken_.load(std::memory_order_relaxed); ++spins)
        if (spins > 200) sched_yield();
  }
  void unlock() { taken_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> taken_{false};
};

// Guards all of the tracer's tables, so that an event costs one atomic operation. It is taken under
// the GIL and under the CUDA allocator's lock: while holding it, want neither, and call no torch.
inline SpinLock tracer_lock;
using Locked = std::lock_guard<SpinLock>;

// A counted reference to a T with a `refs` field. Copy and destroy it only under tracer_lock.
template <class T>
class Ref {
 public:
  Ref(T* target = nullptr) : target_(target) {
    if (target_) ++target_->refs;
  }
  Ref(const Ref& other) : Ref(other.target_) {}
  Ref(Ref&& other) noexcept : target_(std::exchange(other.target_, nullptr)) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(target_, other.target_);
    return *this;
  }
  ~Ref() {
    if (target_ && !--target_->refs) delete target_;
  }

  T* get() const { return target_; }
  T* operator->() const { return target_; }
  explicit operator bool() const { return target_; }

 private:
  T* target_;
};

}  // namespace graphtrace
