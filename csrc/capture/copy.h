// A copy of the process that walks the frozen heap while the job goes on. A crash in it costs one
// capture.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string_view>
#include <vector>

#include "capture/capture.h"

namespace graphtrace {

// A copy that nobody awaits keeps off the job's core. One in the background also has a low
// priority.
enum class Urgency { kBackground, kOrdinary, kAwaited };

// The copy writes the capture to each of `sockets`. Returns its pid, or nothing if this process
// cannot safely be copied. It sends no SIGCHLD and wait() does not see it: reap it with __WCLONE.
// Needs the GIL.
std::optional<pid_t> capture_in_copy(Request request, const std::vector<int>& sockets,
                                     Urgency urgency);

bool send_all(int socket, std::string_view bytes);

}  // namespace graphtrace
