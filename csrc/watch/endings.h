// The two ways out of a process that run no atexit handler: SIGTERM, and os._exit().
#pragma once

namespace graphtrace::endings {

struct Handlers {
  void (*on_exit)();            // with the GIL
  void (*on_terminate)();       // with the GIL
  bool (*wake_other_thread)();  // signal-safe; that thread must then call die_if_terminated()
};

void install(Handlers handlers);

// Handles SIGTERM if the job has left it to its default action. Python's signal module goes on
// showing SIG_DFL. Call it now and then, since the job may restore the default.
void cover_sigterm();

bool is_terminated();

// If SIGTERM has come, calls on_terminate() and dies by that signal. Needs the GIL.
void die_if_terminated();

}  // namespace graphtrace::endings
