// A function's locals go when it returns, so that is the last chance to see them. Needs the GIL.
#pragma once

#include "compat/python.h"
#include "trace/sites.h"

namespace graphtrace::frames {

enum class Which { kUsersFunctions, kWorkerLoop };

struct Exit {
  python::Frame* frame;
  bool is_outermost;      // of the user's functions on its thread
  bool had_pile;          // some site rang while it ran
  bool pile_has_grown;    // since then, or has never been captured
  tracer::Counters then;  // when it was first seen
};

// `on_exit` runs just before the locals of a watched frame are dropped.
void install(void (*on_exit)(const Exit&));

// Watches the running functions of the user's, on every thread. `pile` may be null.
void watch_running(Which which, Site* pile);

void forget();

}  // namespace graphtrace::frames
