// Which hooks have been seen to run. A slot may be patched and never called, if torch's build has
// inlined the function or bound it directly. graphtrace/runtime/hooks.py makes torch call each.
#pragma once

#include <atomic>
#include <cstdint>

namespace graphtrace::proofs {

// Mirrored by graphtrace.runtime.hooks.Proof.
enum Proof : uint32_t {
  kAllocator = 1,
  kDefaultAllocator = 2,
  kNodes = 4,
  kSaves = 8,
  kLending = 16,
  kMapping = 32,
  kCat = 64,
  kStack = 128,
  // These cannot be tried without harm, so it is enough that they are patched.
  kBackwardErrors = 256,
  kExit = 512,
  kSignalActions = 1024,
};

inline std::atomic<uint32_t> found{0};

inline void note(Proof proof) {
  if (!(found.load(std::memory_order_relaxed) & proof)) found |= proof;
}

}  // namespace graphtrace::proofs
