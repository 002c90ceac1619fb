#include "watch/captures.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "capture/copy.h"
#include "support/clock.h"
#include "trace/piles.h"
#include "trace/torch_hooks.h"
#include "watch/links.h"

namespace graphtrace::captures {
namespace {

using facts::Occasion;

// This many may run before the time limits apply. After that, the pauses take at most 0.25% of the
// job's time, and the copies 5% of one core.
constexpr double kFreeCaptures = 12, kTimePerPause = 400, kTimePerCopy = 20;
constexpr double kRecentInCopies = 8;
constexpr double kLongestWaitForThreads = 0.005;

struct State {
  std::mutex lock;
  std::vector<pid_t> copies;
  double allowance = kFreeCaptures, counted_at = seconds(), copy_seconds = 0.5;
  Latest latest;
};
State* state = new State;

void write_rooms(Wire& wire, const std::vector<hooks::DeviceRoom>& rooms) {
  using Room = hooks::DeviceRoom;
  wire.table("rooms", rooms)("device", &Room::device)("total", &Room::total)(
      "allocated", &Room::allocated)("reserved", &Room::reserved)("limit", &Room::limit)(
      "free", &Room::free);
}

void write_segments(Wire& wire) {
  using hooks::Segment;
  wire.table("segments", hooks::cuda_segments())("device", &Segment::device)(
      "address", &Segment::address)("size", &Segment::size)("allocated", &Segment::allocated)(
      "in_pool", &Segment::in_pool);
}

Urgency urgency_of(const Order& order) {
  if (order.occasion == Occasion::kGrowth) return Urgency::kBackground;
  const bool goes_on = order.occasion == Occasion::kFrameExit && !order.is_parting;
  return goes_on ? Urgency::kOrdinary : Urgency::kAwaited;
}

void send_heap(const Order& order, const std::vector<int>& sockets, bool list_cuda_blocks) {
  Request request{.ended_frames = order.ended_frames, .host = host::figures_now()};
  if (order.is_parting || order.occasion == Occasion::kEnd) request.host->read_mappings();
  if (list_cuda_blocks) request.cuda_blocks = hooks::cuda_blocks();
  if (order.on_agent) wait_for_tensor_destructors(kLongestWaitForThreads);
  request.others = wait_for_other_threads(kLongestWaitForThreads);
  if (const auto copy = capture_in_copy(request, sockets, urgency_of(order))) {
    const std::lock_guard locked(state->lock);
    state->copies.push_back(*copy);
  } else if (!order.on_agent && (request.others = wait_for_other_threads(0.5)).at_rest) {
    const std::string message = capture(request);
    for (const int socket : sockets) send_all(socket, message);
  }
}

void account(double pause) {
  facts::Facts known = facts::get();
  known.pauses = {known.pauses.count + 1, known.pauses.seconds + pause,
                  std::max(known.pauses.longest, pause)};
  facts::set(std::move(known));
  const tracer::Counters now = tracer::counters();
  const int64_t host = host_bytes();
  {
    const std::lock_guard locked(state->lock);
    state->allowance = std::max(state->allowance - 1, 0.0);
    state->latest = {now, std::max(state->latest.most_live, now.live), pause, host, seconds()};
  }
  Locked locked(tracer_lock);
  piles::captured();
}

struct Sockets : std::vector<int> {
  ~Sockets() { std::ranges::for_each(*this, close); }
};

}  // namespace

std::string opening_of(const Order& order, const std::vector<hooks::DeviceRoom>& rooms) {
  Wire wire;
  facts::write(wire, order.occasion);
  wire.number("has_heap", order.with_heap).number("ending", order.ending);
  wire.number("oldest_run", tracer::take_oldest_run());
  write_rooms(wire, rooms);
  if (order.occasion == Occasion::kOutOfMemory || order.ending == Ending::kOutOfMemory)
    write_segments(wire);
  return wire.end();
}

void take(const Order& order) {
  const double started = seconds();
  const std::vector<hooks::DeviceRoom> rooms = hooks::cuda_rooms();
  const std::string opening = opening_of(order, rooms);

  Sockets sockets;
  for (const links::Link& link : links::all())
    if (order.only_to.empty() || order.only_to == link.address)
      if (const int socket = links::open(link, opening); socket >= 0) sockets.push_back(socket);
  if (sockets.empty() || !order.with_heap) return;
  send_heap(order, sockets,
            std::ranges::any_of(rooms, &hooks::DeviceRoom::has_blocks_awaiting_stream));
  account(seconds() - started);
}

size_t reap() {
  const std::lock_guard locked(state->lock);
  std::erase_if(state->copies, [](pid_t copy) {
    rusage used{};
    const pid_t ended = wait4(copy, nullptr, WNOHANG | __WCLONE, &used);
    if (ended > 0)
      state->copy_seconds =
          static_cast<double>(used.ru_utime.tv_sec + used.ru_stime.tv_sec) +
          1e-6 * static_cast<double>(used.ru_utime.tv_usec + used.ru_stime.tv_usec);
    return ended;
  });
  return state->copies.size();
}

bool may_take(size_t most_copies) {
  if (reap() >= most_copies) return false;
  const std::lock_guard locked(state->lock);
  const double now = seconds();
  const double price =
      std::max(kTimePerPause * state->latest.pause, kTimePerCopy * state->copy_seconds);
  const double earned = (now - std::exchange(state->counted_at, now)) / price;
  state->allowance = std::min(kFreeCaptures, state->allowance + earned);
  return state->allowance >= 1;
}

bool is_recent() {
  const std::lock_guard locked(state->lock);
  return seconds() - state->latest.time < kRecentInCopies * state->copy_seconds;
}

int64_t host_bytes() { return kernel::resident().total() - tracer::counters().live_on_cpu; }

const Latest& latest() { return state->latest; }

// The old state is left alone: after a fork its lock may be held.
void reset() { state = new State; }

}  // namespace graphtrace::captures
