#define PY_SSIZE_T_CLEAN
#include "watch/watch.h"

#include <pthread.h>
#include <unistd.h>

#include <bit>

#include "host/kernel.h"
#include "support/clock.h"
#include "trace/listener.h"
#include "trace/piles.h"
#include "trace/reads.h"
#include "watch/agent.h"
#include "watch/endings.h"
#include "watch/frames.h"

namespace graphtrace::watch {
namespace {

using captures::Ending;
using facts::Occasion;

// One capture comes at this many steps or backward passes, whatever the counters say. Nodes can
// pile up with no allocation to show for it.
constexpr int64_t kFirstLook = 8;
constexpr uint64_t kFirstClock = 1024;  // likewise, in allocations
constexpr int64_t kSampledOps = 4000;
constexpr int64_t kSmallestChildGrowth = 1 << 20;
constexpr int64_t kSmallestHostRise = 32 << 20, kSmallestChildHostRise = 64 << 20;
constexpr int64_t kSmallPile = 512 << 10;
constexpr size_t kMostCopies = 3;
constexpr int64_t kSmallestWorkerRise = 8 << 20;
constexpr uint64_t kFailuresCaptured = 3;

struct State {
  pid_t pid = getpid();
  std::atomic<bool> has_alarm{false}, call_is_pending{false}, was_denied{false};
  std::atomic<bool> wants_dump{false};
  std::atomic<size_t> wanted_among{
      0};  // a capture is wanted, if fewer copies than this are at work
  std::atomic<double> wanted_since{0};
  std::atomic<double> step_seconds{0};
  bool is_busy = false, has_rung = false, has_looked = false, last_was_exit = false;
  bool is_one_of_many = false;
  int64_t next_milestone = 1, next_blind_look = kFirstLook, exits_for_progress = 0;
  int64_t largest_failure = 0, timed_step = 0;
  double timed_at = seconds();
  int64_t host_at_start = 0;  // at the first capture
  int64_t anonymous_at_fork = 0, worker_host = 0, worker_rises = 0;
  bool has_parents_capture = false;
};
State* state = new State;
std::atomic<bool> is_active{false}, is_paused{false}, is_ending{false};
PyObject* news_listener = nullptr;

// Keeps our faults from the job, and the job's pending exception from us.
template <class Work>
void guarded(Work work) {
  if (!is_active || state->is_busy || state->pid != getpid()) return;
  state->is_busy = true;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  try {
    work();
  } catch (const std::exception&) {  // it costs one capture
  }
  PyErr_Restore(type, value, traceback);
  state->is_busy = false;
}

int64_t progress(const tracer::Counters& now, const tracer::Counters& since) {
  return std::max(now.step - since.step,
                  static_cast<int64_t>(now.backward_passes - since.backward_passes));
}

void take(const captures::Order& order) {
  facts::refresh_identity();
  captures::take(order);
  if (!state->host_at_start) state->host_at_start = captures::latest().host;
  state->wanted_among = 0;
  state->last_was_exit = false;
}

// Since the last capture, and by half as much as it had grown until then. The supervisor watches
// this too, but a short job is over before it has seen a trend.
bool host_has_risen() {
  const int64_t then = captures::latest().host, grown = then - state->host_at_start;
  return then && captures::host_bytes() - then >= std::max(kSmallestHostRise, grown / 2);
}

void want(size_t most_copies) {
  if (!state->wanted_among) state->wanted_since = seconds();
  state->wanted_among = std::max<size_t>(state->wanted_among, most_copies);
}

void take_wanted(bool on_agent) {
  if (captures::may_take(state->wanted_among.exchange(0)))
    take({Occasion::kGrowth, on_agent});
  else
    state->was_denied = true;
}

// A pause of one rank stalls them all, so all pause at the same steps: at powers of two, and later
// at multiples of one.
int64_t steps_between_captures(int64_t step) {
  if (!state->is_one_of_many) return 1;
  const double affordable =
      1000 * captures::latest().pause / std::max(state->step_seconds.load(), 1e-6);
  return static_cast<int64_t>(std::min(std::bit_floor(static_cast<uint64_t>(step)),
                                       std::bit_ceil(static_cast<uint64_t>(affordable) + 1)));
}

void start_agent();

struct Pile {
  Ref<Site> site;
  bool is_new = false, is_small = false, is_within_step = false;

