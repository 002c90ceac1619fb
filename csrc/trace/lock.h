#pragma once

#include <sched.h>

#include <atomic>
#include <memory_resource>
#include <mutex>
#include <utility>

namespace graphtrace {

class SpinLock {
 public:
  void lock() {
    while (taken_.exchange(true, std::memory_order_acquire)) [[unlikely]]
      wait();
  }
  void unlock() { taken_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline, gnu::cold]] void wait() const {
    for (int spins = 0; taken_.load(std::memory_order_relaxed); ++spins)
      if (spins > 200) sched_yield();
  }

  std::atomic<bool> taken_{false};
};

// Guards all of the tracer's tables, so that an event costs one atomic operation. It is taken under
// the GIL and under the CUDA allocator's lock: while holding it, want neither, and call no torch.
inline SpinLock tracer_lock;
using Locked = std::lock_guard<SpinLock>;

// Keeps a class's objects on a few pages, which spares the TLB. Needs tracer_lock.
struct Pooled {
  static void* operator new(size_t size, std::align_val_t alignment) {
    return pool.allocate(size, static_cast<size_t>(alignment));
  }
  static void operator delete(void* object, size_t size, std::align_val_t alignment) {
    pool.deallocate(object, size, static_cast<size_t>(alignment));
  }

#ifdef __SANITIZE_ADDRESS__
  static inline auto& pool = *std::pmr::new_delete_resource();
#else
  static inline auto& pool = *new std::pmr::unsynchronized_pool_resource;
#endif
};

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
    if (target_ && !--target_->refs) [[unlikely]]
      destroy(target_);
  }

  T* get() const { return target_; }
  T* operator->() const { return target_; }
  explicit operator bool() const { return target_; }

 private:
  [[gnu::noinline]] static void destroy(T* target) { delete target; }

  T* target_;
};

}  // namespace graphtrace
