#include "capture/here.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "capture/copy.h"
#include "trace/torch_hooks.h"

namespace graphtrace {
namespace {

constexpr double kLongestWait = 0.5;

std::string read_from_copy(int socket, pid_t copy) {
  PyThreadState* thread = PyEval_SaveThread();
  std::string message;
  char chunk[1 << 16];
  for (ssize_t size; (size = read(socket, chunk, sizeof chunk)) > 0 || (size && errno == EINTR);)
    message.append(chunk, std::max<ssize_t>(size, 0));
  int status = 0;
  while (waitpid(copy, &status, __WCLONE) < 0 && errno == EINTR) continue;
  PyEval_RestoreThread(thread);
  return status ? "" : message;
}

}  // namespace

std::string capture_here(Request request, bool list_cuda_blocks) {
  wait_for_tensor_destructors(kLongestWait);
  request.others = wait_for_other_threads(kLongestWait);
  if (list_cuda_blocks) request.cuda_blocks = hooks::cuda_blocks();
  // Off the main thread, the job's own work is paused at some arbitrary point.
  if (request.others.at_rest && gettid() == getpid()) return capture(request);

  int ends[2];
  std::optional<pid_t> copy;
  std::string message;
  if (!socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) {
    copy = capture_in_copy(request, {ends[1]}, Urgency::kAwaited);
    close(ends[1]);
    if (copy) message = read_from_copy(ends[0], *copy);
    close(ends[0]);
  }
  return copy || !request.others.at_rest ? message : capture(request);
}

}  // namespace graphtrace
