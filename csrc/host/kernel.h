// What the kernel says of a process's memory.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <vector>

#include "support/wire.h"

namespace graphtrace::kernel {

struct Resident {
  int64_t anonymous = 0, file = 0, shared = 0;

  int64_t total() const { return anonymous + file + shared; }
};

// Of this process. It reads counters, and so takes the same time at any size.
Resident resident();
void write(Wire& wire, const Resident& resident);

// How much of a range of this process is in memory.
int64_t resident_bytes(const void* address, int64_t size);

struct Mapping {
  uint64_t start, end;
  int64_t resident;
  bool is_shared_memory;
};

// The mapped files that are not code, by address. A copy must ask about its parent, since a fork
// leaves out the page tables of files. Where there is a large one, this walks all page tables.
std::vector<Mapping> mapped_files(pid_t pid);

// Has malloc give its free pages back, and returns how much that was. Only for a copy.
int64_t trim_malloc();

}  // namespace graphtrace::kernel
