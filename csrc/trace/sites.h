// A site is everything that allocations or nodes from one place in the program have in common.
// All of it needs tracer_lock.
#pragma once

#include <string>

#include "support/hash_map.h"
#include "trace/lock.h"
#include "trace/native_stack.h"
#include "trace/python_stack.h"
#include "trace/tracer.h"

namespace graphtrace {

struct alignas(64) Site : Pooled {
  Site() : next(all) {
    if (next) next->previous = this;
    all = this;
  }
  Site(const Site&) = delete;
  ~Site() {
    ++deaths;
    (previous ? previous->next : all) = next;
    if (next) next->previous = previous;
  }

  // Changes whenever a site may have been freed, or its key may have come to mean other code.
  static uint32_t epoch() { return static_cast<uint32_t>(deaths + PythonStack::code_deaths); }

  // A predicted event touches only these, which fill one cache line.
  uint64_t key = 0;
  Site* successor = nullptr;  // the site of the next event, last time
  Ref<NativeStack> native;    // null for a node's site
  int64_t live_bytes = 0;
  int64_t bytes_at_boundary = 0;  // brought up to date by the first event after a step boundary
  int64_t alarm_weight = 0;
  uint32_t live_blocks = 0;
  uint32_t refs = 0;
  uint32_t successor_epoch = 0;
  uint16_t boundary = 0;
  uint16_t depth = 0;

  Ref<PythonStack> stack;
  Ref<Site> other_op;                   // the next site that differs from this one only in `native`
  int64_t uncaptured_alarm_weight = 0;  // the lowest alarm that no capture has answered
  bool was_captured = false;

  // Readings of the allocation clock; 0 for never. `used` is by an op other than cat and stack.
  uint64_t shrank = 0, backpropagated = 0, used = 0;

  Ref<Site> forward;  // in backward, the site that made the running node
  uint64_t serial = 0;
  Device device = kCpu;
  Phase phase = Phase::kForward;
  uint64_t module = 0, module_type = 0;  // addresses only: the module may be gone
  std::string module_class;
  std::string dispatched_op;  // RecordFunction's name for the op, in deep tracing

  // Every site, cached or not, so that live bytes by line need no pass over the blocks.
  static inline Site* all = nullptr;
  static inline uint64_t deaths = 0;
  Site *next, *previous = nullptr;
};

// What the calling thread is doing.
struct Place {
  python::Frame* top;
  python::StackWalk walk;
  const void* frame_address;  // stands for the native stack; null for a node
  uint64_t thread;
  Site* forward;
  const char* dispatched_op;
  Device device;
  bool backward;
  bool (*grad_mode)();

  uint64_t key() const {
    uint64_t key = mix(walk.hash + thread, address_of(frame_address));
    if (walk.module)
      key = mix(key, address_of(walk.module) + (address_of(Py_TYPE(walk.module)) << 17));
    const auto flags = static_cast<uint64_t>(device + 1) << 1 | backward;
    key = mix(key, address_of(forward) << 12 | flags);
    if (dispatched_op) [[unlikely]]
      key = mix(key, std::hash<std::string_view>()(dispatched_op));
    return key | 1;
  }
};

// Null if the native stack is new: then unwind it, without the lock, and try again.
Site* find_site(const Place& place);
void remember_native_stack(const Place& place, const NativeStack& stack);

// Steps repeat themselves, and a model's own work evicts our tables from the CPU's caches. So each
// thread guesses its next site from its last, and has it fetched while the op runs.
class Predictor {
 public:
  Site* guess() const { return epoch_ == Site::epoch() ? guess_ : nullptr; }

  Site* last() const { return epoch_ == Site::epoch() ? last_ : nullptr; }

  [[gnu::always_inline]] void arrive_at(Site* site) {
    const uint32_t epoch = Site::epoch();
    if (site != guess_ && epoch_ == epoch && last_) [[unlikely]] {
      last_->successor = site;
      last_->successor_epoch = epoch;
    }
    epoch_ = epoch;
    last_ = site;
    guess_ = site->successor_epoch == epoch ? site->successor : nullptr;
    if (!guess_) [[unlikely]]
      return;
    prefetch(guess_->native.get());
    prefetch(guess_->successor);  // which may be stale, and is not read
  }

 private:
  Site *last_ = nullptr, *guess_ = nullptr;
  uint32_t epoch_ = 0;
};

// The sites of the most recent nodes, by node key.
struct NodeRecord {
  uint64_t node = 0;
  Ref<Site> site;
  uint64_t clock = 0;
  int32_t step = 0;
  uint32_t backwards : 30 = 0;         // how many backward passes came before it
  bool maybe_in_backward : 1 = false;  // spares most lookups a read of `site`
  bool ran : 1 = false;
};
inline constexpr size_t kNodeRecords = 1 << 18;
extern NodeRecord* const node_records;

inline NodeRecord& record_for(uint64_t node) {
  // One thread's nodes are neighbours, which is kind to the cache; threads start far apart.
  return node_records[(sequence_of(node) + thread_of(node) * 0x9E379) % kNodeRecords];
}

inline NodeRecord* find_record(uint64_t node) {
  NodeRecord& record = record_for(node);
  return record.node == node && record.site ? &record : nullptr;
}

// Keeps the caches bounded. Invalidates every Site* that no Ref holds.
void trim_sites();

}  // namespace graphtrace
