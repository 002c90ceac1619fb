// Interned Python stacks. All of it needs tracer_lock, and none of it the GIL.
#pragma once

#include <string>
#include <vector>

#include "compat/python.h"
#include "support/authors.h"
#include "support/clock.h"
#include "trace/lock.h"

namespace graphtrace {

struct Code {
  std::string file, function;
  Author author;
  double first_seen = seconds(CLOCK_REALTIME);
  bool dead = false;  // its address may be another code object's by now
  uint32_t refs = 0;
};

struct PythonStack {
  struct Frame {
    Ref<Code> code;
    int line;
  };

  std::vector<Frame> frames;  // innermost first
  uint64_t serial = 0;
  uint64_t deaths_checked = 0;
  bool has_user_frame = false;
  bool in_optimizer = false;   // under Optimizer.step, with no module call in between
  bool builds_module = false;  // torch's own code making, moving or loading parameters
  bool stale = false;
  uint32_t refs = 0;

  // False once one of its code objects has died, when its hash may stand for another stack.
  bool is_valid() { return deaths_checked == code_deaths ? !stale : check_again(); }

  static inline uint64_t code_deaths = 0;

 private:
  bool check_again();
};

inline constexpr int kBatch = 32, kMostLight = 256, kMostWhole = 1024;
inline const void* module_call_code;

// Whether a walk can end at this depth with frames left over.
inline bool can_end_walk(int depth, bool whole) {
  return whole ? depth == kMostWhole : depth && depth % kBatch == 0;
}

// `module_call` is the code of Module.__call__. Needs the GIL, and not tracer_lock.
void install_python_stacks(PyObject* module_call, void (*on_code_death)(PyCodeObject*));

// A light walk takes frames in batches until it has one of the user's, which bounds its cost.
python::StackWalk walk_python_stack(python::Frame* top, bool whole);

PythonStack* intern_python_stack(python::Frame* top, const python::StackWalk& walk);

void forget_python_stacks(bool only_stale);

}  // namespace graphtrace
