// What a capture needs to know of the program besides its ownership graph. Runs no Python code.
#pragma once

#include "capture/python_types.h"

namespace graphtrace {

// The most items that each container can hold, where it says so.
void write_bounds(Wire& wire, std::string_view name, std::span<const Vertex> vertices,
                  const KnownClasses& classes);

// The user's files and cells, and the collector's and the profiler's state. `objects` are those
// that the collector tracks.
void write_circumstances(Wire& wire, const KnownClasses& classes,
                         const std::vector<PyObject*>& objects);

}  // namespace graphtrace
