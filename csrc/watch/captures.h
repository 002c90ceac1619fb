// Takes captures for the supervisors, and keeps their cost within a budget.
#pragma once

#include <string>
#include <vector>

#include "trace/torch_hooks.h"
#include "watch/facts.h"

namespace graphtrace::captures {

// Mirrored by graphtrace.model.messages.Ending: the error that is ending the process.
enum class Ending : uint8_t { kUnknown, kNoError, kOtherError, kOutOfMemory, kNoSharedMemory };

struct Order {
  facts::Occasion occasion;
  bool on_agent = false;  // so the job is paused at an arbitrary point
  bool with_heap = true;
  Ending ending = Ending::kUnknown;
  std::vector<python::Frame*> ended_frames{};
  std::string only_to{};    // a supervisor's address
  bool is_parting = false;  // so what the job has mapped may be gone before the copy looks
};

// Needs the GIL. Returns as soon as the copy exists.
void take(const Order& order);

// Whether the budget has a capture left, and fewer copies than this are at work. Thread-safe.
bool may_take(size_t most_copies);

// Whether the last capture is so recent that another must have a strong reason.
bool is_recent();

// Returns how many copies are still at work. Thread-safe.
size_t reap();

// Resident memory other than tensors.
int64_t host_bytes();

struct Latest {
  tracer::Counters counters{};
  int64_t most_live = 0;  // at any capture
  double pause = 0.02;
  int64_t host = 0;
  double time = 0;
};
const Latest& latest();

void reset();

// The message that goes before a heap.
std::string opening_of(const Order& order, const std::vector<hooks::DeviceRoom>& rooms);

}  // namespace graphtrace::captures
