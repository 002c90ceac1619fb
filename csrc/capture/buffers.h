#pragma once

#include "capture/python_objects.h"

namespace graphtrace {

// Gives each real buffer to exactly one vertex, so that it counts once, and points each tensor at
// its buffer. Blocks that nothing visible points at become vertices held by native code.
void resolve_buffers(PythonObjects& python, const std::vector<tracer::OldBlock>& cuda_blocks);

}  // namespace graphtrace
