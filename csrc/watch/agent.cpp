#include "watch/agent.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include "support/clock.h"
#include "trace/tags.h"
#include "watch/captures.h"
#include "watch/endings.h"

namespace graphtrace::agent {
namespace {

constexpr double kTick = 0.2, kLongestJoin = 2;
constexpr double kWorkerTick = 0.5;      // one supervisor may hear from hundreds
constexpr size_t kStackBytes = 4 << 20;  // on_leak runs on it

Duties duties;
sem_t alarm;
std::mutex* lifetime = new std::mutex;
std::atomic<bool> is_running{false}, is_stopping{false}, wants_gil{false};
thread_local bool is_agent = false;

void sleep_until(double deadline) {
  const auto whole = static_cast<time_t>(deadline);
  const timespec until{whole, static_cast<long>(1e9 * (deadline - static_cast<double>(whole)))};
  sem_clockwait(&alarm, CLOCK_MONOTONIC, &until);
}

// No destructor releases the GIL: if the interpreter ends this thread, the stack unwinds without
// it.
template <class Work>
void holding_gil(Work work) {
  wants_gil = true;
  if (!is_stopping) {
    const PyGILState_STATE state = PyGILState_Ensure();
    work();
    PyGILState_Release(state);
  }
  wants_gil = false;
}

uint8_t report(bool with_lines) {
  const std::string message = status(with_lines);
  uint8_t wishes = 0;
  for (const links::Link& link : links::all()) {
    const std::optional<links::Reply> reply = links::exchange(link, message);
    if (!reply) continue;
    wishes |= reply->wishes;
    if (!reply->news.empty()) holding_gil([&] { duties.deliver(link.address, reply->news); });
  }
  return wishes;
}

bool goes_on() {
  const std::lock_guard locked(*lifetime);
  return is_running = !is_stopping && (captures::reap() || !links::all().empty());
}

void* run(void*) {
  is_agent = true;
  pthread_setname_np(pthread_self(), "graphtrace");
  bool with_lines = false;
  int64_t step = 0;
  for (double due = seconds(); goes_on(); sleep_until(due)) try {
      uint8_t wishes = 0;
      if (seconds() >= due && !endings::is_terminated()) {
        due = seconds() + (facts::get().identity.worker >= 0 ? kWorkerTick : kTick);
        endings::cover_sigterm();
        if (const int64_t now = tracer::counters().step; std::exchange(step, now) == now)
          tracer::sample();
        wishes = report(with_lines);
        with_lines = wishes & links::kLines;
      }
      if (duties.look(wishes)) holding_gil(duties.with_gil);
    } catch (const std::exception&) {  // short of memory, as the job may be
    }
  return nullptr;
}

}  // namespace

void start(Duties chosen) {
  const std::lock_guard locked(*lifetime);
  if (is_running || is_stopping) return;
  duties = chosen;
  sem_init(&alarm, 0, 0);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  sigset_t all, before;  // every signal stays the job's
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  is_running = !pthread_create(&thread, &attributes, run, nullptr);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_attr_destroy(&attributes);
}

bool wake() { return is_running && !is_stopping && !sem_post(&alarm); }

void stop_for_good() {
  is_stopping = true;
  for (const double deadline = seconds() + kLongestJoin;
       wants_gil && !is_agent && seconds() < deadline;) {
    PyThreadState* thread = PyEval_SaveThread();
    usleep(500);
    PyEval_RestoreThread(thread);
  }
}

std::string status(bool with_lines) {
  Wire wire;
  facts::write(wire, facts::Occasion::kStatus);
  wire.number("floor", tracer::take_floor());
  if (with_lines) {
    Tags tags;
    tags.add_live_sites();
    tags.write_peaks(wire);
    tags.write(wire);
    tracer::write(wire, tracer::timeline());
  }
  return wire.end();
}

void forget_after_fork() {
  lifetime = new std::mutex;
  is_running = is_stopping = wants_gil = is_agent = false;
}

}  // namespace graphtrace::agent
