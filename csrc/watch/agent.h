// A native thread, which Python's threading module never sees. It sends the counters, passes on
// what the supervisors wish for, and captures a job that is not stepping.
#pragma once

#include <string>

#include "watch/links.h"

namespace graphtrace::agent {

struct Duties {
  // Without the GIL, after each tick or wake(). Returns whether it wants with_gil() to be called.
  bool (*look)(uint8_t wishes);
  void (*with_gil)();
  void (*deliver)(const std::string& address, const std::string& news);  // with the GIL
};

// Does nothing if it is running. It ends by itself once no supervisor is left.
void start(Duties duties);

// Signal-safe. Returns whether there is an agent to hear it.
bool wake();

// It must never want the GIL while the interpreter shuts down. Needs the GIL, and lends it out.
void stop_for_good();

std::string status(bool with_lines);

void forget_after_fork();

}  // namespace graphtrace::agent
