#include "trace/tracer.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <unordered_set>

#include "trace/alarms.h"
#include "trace/blocks.h"
#include "trace/event_log.h"

namespace graphtrace::tracer {
namespace {

constexpr size_t kTimelinePoints = 1024;

uint64_t clock = 0, last_backward = 0;
int32_t step_number = 0;  // restarts with tracing
uint64_t boundaries = 0;  // does not
int64_t live = 0, floor = 0, peak = 0;

auto& points = *new std::vector<Sample>;
size_t samples_per_point = 1, samples_in_last_point = 0;

int adoptions = 0;
auto& freed_during_adoption = *new std::unordered_set<uint64_t>;

// An op makes its node first and allocates after, under the same Python stack.
struct ThreadState {
  uint64_t made_node = 0;
  uint64_t made_at = 0;
  const Site* first_claim = nullptr;  // only compared
  uint64_t last_running_node = 0;
};
thread_local ThreadState this_thread;

void give_up(const std::exception& error) {
  if (on.exchange(false)) std::fprintf(stderr, "graphtrace: tracing is off: %s\n", error.what());
}

Place place_of(ThreadState& thread, Device device, const Activity& activity) {
  python::Frame* top = python::own_top_frame();
  Place place{top, walk_python_stack(top, deep.load(std::memory_order_relaxed)), device};
  place.backward = activity.backward;
  place.grad_mode = activity.grad_mode;
  place.dispatched_op = activity.dispatched_op;
  if (activity.backward) {
    last_backward = clock;
    // AccumulateGrad has no line of its own, and runs right after the node that feeds it.
    if (activity.running_node) thread.last_running_node = activity.running_node;
    if (const NodeRecord* record = find_record(thread.last_running_node)) {
      // Skipping the links of higher-order passes keeps a chain of sites from growing for ever.
      place.forward = record->site->forward ? record->site->forward.get() : record->site.get();
      place.forward->backpropagated = clock;
    }
  }
  return place;
}

uint64_t claim_node(ThreadState& thread, const Place& place, const Site* site) {
  // The same site a second time is a second call, which made no node.
  if (thread.made_at != place.walk.hash || thread.first_claim == site) return thread.made_node = 0;
  if (!thread.first_claim) thread.first_claim = site;
  return thread.made_node;
}

void count(const Block& block, int sign) {
  live += sign * block.size;
  peak = std::max(peak, live);
  floor = std::min(floor, live);
  Site* site = block.site.get();
  if (!site) return;
  if (site->boundary != boundaries) {
    site->boundary = boundaries;
    if (site->live_bytes < site->bytes_at_boundary) site->shrank = clock;
    site->bytes_at_boundary = site->live_bytes;
  }
  site->live_bytes += sign * block.size;
  site->live_blocks += sign;
}

Sample take_sample() {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const Sample taken{now.count(), step_number, live, floor, peak};
  floor = peak = live;
  const auto merge = [](const Sample& a, const Sample& b) {
    return Sample{b.time, b.step, b.live, std::min(a.floor, b.floor), std::max(a.peak, b.peak)};
  };
  if (samples_in_last_point++ % samples_per_point) {
    points.back() = merge(points.back(), taken);
    return taken;
  }
  if (points.size() == kTimelinePoints) {
    for (size_t at = 0; at < kTimelinePoints / 2; ++at)
      points[at] = merge(points[2 * at], points[2 * at + 1]);
    points.resize(kTimelinePoints / 2);
    samples_per_point *= 2;
    samples_in_last_point = 1;
  }
  points.push_back(taken);
  return taken;
}

}  // namespace

// Not inlined: its frame address stands for the native stack in the site cache.
__attribute__((noinline)) void allocated(const void* address, int64_t size, Device device,
                                         const Activity& activity) noexcept try {
  const void* frame_address = __builtin_frame_address(0);
  ThreadState& thread = this_thread;
  std::unique_lock lock(tracer_lock);
  for (;;) {
    if (!is_on()) return;
    trim_sites();
    const Place place = place_of(thread, device, activity);
    Site* site = allocation_site(place, frame_address, clock);
    if (!site) {
      lock.unlock();
      NativeStack native = unwind(frame_address);
      lock.lock();
      if (is_on()) remember_native_stack(place.top, frame_address, std::move(native));
      continue;
    }
    const uint64_t made = claim_node(thread, place, site);
    Block& block = blocks[address_of(address)];
    if (block.size) count(block, -1);  // its owner freed it behind the allocator's back
    block = {site,    size,        activity.backward ? activity.running_node : made,
             ++clock, step_number, device};
    count(block, +1);
    if (event_log::is_on()) event_log::allocated(address_of(address), block);
    const bool ring = alarms::has_piled_up(*site, size);
    lock.unlock();
    if (ring) alarms::ring();
    return;
  }
} catch (const std::exception& error) {
  give_up(error);
}

void freed(const void* address) noexcept try {
  Locked locked(tracer_lock);
  if (adoptions) freed_during_adoption.insert(address_of(address));
  if (const Block* block = blocks.find(address_of(address))) {
    count(*block, -1);
    if (event_log::is_on()) event_log::freed(address_of(address), *block);
    blocks.erase(address_of(address));
  }
} catch (const std::exception& error) {
  give_up(error);
}

void node_created(uint64_t node, const Activity& activity) noexcept try {
  ThreadState& thread = this_thread;
  Locked locked(tracer_lock);
  if (!is_on()) return;
  trim_sites();
  const Place place = place_of(thread, kCpu, activity);
  record_for(node) = {node, node_site(place, clock), step_number};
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
      count(blocks[old.address] = {.site = nullptr, .size = old.size, .device = old.device}, +1);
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
  floor = peak = live;
  points.clear();
  samples_per_point = 1;
  samples_in_last_point = 0;
  on = true;
}

// Under the lock, so that no thread is still reading its frames when the interpreter shuts down.
void stop() {
  Locked locked(tracer_lock);
  on = false;
}

Sample sample() {
  Locked locked(tracer_lock);
  return take_sample();
}

Sample step() {
  Locked locked(tracer_lock);
  ++step_number;
  ++boundaries;
  return take_sample();
}

std::vector<Sample> timeline() {
  Locked locked(tracer_lock);
  return points;
}

Counters counters() {
  Locked locked(tracer_lock);
  return {step_number, live, clock, last_backward};
}

}  // namespace graphtrace::tracer
