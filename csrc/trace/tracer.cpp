#include "trace/tracer.h"

#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <unordered_set>

#include "compat/own_stack.h"
#include "support/clock.h"
#include "trace/blocks.h"
#include "trace/deferred_nodes.h"
#include "trace/event_log.h"
#include "trace/listener.h"
#include "trace/peaks.h"
#include "trace/piles.h"
#include "trace/timeline.h"

namespace graphtrace::tracer {
namespace {

uint64_t clock = 0, last_run = 0, oldest_run = 0;
std::atomic<uint64_t> backwards = 0;
std::atomic<int32_t> step_number = 0;  // restarts with tracing
uint16_t boundaries = 0;               // does not
int64_t live = 0, floor = 0, peak = 0, lowest_floor = 0;
int64_t milestone_bytes = 1 << 16;
uint64_t milestone_backwards = 2;
constexpr uint64_t kFirstMilestoneClock = 16;  // a DataLoader worker may make few tensors
uint64_t clock_at_start = 0, milestone_clock = kFirstMilestoneClock;

auto& samples = *new Timeline;

int adoptions = 0;
auto& freed_during_adoption = *new std::unordered_set<uint64_t>;

// An op makes its node first and allocates after, under the same Python stack.
struct ThreadState {
  PyThreadState* python = nullptr;
  Predictor predictor;
  DeferredNodes deferred;
  Call last_call;  // of the predictor's last site
  uint64_t torch_thread = 0;
  uint64_t made_node = 0;
  uint64_t made_at = 0;
  const Site* first_claim = nullptr;  // only compared
  uint64_t last_running_node = 0;
};
thread_local ThreadState this_thread;
AllocatingInstructions allocating;

// Hides where the address came from, or the compiler looks it up again at each use.
[[gnu::always_inline]] inline ThreadState& own_state() {
  ThreadState* state = &this_thread;
  asm("" : "+r"(state));
  return *state;
}

Call call_of(python::Frame* top) {
  return {top, top ? python::inlined::instruction(top) : nullptr};
}

void give_up(const std::exception& error) {
  // Not to standard error, which is the job's: the watcher or the next capture tells of it.
  if (on.exchange(false)) std::snprintf(fault, sizeof fault, "%s", error.what());
}

[[gnu::always_inline]] inline Place place_of(ThreadState& thread, Device device,
                                             const void* frame_address, const Activity& activity) {
  python::Frame* top = python::inlined::own_top_frame(thread.python);
  // The thread pointer also marks the top of the thread's stack.
  Place place{top,
              {top},
              frame_address,
              address_of(__builtin_thread_pointer()),
              nullptr,
              activity.dispatched_op,
              device,
              activity.backward,
              activity.grad_mode};
  if (activity.backward) {
    // AccumulateGrad has no line of its own, and runs right after the node that feeds it.
    if (const uint64_t node = activity.running_node) {
      thread.last_running_node = node;
      if (node > std::exchange(last_run, node)) [[unlikely]]
        ++backwards;
      peaks::on_running(node);
      if (!oldest_run || node < oldest_run) oldest_run = node;
    }
    __builtin_prefetch(&record_for(thread.last_running_node - 3));  // nodes run newest first
    __builtin_prefetch(&record_for(thread.last_running_node - 5));
    if (NodeRecord* record = find_record(thread.last_running_node)) {
      record->ran = true;
      // Skipping the links of higher-order passes keeps a chain of sites from growing for ever.
      const bool is_link = record->maybe_in_backward && record->site->forward;
      place.forward = is_link ? record->site->forward.get() : record->site.get();
      place.forward->backpropagated = clock;
    }
  }
  return place;
}

[[gnu::always_inline]] inline Site* predicted_site(const ThreadState& thread, Place& place) {
  Site* guess = thread.predictor.guess();
  if (!guess) [[unlikely]]
    return nullptr;
  python::inlined::advance(place.walk, guess->depth, module_call_code);
  if (place.walk.next && !can_end_walk(guess->depth, deep.load(std::memory_order_relaxed)))
      [[unlikely]]
    return nullptr;
  if (guess->key != place.key()) [[unlikely]]
    return nullptr;
  if (place.frame_address && !guess->native->is_current(place.frame_address)) [[unlikely]]
    return nullptr;
  return guess;
}

// Null if tracing stopped while the lock was released.
[[gnu::noinline]] Site* look_up_site(ThreadState& thread, Place& place, const Activity& activity,
                                     std::unique_lock<SpinLock>& lock) {
  while (is_on()) {
    trim_sites();
    place = place_of(thread, place.device, place.frame_address, activity);
    place.walk = walk_python_stack(place.top, deep.load(std::memory_order_relaxed));
    if (Site* site = find_site(place)) return site;
    lock.unlock();
    const NativeStack native = unwind(place.frame_address);
    lock.lock();
    if (is_on()) remember_native_stack(place, native);
  }
  return nullptr;
}

[[gnu::always_inline]] inline void record_nodes(uint64_t first, int count, Site* site, int32_t step,
                                                bool backward) {
  const auto passes = static_cast<uint32_t>(backwards.load(std::memory_order_relaxed));
  for (uint64_t node = first; node < first + count; ++node) {
    record_for(node) = {node, site, clock, step, passes, backward};
    __builtin_prefetch(&record_for(node + 16), 1);
  }
  peaks::newest_node = first + count - 1;
}

// Makes `site` the thread's latest, and gives its deferred nodes theirs.
[[gnu::always_inline]] inline void arrive(ThreadState& thread, const Place& place, Site* site) {
  const Call call = call_of(place.top);
  if (DeferredNodes& nodes = thread.deferred; nodes.count) {
    if (nodes.call == call) {
      record_nodes(nodes.first, nodes.count, site, nodes.step, place.backward);
      thread.made_node = nodes.first + nodes.count - 1;
      thread.made_at = place.walk.hash;
      thread.first_claim = nullptr;
    } else if (Site* last = thread.predictor.last(); last && nodes.call == thread.last_call) {
      record_nodes(nodes.first, nodes.count, last, nodes.step, true);  // views of the op's result
    } else {
      allocating.bar(nodes.call.instruction);  // these lose their line, and no later one does
    }
    nodes.count = 0;
  } else if (place.frame_address && thread.made_at == place.walk.hash && !thread.first_claim &&
             thread.made_node) {
    allocating.add(call.instruction);
  }
  thread.last_call = call;
  thread.predictor.arrive_at(site);
}

uint64_t claim_node(ThreadState& thread, const Place& place, const Site* site) {
  // The same site a second time is a second call, which made no node.
  if (thread.made_at != place.walk.hash || thread.first_claim == site) return thread.made_node = 0;
  if (!thread.first_claim) thread.first_claim = site;
  return thread.made_node;
}

[[gnu::always_inline]] inline void count(const Block& block, int sign) {
  live += sign * block.size;
  peaks::of(block.device).live += sign * block.size;
  peak = std::max(peak, live);
  floor = std::min(floor, live);
  Site* site = block.site.get();
  if (!site) [[unlikely]]
    return;
  if (site->boundary != boundaries) {
    site->boundary = boundaries;
    if (site->live_bytes < site->bytes_at_boundary) [[unlikely]]
      site->shrank = clock;
    site->bytes_at_boundary = site->live_bytes;
  }
  site->live_bytes += sign * block.size;
  site->live_blocks += sign;
}

[[gnu::always_inline]] inline bool has_reached_milestone() {
  const uint64_t passes = backwards.load(std::memory_order_relaxed);
  if (live < milestone_bytes && passes < milestone_backwards && clock < milestone_clock) [[likely]]
    return false;
  if (clock >= milestone_clock) milestone_clock += clock - clock_at_start;
  milestone_bytes = std::max(milestone_bytes, 2 * live);
  while (milestone_backwards <= passes) milestone_backwards *= 2;
  return true;
}

[[gnu::hot]] Sample take_sample() {
  const Sample taken{seconds(CLOCK_REALTIME_COARSE), step_number, live, floor, peak};
  lowest_floor = std::min(lowest_floor, floor);
  floor = peak = live;
  samples.add(taken);
  return taken;
}

}  // namespace

// Not inlined: its frame address stands for the native stack in the site cache.
[[gnu::hot, gnu::noinline]] void allocated(const void* address, int64_t size, Device device,
                                           const Activity& activity) noexcept try {
  ThreadState& thread = own_state();
  std::unique_lock lock(tracer_lock);
  if (!is_on()) [[unlikely]]
    return;
  blocks.prefetch(address_of(address));
  Place place = place_of(thread, device, __builtin_frame_address(0), activity);
  Site* site = predicted_site(thread, place);
  if (!site) [[unlikely]] {
    if (!(site = look_up_site(thread, place, activity, lock))) return;
  }
  arrive(thread, place, site);

  const uint64_t made = claim_node(thread, place, site);
  // The owner of a block may have freed it behind the allocator's back.
  Block& block = blocks.insert(address_of(address), [](const Block& old) { count(old, -1); });
  block = {site,    size,        activity.backward ? activity.running_node : made,
           ++clock, step_number, device};
  count(block, +1);
  if (peaks::Level& level = peaks::of(device); level.live > level.highest) [[unlikely]]
    peaks::note(level, site, step_number);
  if (event_log::is_on() && size) [[unlikely]]
    event_log::allocated(address_of(address), block);
  const bool is_pile = piles::has_piled_up(*site, size);
  if (!is_pile && !has_reached_milestone()) [[likely]]
    return;
  lock.unlock();
  if (listener::on_alarm) listener::on_alarm(is_pile);
} catch (const std::exception& error) {
  give_up(error);
}

[[gnu::hot]] void freed(const void* address) noexcept try {
  Locked locked(tracer_lock);
  if (adoptions) [[unlikely]]
    freed_during_adoption.insert(address_of(address));
  blocks.erase(address_of(address), [&](const Block& block) {
    count(block, -1);
    if (event_log::is_on() && block.size) [[unlikely]]
      event_log::freed(address_of(address), block);
  });
} catch (const std::exception& error) {
  give_up(error);
}

void set_reserved(Device device, int64_t bytes, bool is_change) noexcept {
  Locked locked(tracer_lock);
  peaks::Level& level = peaks::of(device);
  level.reserved = bytes + is_change * level.reserved;
}

void was_read(const void* data, const void* context, bool by_join) noexcept {
  Locked locked(tracer_lock);
  Block* block = blocks.find(address_of(data));
  if (!block && context != data) block = blocks.find(address_of(context));
  if (!block) return;
  block->set_read(clock);
  if (event_log::is_on()) event_log::was_read(address_of(data));
  if (block->site && !by_join) block->site->used = clock;
}

[[gnu::hot]] bool defer_node(uint64_t sequence) noexcept {
  ThreadState& thread = own_state();
  if (!thread.torch_thread || deep.load(std::memory_order_relaxed)) return false;
  const Call call = call_of(python::inlined::own_top_frame(thread.python));
  if (!call.frame || !allocating.contains(call.instruction)) return false;
  DeferredNodes& nodes = thread.deferred;
  const uint64_t node = node_key(thread.torch_thread, sequence);
  if (!nodes.count) nodes = {call, node, 0, step_number};
  const bool extends = nodes.call == call && nodes.first + nodes.count == node;
  return extends && nodes.count < DeferredNodes::kMost && ++nodes.count;
}

[[gnu::hot]] void node_created(uint64_t node, const Activity& activity) noexcept try {
  ThreadState& thread = own_state();
  std::unique_lock lock(tracer_lock);
  if (!is_on()) [[unlikely]]
    return;
  Place place = place_of(thread, kCpu, nullptr, activity);
  Site* site = predicted_site(thread, place);
  if (!site) [[unlikely]] {
    if (!(site = look_up_site(thread, place, activity, lock))) return;
  }
  arrive(thread, place, site);

  record_nodes(node, 1, site, step_number, activity.backward);
  thread.torch_thread = thread_of(node);
  thread.made_node = node;
  thread.made_at = place.walk.hash;
  thread.first_claim = nullptr;
} catch (const std::exception& error) {
  give_up(error);
}

void adopt(std::vector<OldBlock> (*list)()) {
  std::unique_lock lock(tracer_lock);
  ++adoptions;
  lock.unlock();
  const std::vector<OldBlock> old_blocks = list();
  lock.lock();
  for (const OldBlock& old : old_blocks)
    if (!blocks.find(old.address) && !freed_during_adoption.contains(old.address))
      count(blocks.insert(old.address, [](const Block&) {}) = {.site = nullptr,
                                                               .size = old.size,
                                                               .device = old.device},
            +1);
  if (!--adoptions) freed_during_adoption.clear();
}

void install() {
  load_native_symbols();
  const auto take = [] { unwinding.lock(), tracer_lock.lock(); };
  const auto release = [] { tracer_lock.unlock(), unwinding.unlock(); };
  pthread_atfork(take, release, release);
}

void start() {
  Locked locked(tracer_lock);
  step_number = 0;
  floor = peak = lowest_floor = live;
  peaks::restart();
  samples = {};
  on = true;
}

// Under the lock, so that no thread is still reading its frames when the interpreter shuts down.
void stop() {
  Locked locked(tracer_lock);
  on = false;
}

void restart_milestones() {
  Locked locked(tracer_lock);
  clock_at_start = clock;
  milestone_clock = clock + kFirstMilestoneClock;
}

Sample sample() {
  Locked locked(tracer_lock);
  return take_sample();
}

[[gnu::hot]] Sample step() {
  Locked locked(tracer_lock);
  ++step_number;
  ++boundaries;
  if (event_log::is_on()) event_log::stepped();
  return take_sample();
}

std::vector<Sample> timeline() {
  Locked locked(tracer_lock);
  return samples.points();
}

Counters counters() {
  Locked locked(tracer_lock);
  return {step_number, live, peaks::of(kCpu).live, clock, backwards};
}

int64_t reserved() {
  Locked locked(tracer_lock);
  int64_t bytes = 0;
  for (const peaks::Level& level : peaks::levels) bytes += level.reserved;
  return bytes;
}

uint64_t backward_passes() { return backwards.load(std::memory_order_relaxed); }

int64_t take_floor() {
  Locked locked(tracer_lock);
  return std::min(std::exchange(lowest_floor, INT64_MAX), floor);
}

uint64_t take_oldest_run() {
  Locked locked(tracer_lock);
  return std::exchange(oldest_run, 0);
}

}  // namespace graphtrace::tracer
