#include "capture/copy.h"

#include <fcntl.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "support/clock.h"
#include "trace/blocks.h"

namespace graphtrace {
namespace {

bool has_rdma_device_open() {
  namespace fs = std::filesystem;
  std::error_code error;
  if (!fs::exists("/dev/infiniband", error)) return false;
  for (fs::directory_iterator file("/proc/self/fd", error), end; file != end; file.increment(error))
    if (fs::read_symlink(*file, error).native().starts_with("/dev/infiniband/")) return true;
  return false;
}

// Before Linux 5.12, a write after a fork moves a page away from the device that has it pinned.
bool kernel_copies_pinned_pages() {
  utsname system;
  int major = 0, minor = 0;
  if (!uname(&system)) std::sscanf(system.release, "%d.%d", &major, &minor);
  return std::pair(major, minor) >= std::pair(5, 12);
}

// The walk reads no tensor's values. Leaving them out keeps the pause short however much is live,
// and spares the job a second copy of each page that it writes meanwhile. Needs tracer_lock.
class TensorsLeftOut {
 public:
  explicit TensorsLeftOut(bool enabled) {
    constexpr int64_t kSmallest = 256 << 10;
    constexpr size_t kMost = 2048;  // each may cost two of the process's 65,530 mappings
    if (!enabled) return;
    blocks.for_each([&](uint64_t address, const Block& block) {
      if (block.device == kCpu && block.size >= kSmallest) spans_.emplace_back(block.size, address);
    });
    std::ranges::sort(spans_, std::greater());
    spans_.resize(std::min(spans_.size(), kMost));
    advise(MADV_DONTFORK);
  }
  ~TensorsLeftOut() { advise(MADV_DOFORK); }

 private:
  void advise(int advice) const {
    const auto page = static_cast<uint64_t>(getpagesize());
    for (const auto& [size, address] : spans_) {
      const uint64_t start = (address + page - 1) & -page, end = (address + size) & -page;
      madvise(reinterpret_cast<void*>(start), end - start, advice);
    }
  }

  std::vector<std::pair<uint64_t, uint64_t>> spans_;
};

// Or a reader of the job's pipes would wait for the copy too.
void close_files_except(std::vector<int> kept) {
  std::ranges::sort(kept);
  kept.push_back(INT32_MAX);
  int first = 0;
  for (const int next : kept) {
    if (first < next && syscall(SYS_close_range, first, next - 1, 0))
      for (int file = first, end = std::min(next, getdtablesize()); file < end; ++file) close(file);
    first = next + (next < INT32_MAX);
  }
}

void handle(int signal, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(signal, &action, nullptr);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  sigprocmask(SIG_UNBLOCK, &only, nullptr);
}

// A thread that the copy lacks may have held a lock, such as malloc's. The copy then sleeps for
// ever, which tells it apart from one that only waits for a core.
sigjmp_buf* way_out = nullptr;
void exit_if_asleep(int) {
  static long sleeps = 0;
  static double used = -1;
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  const bool slept = std::exchange(sleeps, usage.ru_nvcsw) != usage.ru_nvcsw;
  const double now = seconds(CLOCK_PROCESS_CPUTIME_ID);
  if (now - std::exchange(used, now) >= 0.002 || !slept) return;
  way_out ? siglongjmp(*way_out, 1) : _exit(1);
}

void set_watchdog(time_t period) {
  const itimerval timer{{period, 0}, {period, 0}};
  setitimer(ITIMER_REAL, &timer, nullptr);
}

// It takes the lock of each thread's arena in turn, and is not worth the capture.
int64_t try_to_trim() {
  sigjmp_buf here;
  volatile int64_t freed = 0;
  way_out = &here;
  if (!sigsetjmp(here, 1)) freed = kernel::trim_malloc();
  way_out = nullptr;
  return freed;
}

// The kernel spreads several copies evenly over the cores, whatever their priority.
void leave_core(int core) {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) || CPU_COUNT(&cores) < 2) return;
  CPU_CLR(core, &cores);
  sched_setaffinity(0, sizeof cores, &cores);
}

void become_expendable(bool in_background) {
  prctl(PR_SET_NAME, "graphtrace-copy");
  if (const int file = open("/proc/self/oom_score_adj", O_WRONLY); file >= 0) {
    [[maybe_unused]] const ssize_t written = write(file, "1000", 4);
    close(file);
  }
  if (in_background) setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + 10);
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
    if (!setrlimit(resource, &limit) || getrlimit(resource, &limit)) continue;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
  }
  // No core file, and none of the job's handlers.
  for (const int fault : {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE})
    handle(fault, [](int) { _exit(1); });
  handle(SIGALRM, exit_if_asleep);
}

[[noreturn]] void run_copy(Request& request, const std::vector<int>& sockets, Urgency urgency,
                           int jobs_core) noexcept try {
  tracer::on = false;
  if (urgency != Urgency::kAwaited) leave_core(jobs_core);
  become_expendable(urgency == Urgency::kBackground);
  set_watchdog(1);
  close_files_except(sockets);
  if (request.host) request.host->read_mappings(), request.host->freed = try_to_trim();
  const std::string message = capture(request);
  set_watchdog(0);
  for (const int socket : sockets) send_all(socket, message);
  _exit(0);
} catch (...) {
  _exit(1);
}

}  // namespace

std::optional<pid_t> capture_in_copy(Request request, const std::vector<int>& sockets,
                                     Urgency urgency) {
  const bool uses_rdma = has_rdma_device_open();
  if (uses_rdma && !kernel_copies_pinned_pages()) return std::nullopt;
  request.others.exist = false;

  Locked locked(tracer_lock);
  // An RDMA library keeps its own account of what a fork leaves out.
  const TensorsLeftOut tensors(!uses_rdma);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int core = sched_getcpu();
  // Not fork(), which runs every library's at-fork handlers and asks for a SIGCHLD.
  const auto pid = static_cast<pid_t>(syscall(SYS_clone, 0, 0, 0, 0, 0));
  if (!pid) {
    tracer_lock.unlock();
    run_copy(request, sockets, urgency, core);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return pid > 0 ? std::optional(pid) : std::nullopt;
}

bool send_all(int socket, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(sent, 0));
  }
  return true;
}

}  // namespace graphtrace
