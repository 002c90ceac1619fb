// The GIL does not stop other threads' C++ from changing a graph, and some of it lets go of the GIL
// in the middle of a change.
#pragma once

#include <Python.h>

namespace graphtrace {

struct OtherThreads {
  bool exist;
  bool at_rest;
  // A tensor's destructor drops the GIL, and `.grad = None` and the like clear their pointer only
  // after it returns. Meanwhile that pointer dangles.
  bool destroying_tensors;
};

// Call once, with torch's base class of tensors.
void count_tensor_destructors(PyTypeObject* tensor);

// Lends out the GIL, boundedly, until no tensor is being destroyed.
void wait_for_tensor_destructors();

// Keeps the GIL, and waits boundedly until every other thread is blocked.
OtherThreads wait_for_other_threads();

}  // namespace graphtrace
