#include "watch/endings.h"

#include <Python.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "trace/elf.h"
#include "trace/proofs.h"

namespace graphtrace::endings {
namespace {

constexpr time_t kLongestDelay = 1;  // seconds, for when native code never gives up the GIL

Handlers handlers;
std::atomic<pid_t> terminated{0};
decltype(_exit)* real_exit;
decltype(sigaction)* real_sigaction;

void restore_default() {
  struct sigaction action{};
  action.sa_handler = SIG_DFL;
  sigaction(SIGTERM, &action, nullptr);
}

[[noreturn]] void die() {
  restore_default();
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, SIGTERM);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  for (;; pause()) raise(SIGTERM);
}

void die_soon() {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGTERM;
  const itimerspec delay{{}, {kLongestDelay, 0}};
  int timer = 0;
  if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) ||
      syscall(SYS_timer_settime, timer, 0, &delay, nullptr))
    die();
}

void on_sigterm(int, siginfo_t* info, void*) {
  const int saved_errno = errno;
  // A library that has put its own handler in front may call this one, as it would not SIG_DFL.
  struct sigaction installed;
  sigaction(SIGTERM, nullptr, &installed);
  if (installed.sa_sigaction != on_sigterm) return;
  const bool is_own = info->si_pid == getpid();
  if (terminated.exchange(getpid()) == getpid()) {
    if (info->si_code == SI_TIMER) die();
    return;  // a scheduler and a launcher may each send one
  }
  die_soon();
  // A job that signals itself is inside kill(), which is a safe place, and must not get past it.
  if (is_own && PyGILState_Check()) die_if_terminated();
  if (!handlers.wake_other_thread()) die();
  while (is_own) pause();
  errno = saved_errno;
}

[[noreturn]] void exit_now(int status) {
  if (Py_IsInitialized() && PyGILState_Check()) handlers.on_exit();
  if (is_terminated()) die();
  real_exit(status);
  __builtin_unreachable();
}

// uvicorn and others restore the default and raise the signal again, to end with its status.
int set_action(int number, const struct sigaction* action, struct sigaction* before) noexcept {
  const int result = real_sigaction(number, action, before);
  if (number == SIGTERM && action && !result) cover_sigterm();
  return result;
}

}  // namespace

void install(Handlers chosen) {
  handlers = chosen;
  if (elf::redirect_calls("_exit", reinterpret_cast<void*>(exit_now),
                          reinterpret_cast<void**>(&real_exit), elf::Callers::kPython))
    proofs::note(proofs::kExit);
  if (elf::redirect_calls("sigaction", reinterpret_cast<void*>(set_action),
                          reinterpret_cast<void**>(&real_sigaction), elf::Callers::kPython))
    proofs::note(proofs::kSignalActions);
}

void cover_sigterm() {
  struct sigaction ours{}, before;
  sigaction(SIGTERM, nullptr, &before);
  // The first process of a container ignores a signal that it has no handler for.
  if (before.sa_handler != SIG_DFL || getpid() == 1 || is_terminated()) return;
  ours.sa_sigaction = on_sigterm;
  ours.sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER;
  sigaction(SIGTERM, &ours, &before);
  if (before.sa_handler != SIG_DFL)
    sigaction(SIGTERM, &before, nullptr);  // the job got there first
}

bool is_terminated() { return terminated == getpid(); }

void die_if_terminated() {
  if (!is_terminated()) return;
  handlers.on_terminate();
  die();
}

}  // namespace graphtrace::endings
