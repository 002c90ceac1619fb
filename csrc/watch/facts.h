// What opens every message to a supervisor: who this process is, and its counters.
#pragma once

#include <string>
#include <vector>

#include "compat/python.h"
#include "support/authors.h"
#include "support/wire.h"
#include "trace/tracer.h"

namespace graphtrace::facts {

// Mirrored by graphtrace.model.messages.Occasion.
enum class Occasion : uint8_t {
  kStatus,
  kGrowth,
  kFrameExit,
  kOutOfMemory,
  kDump,
  kEnd,
  kTerminated,
  kHandedOver,
};

struct Identity {
  std::vector<std::string> variables;  // each NAME=value
  std::string name;                    // multiprocessing's
  int64_t rank = -1, world_size = 0;   // of the process group
  int64_t worker = -1;                 // a DataLoader's
  int64_t launched_size = 0;           // what the launcher says the world's size is
};

// The allocation that failed last. The program may have caught the error.
struct Failure {
  Device device = kCpu;
  int64_t size = 0, step = 0;
  uint64_t clock = 0;
  double time = 0;
  int64_t count = 0;  // of failures so far
  struct Line {
    int32_t line;
    Author author;
  };
  std::vector<Line> lines;  // the stack, innermost first
  std::vector<std::string> files, functions;
};

struct Pauses {
  int64_t count = 0;
  double seconds = 0, longest = 0;
};

struct Facts {
  Identity identity;
  Failure failure;
  Pauses pauses;
  tracer::Counters at_start{};  // in a forked child, what it inherited
  std::string cuda_note;        // why CUDA's allocations are not traced
  bool is_forked = false;
};

// Thread-safe. Change them only under the GIL.
Facts get();
void set(Facts facts);

// Reads Python's objects, and runs none of its code. Needs the GIL.
void refresh_identity();
void note_failure(Device device, int64_t size, const std::vector<python::Frame*>& innermost_first);
// The calling thread's, or the main thread's if it has none, as CUDA's backward thread does.
std::vector<python::Frame*> running_frames();

void write(Wire& wire, Occasion occasion);

}  // namespace graphtrace::facts