  Pile() {
    Locked locked(tracer_lock);
    if (!(site = std::exchange(piles::rung, {}))) return;
    is_new = !site->was_captured;
    is_small = piles::weight(*site.get()) < kSmallPile;
    is_within_step = site->live_bytes > 2 * site->bytes_at_boundary;
  }
  ~Pile() {
    Locked locked(tracer_lock);
    site = {};
  }
};

// One that was not forked from the job has its own dataset, and drops it as its loop ends. Nor has
// it a capture of its parent's to compare with, so it takes one once its memory keeps rising.
void attend_in_worker(bool on_agent) {
  frames::watch_running(frames::Which::kWorkerLoop, nullptr);
  if (state->has_parents_capture || state->host_at_start) return;
  const int64_t now = kernel::resident().anonymous - tracer::counters().live_on_cpu;
  const int64_t before = std::exchange(state->worker_host, now);
  state->worker_rises += before && now - before >= kSmallestWorkerRise;
  if (state->worker_rises >= 2) take({Occasion::kGrowth, on_agent});
}

// At a pile or a milestone.
void attend(bool at_step, bool on_agent) {
  state->has_alarm = false;
  const Pile pile;
  if (is_paused) return;
  facts::refresh_identity();
  start_agent();
  const facts::Facts known = facts::get();
  // Each batch is a pile, and workers come and go. Their supervisor asks if their floor rises.
  if (known.identity.worker >= 0) return attend_in_worker(on_agent);
  state->is_one_of_many = std::max(known.identity.world_size, known.identity.launched_size) > 1;
  frames::watch_running(frames::Which::kUsersFunctions, pile.site.get());

  const tracer::Counters now = tracer::counters();
  if (pile.site) {
    state->has_rung = true;
    reads::sample(kSampledOps);
    // Every metric makes small piles. One that goes on growing rings again.
    if (!(pile.is_small && state->has_looked && captures::is_recent()))
      want(pile.is_new ? kMostCopies : 1);
  }
  const int64_t done = now.step > known.at_start.step ? now.step - known.at_start.step
                                                      : progress(now, known.at_start);
  const bool is_blind = !known.cuda_note.empty() && done >= state->next_blind_look;
  if (is_blind || (done >= kFirstLook && !state->has_looked)) {
    state->has_looked = true;
    state->next_blind_look = 2 * done;
    want(kMostCopies);
  }
  const bool has_no_baseline =
      !state->host_at_start && now.clock - known.at_start.clock >= kFirstClock;
  if (has_no_baseline || host_has_risen()) want(kMostCopies);
  // If a later step runs out of memory, this shows which of its inputs has another shape.
  if (at_step && now.step == known.at_start.step + 1 && now.live > now.live_on_cpu)
    want(2 * kMostCopies);
  const bool is_stepping = now.step > known.at_start.step && !pile.is_within_step;
  if (state->wanted_among && !at_step && !is_stepping) take_wanted(on_agent);
}

void on_alarm(bool is_pile) {
  if (!is_active) return;
  state->has_alarm = true;
  const auto call = [](void*) {
    state->call_is_pending = false;
    if (state->has_alarm) guarded([] { attend(false, false); });
    return 0;
  };
  // Only the main thread runs pending calls, and it may be waiting for this one.
  if (!state->call_is_pending.exchange(true) && Py_AddPendingCall(call, nullptr))
    state->call_is_pending = false;
  if (is_pile && gettid() != state->pid) agent::wake();
}

[[gnu::hot]] void on_step(int64_t step) {
  if (step < state->next_milestone && !state->wanted_among.load(std::memory_order_relaxed)) return;
  guarded([&] {
    if (step >= state->next_milestone) {
      state->next_milestone = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(2 * step)));
      const double now = seconds();
      state->step_seconds = (now - std::exchange(state->timed_at, now)) /
                            static_cast<double>(step - std::exchange(state->timed_step, step));
      attend(true, false);
    }
    if (state->wanted_among && !(step % steps_between_captures(step))) take_wanted(false);
  });
}

bool has_news_at_the_end();

