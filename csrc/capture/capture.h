#pragma once

#include "capture/python_types.h"

namespace graphtrace {

// Fills `heap` with everything that can reach a tensor, a node, or `subject` (which may be null),
// edges in the order of their sources. Needs the GIL, and never lets go of it.
void capture(Heap& heap, const KnownClasses& classes, bool list_cuda_blocks, PyObject* subject);

}  // namespace graphtrace
