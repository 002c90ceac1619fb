// Every event in order, which is what explaining a peak takes. Its reader drains it as it fills.
#pragma once

#include <string>
#include <string_view>

#include "trace/tags.h"

namespace graphtrace {

struct Block;

namespace event_log {

// Mirrored by graphtrace.snapshots.schema.Event.
enum class Kind : uint8_t {
  kAllocated,
  kFreed,
  kSaved,
  kRan,
  kGradient,
  kOnlySaved,
  kGradientRead,
  kStep,
  kPrinted,
  kRunning,
  kOp,
  kInput,
};

inline std::atomic<bool> on{false};
inline bool is_on() { return on.load(std::memory_order_relaxed); }

// Called under tracer_lock, on any thread, when the log wants draining.
inline void (*on_full)() = nullptr;

inline std::atomic<bool> follows_ops{false};

void start(bool with_ops);
void stop();

// Messages: the events since the last call, or nothing; and the sites and strings that they name.
std::string drain();
std::string names();

// These need tracer_lock.
void allocated(uint64_t address, const Block& block);
void freed(uint64_t address, const Block& block);
void was_read(uint64_t address);
void stepped();

// These take it.
void saved(const void* address, int64_t used_bytes, uint64_t node, std::string_view shape,
           std::string_view dtype);
void op(std::string_view name);
void input(const void* address, int64_t used_bytes, std::string_view shape, std::string_view dtype);
void note(Kind kind, const void* address, uint64_t node);

// Whether a node that saved much of what is live has run since the last call.
bool take_large_release();

}  // namespace event_log
}  // namespace graphtrace