void on_frame_exit(const frames::Exit& exit) {
  guarded([&] {
    if (facts::get().identity.worker >= 0) {
      if (is_paused || !has_news_at_the_end()) return;
      take({.occasion = Occasion::kFrameExit, .ended_frames = {exit.frame}, .is_parting = true});
      state->last_was_exit = true;
      return;
    }
    const tracer::Counters now = tracer::counters(), start = facts::get().at_start;
    const captures::Latest& latest = captures::latest();
    if (is_paused || (state->last_was_exit && now.clock == latest.counters.clock)) return;
    const bool is_main =
        exit.is_outermost && 2 * (exit.then.clock - start.clock) <= now.clock - start.clock;
    const bool has_trained =
        std::min(progress(now, exit.then), progress(now, latest.counters)) >= 2;
    const bool is_unseen = exit.is_outermost && now.live > 2 * latest.most_live;
    const bool is_worth_it = exit.pile_has_grown || is_unseen || (is_main && exit.had_pile) ||
                             (has_trained && (is_main || ++state->exits_for_progress <= 3)) ||
                             (is_main && host_has_risen());
    const bool is_first = is_unseen && !latest.most_live;
    if (!is_worth_it || !(is_main || is_first ||
                          captures::may_take(exit.pile_has_grown || has_trained ? kMostCopies : 1)))
      return;
    take({.occasion = Occasion::kFrameExit, .ended_frames = {exit.frame}, .is_parting = is_main});
    state->last_was_exit = true;
  });
}

void on_out_of_memory(Device device, int64_t size) {
  // An OpenMP worker must not want the GIL: the thread that waits for it may hold it.
  if (!tracer::is_on() || !PyGILState_GetThisThreadState()) return;
  const PyGILState_STATE gil = PyGILState_Ensure();
  facts::note_failure(device, size, facts::running_frames());
  guarded([&] {
    // A program may catch the error and try again, many times.
    const auto count = static_cast<uint64_t>(facts::get().failure.count);
    const bool is_news = size > state->largest_failure || std::has_single_bit(count);
    if (count > kFailuresCaptured && !(is_news && captures::may_take(kMostCopies))) return;
    state->largest_failure = std::max(state->largest_failure, size);
    take({Occasion::kOutOfMemory});
  });
  PyGILState_Release(gil);
}

// The hooks miss errors from NumPy, CUDA's libraries, and an allocator that has no hooks.
void note_failure_if_unseen(Device device, const std::vector<python::Frame*>& frames) {
  const facts::Failure failure = facts::get().failure;
  const bool was_seen = failure.time && (failure.device == kCpu) == (device == kCpu) &&
                        seconds(CLOCK_REALTIME) - failure.time < 60;
  if (!was_seen) facts::note_failure(device, 0, frames);
}

// A child has none of its parent's file pages at first, and soon reads some libraries back in.
bool has_grown_since_fork() {
  const kernel::Resident now = kernel::resident();
  return std::max(now.anonymous - state->anonymous_at_fork, now.file / 2) >= kSmallestChildHostRise;
}

bool has_news_at_the_end() {
  const facts::Facts known = facts::get();
  const tracer::Counters now = tracer::counters();
  const bool has_grown = now.live - known.at_start.live >= kSmallestChildGrowth ||
                         (known.is_forked && has_grown_since_fork());
  if (known.identity.worker >= 0) return (has_grown || host_has_risen()) && !state->last_was_exit;
  if (known.is_forked) return has_grown || state->has_rung || state->has_looked;
  // What outlived the function was its return value, which had no name in that capture.
  const tracer::Counters& then = captures::latest().counters;
  if (state->last_was_exit) return now.clock != then.clock || 2 * now.live > then.live;
  return now.clock || !known.cuda_note.empty();
}

void take_last(Occasion occasion, bool on_agent) {
  guarded([&] {
    facts::refresh_identity();
    const bool has_news = has_news_at_the_end();
    if (has_news || !facts::get().is_forked || agent::wake())
      take({.occasion = occasion, .on_agent = on_agent, .with_heap = has_news, .is_parting = true});
  });
}

// A job that steps is best captured at a step boundary, so a wish waits a while for one.
bool is_overdue() {
  static int64_t step = -1;
  static double stepped_at = 0;
  const int64_t now = tracer::counters().step;
  if (std::exchange(step, now) != now) stepped_at = seconds();
  const double patience = now ? std::max(1.0, 4 * state->step_seconds) : 0;
  return state->wanted_among && seconds() - stepped_at >= patience;
}

