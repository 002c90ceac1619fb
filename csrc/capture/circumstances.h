// What a capture needs to know of the program besides its ownership graph. Runs no Python code.
#pragma once

#include "capture/python_types.h"

namespace graphtrace {

// The bounds of the heap's containers, the user's files and cells, and the collector's and the
// profiler's state. `objects` are those that the collector tracks.
void write_circumstances(Wire& wire, const Heap& heap, const KnownClasses& classes,
                         const std::vector<PyObject*>& objects);

}  // namespace graphtrace
