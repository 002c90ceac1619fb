// What the tracer tells the watcher. Each pointer is null until a watcher starts.
#pragma once

#include <cstdint>

#include "trace/tracer.h"

namespace graphtrace::listener {

// May run under the CUDA allocator's lock, so it must only set flags. `is_pile` is false for a
// milestone: the live bytes or the count of backward passes have doubled.
inline void (*on_alarm)(bool is_pile) = nullptr;

// With the GIL.
inline void (*on_step)(int64_t step) = nullptr;

// Before the error is raised, with no lock of the allocator's.
inline void (*on_out_of_memory)(Device device, int64_t size) = nullptr;

// In backward while the event log is on, once a node has let go of much that it saved.
inline void (*on_large_release)() = nullptr;

}  // namespace graphtrace::listener
