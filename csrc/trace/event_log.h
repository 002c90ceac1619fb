// Every event of a few steps in order, which is what explaining a peak takes.
#pragma once

#include <memory>
#include <string_view>

#include "trace/tags.h"

namespace graphtrace {

struct Block;

namespace event_log {

// Mirrored by graphtrace.snapshots.schema.Event.
enum class Kind : uint8_t { kAllocated, kFreed, kSaved, kRan, kGradient };

struct Event {
  Kind kind;
  Device device = kCpu;
  int32_t site = -1;
  int32_t shape = 0, dtype = 0;
  uint64_t address = 0;
  int64_t size = 0;
  uint64_t node = 0;
};

struct Log {
  Tags tags;
  std::vector<Event> events;
  bool overflowed = false;
};

inline std::atomic<bool> on{false};
inline bool is_on() { return on.load(std::memory_order_relaxed); }

void start();
size_t position();
std::unique_ptr<Log> stop();

// These need tracer_lock.
void allocated(uint64_t address, const Block& block);
void freed(uint64_t address, const Block& block);

// These take it.
void saved(const void* address, int64_t used_bytes, uint64_t node, std::string_view shape,
           std::string_view dtype);
void note(Kind kind, const void* address, uint64_t node);

}  // namespace event_log
}  // namespace graphtrace
