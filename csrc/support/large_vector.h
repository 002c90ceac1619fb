#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace graphtrace {

// Asks for huge pages. Without them, page faults and TLB misses are a third of a large capture.
template <class T>
struct LargeAllocator : std::allocator<T> {
  T* allocate(size_t count) {
    constexpr uintptr_t kPage = 4096, kWorthIt = 4 << 20;
    T* memory = std::allocator<T>::allocate(count);
    const uintptr_t start = (reinterpret_cast<uintptr_t>(memory) + kPage - 1) & -kPage;
    if (count * sizeof(T) >= kWorthIt)
      madvise(reinterpret_cast<void*>(start), count * sizeof(T) - 2 * kPage, MADV_HUGEPAGE);
    return memory;
  }
};

template <class T>
using LargeVector = std::vector<T, LargeAllocator<T>>;

}  // namespace graphtrace