bool look(uint8_t wishes) {
  if (links::all().empty()) is_active = false;
  if (wishes & links::kSampleReads) reads::sample(kSampledOps);
  if (wishes & links::kDump) state->wants_dump = true;
  if (wishes & links::kCapture && !is_paused) want(1);
  if (state->was_denied && captures::may_take(1) && state->was_denied.exchange(false)) {
    Locked locked(tracer_lock);
    piles::rearm();
  }
  const bool is_due = is_overdue() && captures::may_take(state->wanted_among);
  return endings::is_terminated() ||
         (is_active && (state->has_alarm || state->wants_dump || is_due));
}

void work_on_agent() {
  endings::die_if_terminated();
  guarded([] {
    if (state->has_alarm) attend(false, true);
    if (state->wants_dump.exchange(false)) take({Occasion::kDump, true});
    if (is_overdue()) take_wanted(true);
  });
}

void deliver(const std::string& address, const std::string& news) {
  if (!news_listener) return;
  Py_XDECREF(PyObject_CallFunction(news_listener, "sy#", address.c_str(), news.data(),
                                   static_cast<Py_ssize_t>(news.size())));
  PyErr_Clear();
}

void start_agent() { agent::start({look, work_on_agent, deliver}); }

// A forked child is watched too, but starts its agent only when it has something to tell.
void begin_anew_after_fork() {
  const bool was_captured = state->host_at_start || state->has_parents_capture;
  state = new State;
  state->has_parents_capture = was_captured;
  state->anonymous_at_fork = kernel::resident().anonymous;
  tracer::restart_milestones();
  captures::reset();
  agent::forget_after_fork();
  frames::forget();
  facts::Facts inherited = facts::get();
  facts::set({.identity = std::move(inherited.identity),
              .failure = {},
              .pauses = {},
              .at_start = tracer::counters(),
              .cuda_note = {},
              .is_forked = true});
}

void install_once() {
  listener::on_alarm = on_alarm;
  listener::on_step = on_step;
  frames::install(on_frame_exit);
  endings::install({[] { take_last(Occasion::kEnd, false); },
                    [] { take_last(Occasion::kTerminated, gettid() != getpid()); },
                    [] { return is_ending || agent::wake(); }});
  // Last, so that in the child it runs after the handlers that release our locks.
  pthread_atfork(nullptr, nullptr, begin_anew_after_fork);
}

}  // namespace

void install() { [[maybe_unused]] static const bool installed = (install_once(), true); }

void attach(links::Link link) {
  const bool is_first = links::all().empty();
  links::add(std::move(link));
  facts::refresh_identity();
  install();
  if (is_first) {
    state = new State;
    facts::Facts known = facts::get();
    known.at_start = tracer::counters();
    known.is_forked = false;
    facts::set(std::move(known));
  }
  is_active = true;
  endings::cover_sigterm();
  start_agent();
}

void note_failures() { listener::on_out_of_memory = on_out_of_memory; }

std::string describe_failure(Device device, const std::vector<python::Frame*>& frames) {
  facts::refresh_identity();
  note_failure_if_unseen(device, frames);
  return captures::opening_of({Occasion::kOutOfMemory}, hooks::cuda_rooms());
}

void listen(PyObject* listener) { Py_XSETREF(news_listener, Py_NewRef(listener)); }

void end(const std::string& address, Ending ending, Device device,
         const std::vector<python::Frame*>& frames) {
  // A pool sends SIGTERM to workers that are already on their way out.
  is_ending = address.empty();
  if (address.empty()) agent::stop_for_good();
  endings::die_if_terminated();
  guarded([&] {
    if (ending == Ending::kOutOfMemory) note_failure_if_unseen(device, frames);
    const bool with_heap = !address.empty() || ending != Ending::kNoError || has_news_at_the_end();
    take({Occasion::kEnd, false, with_heap, ending, frames, address});
  });
  for (const links::Link& link : links::all())
    if (address.empty() || address == link.address) links::remove(link.address);
  is_active = !links::all().empty();
  is_ending = false;
  endings::die_if_terminated();
}

void hand_over(const std::string& address) {
  guarded([&] {
    captures::take({.occasion = Occasion::kHandedOver, .with_heap = false, .only_to = address});
  });
  links::remove(address);
}

void set_paused(bool paused) { is_paused = paused; }

void set_cuda_note(std::string note) {
  facts::Facts known = facts::get();
  known.cuda_note = std::move(note);
  facts::set(std::move(known));
}

}  // namespace graphtrace::watch
