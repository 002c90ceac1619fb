// Names the running op from the native stack, at a fraction of RecordFunction's cost.
#pragma once

#include <bit>
#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>

#include "trace/lock.h"

namespace graphtrace {

// Where the return addresses lay, and their checksum: small, since each allocation reads one.
struct alignas(64) NativeStack : Pooled {
  static constexpr size_t kMostSlots = 80, kSlotsAtOnce = 4;

  uint64_t checksum = 0;
  uint32_t refs = 0;
  uint16_t count = 0;          // a multiple of kSlotsAtOnce
  uint16_t slots[kMostSlots];  // in words above the frame address, innermost first
  const char* op = "";         // of the outermost function of at::_ops
  const char* landmark = "";   // a torch mechanism that keeps what it allocates

  // Only on the thread, and at the frame address, that this was taken at: no other stack is sure to
  // reach that far.
  __attribute__((no_sanitize_address)) uint64_t checksum_at(const void* frame_address) const {
    const auto* words = static_cast<const uintptr_t*>(frame_address);
    uint64_t sum = 0;
    for (const uint16_t* slot = slots; slot < slots + count; slot += kSlotsAtOnce)
      sum = std::rotl(sum, 7) + words[slot[0]] + std::rotl(words[slot[1]], 16) +
            std::rotl(words[slot[2]], 32) + std::rotl(words[slot[3]], 48);
    return sum;
  }
  bool is_current(const void* frame_address) const {
    return checksum_at(frame_address) == checksum;
  }
};

// From the structs of at::_ops, such as add_Tensor, to aten::add. Set before the symbols load.
inline auto& op_names = *new std::unordered_map<std::string, std::string>;

// Call once, before unwind().
void load_native_symbols();

// The frames from `frame_address` out to the interpreter or the autograd engine.
// May take the loader's lock, so do not hold tracer_lock.
NativeStack unwind(const void* frame_address);

// Held across fork(), or the child could inherit the loader's lock taken.
inline std::mutex unwinding;

}  // namespace graphtrace
