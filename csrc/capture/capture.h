#pragma once

#include "capture/python_types.h"
#include "compat/python.h"

namespace graphtrace {

struct Request {
  bool list_cuda_blocks;
  PyObject* subject;                         // kept even if it leads to no tensor; may be null
  std::vector<python::Frame*> ended_frames;  // roots, as if they were still running
};

// Fills `heap` with everything that can reach a tensor or a node, edges in the order of their
// sources. Needs the GIL, and never lets go of it.
void capture(Heap& heap, const KnownClasses& classes, const Request& request);

}  // namespace graphtrace
