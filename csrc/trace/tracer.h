// The tracer as the hooks and the bindings see it. Knows neither torch nor Python's object model.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "support/wire.h"

namespace graphtrace {

using Device = int16_t;  // a CUDA index, or:
inline constexpr Device kCpu = -1;

// Mirrored by graphtrace.snapshots.schema.PHASES.
enum class Phase : uint8_t { kForward, kBackward, kOptimizer };

// A node's (thread, sequence number) in one word; 0 stands for no node.
inline constexpr int kSequenceBits = 44;
inline uint64_t sequence_of(uint64_t node) { return node & ((1ull << kSequenceBits) - 1); }
inline uint64_t thread_of(uint64_t node) { return node >> kSequenceBits; }
inline uint64_t node_key(uint64_t thread, uint64_t sequence) {
  return sequence == UINT64_MAX ? 0 : thread << kSequenceBits | sequence_of(sequence);
}

namespace tracer {

inline std::atomic<bool> on{false};
inline std::atomic<bool> deep{false};
inline char fault[200];  // why tracing turned itself off, if it did
inline bool is_on() { return on.load(std::memory_order_relaxed); }

// What torch knows about the calling thread.
struct Activity {
  bool backward = false;
  uint64_t running_node = 0;
  bool (*grad_mode)() = nullptr;  // asked only at a new site
  const char* dispatched_op = nullptr;
};

// The hooks. They never throw: a fault turns tracing off.
void allocated(const void* address, int64_t size, Device device, const Activity&) noexcept;
void freed(const void* address) noexcept;
void set_reserved(Device device, int64_t bytes, bool is_change) noexcept;
void was_read(const void* data, const void* context, bool by_join) noexcept;
bool defer_node(uint64_t sequence) noexcept;  // if it declines, call node_created()
void node_created(uint64_t node, const Activity&) noexcept;

// A block that was allocated before tracing began.
struct OldBlock {
  uint64_t address;
  int64_t size;
  Device device;
  bool awaiting_stream;  // freed, but a CUDA stream may still use it
};
// Adds the blocks that `list` returns, less those that other threads free meanwhile.
void adopt(std::vector<OldBlock> (*list)());

void install();
void start();
void stop();
void restart_milestones();  // which come as the count of allocations doubles

// Live bytes on all devices together. `floor` and `peak` cover the time since the last sample.
struct Sample {
  double time;
  int64_t step, live, floor, peak;
};
Sample sample();
Sample step();
std::vector<Sample> timeline();

inline void write(Wire& wire, const std::vector<Sample>& samples) {
  wire.table("timeline", samples)("time", &Sample::time)("step", &Sample::step)(
      "live", &Sample::live)("floor", &Sample::floor)("peak", &Sample::peak);
}

struct Counters {
  int64_t step, live, live_on_cpu;
  uint64_t clock;  // counts allocations
  uint64_t backward_passes;
};
int64_t reserved();  // by CUDA's allocator, on all devices
Counters counters();
uint64_t backward_passes();

// The least that has been live since the last call.
int64_t take_floor();

// The key of the oldest node that backward has run since the last call, or 0.
uint64_t take_oldest_run();

}  // namespace tracer
}  // namespace graphtrace
