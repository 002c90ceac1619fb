// Names the running op from the native stack, at a fraction of RecordFunction's cost.
#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

namespace graphtrace {

struct NativeStack {
  struct Slot {
    const uintptr_t* where;
    uintptr_t return_address;
  };

  std::vector<Slot> slots;    // innermost first
  const char* op = "";        // the outermost struct of at::_ops, such as "add_Tensor"
  const char* landmark = "";  // a torch mechanism that keeps what it allocates
  uint32_t refs = 0;

  // Whether the calling thread, at the frame address that this was taken at, is in the same calls.
  // Each match proves that the next slot lies in a live frame, so the order matters.
  __attribute__((no_sanitize_address)) bool is_current() const {
    for (const Slot& slot : slots)
      if (*slot.where != slot.return_address) return false;
    return true;
  }
};

// Call once, before unwind().
void load_native_symbols();

// The frames from `frame_address` out to the interpreter or the autograd engine.
// May take the loader's lock, so do not hold tracer_lock.
NativeStack unwind(const void* frame_address);

// Held across fork(), or the child could inherit the loader's lock taken.
inline std::mutex unwinding;

}  // namespace graphtrace
