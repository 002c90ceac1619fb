#pragma once

#include "capture/public_names.h"
#include "capture/python_objects.h"

namespace graphtrace {

// Names the unnamed edges out of the `kept` vertices, and those vertices that have a name.
// The edges must be in the order of their sources.
void name_edges(PythonObjects& python, const std::vector<bool>& kept, PublicNames& names);

}  // namespace graphtrace
