// Most ops make their nodes and then allocate. Such nodes need no lock and no walk of the stack:
// they wait, and take the allocation's site.
#pragma once

#include <atomic>

#include "compat/python.h"
#include "support/hash_map.h"

namespace graphtrace {

// Where a thread's innermost Python frame is.
struct Call {
  const python::Frame* frame = nullptr;
  const void* instruction = nullptr;
  bool operator==(const Call&) const = default;
};

// The instructions whose nodes have always come with an allocation. A collision only costs time.
class AllocatingInstructions {
 public:
  bool contains(const void* instruction) { return read(instruction) == address_of(instruction); }

  void add(const void* instruction) {
    if (!(read(instruction) & kBarred)) write(instruction, 0);
  }
  void bar(const void* instruction) { write(instruction, kBarred); }

 private:
  static constexpr uint64_t kBarred = 1;  // instructions have even addresses

  std::atomic<uint64_t>& slot(const void* at) { return slots_[mix(0, address_of(at)) % 4096]; }
  uint64_t read(const void* at) { return slot(at).load(std::memory_order_relaxed); }
  void write(const void* at, uint64_t flag) {
    slot(at).store(address_of(at) | flag, std::memory_order_relaxed);
  }

  std::atomic<uint64_t> slots_[4096];
};

// A run of one thread's nodes, all from one call.
struct DeferredNodes {
  static constexpr int kMost = 16;

  Call call;
  uint64_t first = 0;
  int count = 0;
  int32_t step = 0;
};

}  // namespace graphtrace
