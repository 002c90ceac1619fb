// The GIL does not stop other threads' C++ from changing a graph, and some of it lets go of the GIL
// in the middle of a change.
#pragma once

#include <Python.h>

namespace graphtrace {

struct OtherThreads {
  bool exist = false;
  bool at_rest = true;
  // A tensor's destructor drops the GIL, and `.grad = None` and the like clear their pointer only
  // after it returns. Meanwhile that pointer dangles.
  bool destroying_tensors = false;

  bool have_settled() const { return at_rest && !destroying_tensors; }
};

// Call once, with torch's base class of tensors.
void count_tensor_destructors(PyTypeObject* tensor);

// Lends out the GIL until no tensor is being destroyed, or the time is up.
void wait_for_tensor_destructors(double most_seconds);

// Keeps the GIL, and waits until every other thread is blocked, or the time is up.
OtherThreads wait_for_other_threads(double most_seconds);

}  // namespace graphtrace
