#pragma once

namespace graphtrace {

struct OtherThreads {
  bool exist;
  bool at_rest;
};

// Holding the GIL does not stop C++ on other threads from changing graphs, but each soon needs the
// GIL and stops. Waits a bounded time for that.
OtherThreads wait_for_other_threads();

}  // namespace graphtrace
