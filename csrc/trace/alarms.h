// Calls from the tracer back into Python, for the watcher, each at a moment where that is safe.
#pragma once

#include <Python.h>

#include <algorithm>
#include <cstdint>

#include "trace/sites.h"

namespace graphtrace::alarms {

inline std::atomic<bool> listening{false}, rings_for_pile_ups{false};

// `listener` has on_pile_up(), on_frame_exit() and on_out_of_memory(); None stops the calls.
void listen(PyObject* listener, bool pile_ups);

// Dynamo must not compile what we call from inside a compiled function.
class WithoutDynamo {
 public:
  WithoutDynamo() : callback_(PyObject_CallOneArg(set_eval_frame, Py_None)) {}
  ~WithoutDynamo();

  static inline PyObject* set_eval_frame = nullptr;

 private:
  PyObject* callback_;
};

// The strongest pile-up since the last call: how often its site has rung, and when it was born.
struct PileUp {
  uint32_t alarms = 0;
  uint64_t born = 0;
};
PileUp take_pile_up();
inline PileUp strongest;

// Whether a site has come to hold 3, 4, 8, 16 and so on of its allocations. This stands in for
// steps in a loop that has none. Needs tracer_lock.
inline bool has_piled_up(Site& site, int64_t size) {
  constexpr int64_t kPerBlock = 1024, kSmallest = 16 * 1024;  // a scalar may carry a graph
  const int64_t weight = site.live_bytes + kPerBlock * site.live_blocks;
  if (weight < site.alarm_weight) return false;
  const bool first = !site.alarm_weight;
  site.alarm_weight = first         ? std::max(3 * (size + kPerBlock), kSmallest)
                      : site.alarms ? 2 * weight
                                    : weight * 5 / 4;
  if (first || site.stack->builds_module || site.phase != Phase::kForward) return false;
  strongest = {std::max(strongest.alarms, ++site.alarms), std::max(strongest.born, site.born)};
  return rings_for_pile_ups.load(std::memory_order_relaxed);
}

// Nodes can pile up with no allocation to show for it. So until a step is seen, the 16th, 32nd and
// 64th backward passes ring too. Needs tracer_lock.
inline bool counts_as_pile_up(uint64_t passes, uint64_t clock) {
  if (passes != 16 && passes != 32 && passes != 64) return false;
  strongest = {static_cast<uint32_t>(passes), passes == 16 ? clock : strongest.born};
  return rings_for_pile_ups.load(std::memory_order_relaxed);
}

// Has the main thread call on_pile_up() between two bytecodes. Safe under the allocator's lock.
void ring();

// Calls on_out_of_memory(device, size) now, taking the GIL.
void out_of_memory(Device device, int64_t size) noexcept;

// Calls on_frame_exit() when the running frame at `address` ends, while it still has its locals.
void watch_frame_exit(uint64_t address);

// That frame, during the call. It is no longer on its thread's stack.
inline python::Frame* exiting_frame = nullptr;

}  // namespace graphtrace::alarms
