// A site is everything that allocations or nodes from one place in the program have in common.
// All of it needs tracer_lock.
#pragma once

#include <string>

#include "trace/lock.h"
#include "trace/native_stack.h"
#include "trace/python_stack.h"
#include "trace/tracer.h"

namespace graphtrace {

struct Site {
  Site() : next(all) {
    if (next) next->previous = this;
    all = this;
  }
  Site(const Site&) = delete;
  ~Site() {
    (previous ? previous->next : all) = next;
    if (next) next->previous = previous;
  }

  Ref<PythonStack> stack;
  Ref<NativeStack> native;  // null for a node's site
  Ref<Site> other_op;       // the next site that differs from this one only in `native`
  int64_t live_bytes = 0;
  int64_t live_blocks = 0;
  int64_t alarm_weight = 0;
  uint32_t refs = 0;
  uint32_t alarms = 0;

  // live_bytes at the last step boundary, brought up to date by the first event after one.
  uint64_t boundary = 0;
  int64_t bytes_at_boundary = 0;

  // Readings of the allocation clock; 0 for never.
  uint64_t born = 0, shrank = 0, backpropagated = 0;

  Ref<Site> forward;  // in backward, the site that made the running node
  uint64_t serial = 0;
  Device device = kCpu;
  Phase phase = Phase::kForward;
  uint64_t module = 0, module_type = 0;  // addresses only: the module may be gone
  std::string module_class;
  std::string dispatched_op;  // RecordFunction's name for the op, in deep tracing

  // Every site, cached or not, so that live bytes by line need no pass over the blocks.
  static inline Site* all = nullptr;
  Site *next, *previous = nullptr;
};

// What the calling thread is doing, apart from its native stack.
struct Place {
  python::Frame* top;
  python::StackWalk walk;
  Device device = kCpu;
  bool backward = false;
  bool grad_mode = true;
  Site* forward = nullptr;
  const char* dispatched_op = nullptr;
};

Site* node_site(const Place& place, uint64_t clock);

// Null if the native stack is new: then unwind it, without the lock, and try again.
Site* allocation_site(const Place& place, const void* frame_address, uint64_t clock);
void remember_native_stack(python::Frame* top, const void* frame_address, NativeStack stack);

// The sites of the most recent nodes, by node key.
struct NodeRecord {
  uint64_t node = 0;
  Ref<Site> site;
  int32_t step = 0;
};
NodeRecord& record_for(uint64_t node);
const NodeRecord* find_record(uint64_t node);

// Keeps the caches bounded. Invalidates every Site* that no Ref holds.
void trim_sites();

}  // namespace graphtrace
