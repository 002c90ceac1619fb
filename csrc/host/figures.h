// What is known of a process's host memory besides its objects, at the moment of a capture.
#pragma once

#include "host/kernel.h"

namespace graphtrace::host {

struct Figures {
  pid_t pid;
  kernel::Resident resident;
  int64_t tensors = 0;    // live, from the CPU allocator
  int64_t untouched = 0;  // the part of those that is not resident
  int64_t pinned = 0;     // taken by CUDA's host allocator
  int64_t freed = 0;      // what malloc_trim() would return, which only a copy can try
  std::vector<kernel::Mapping> mappings{};
  pid_t mappings_of = 0;  // whose they are to be, while they have not been read

  void read_mappings();
};

// Needs the GIL, and not tracer_lock. The mappings are left to read.
Figures figures_now();

void write(Wire& wire, const Figures& figures);

}  // namespace graphtrace::host
