#pragma once

#include "capture/capture.h"

namespace graphtrace {

// A capture for this process's own use. It walks in place where that is safe, and otherwise in a
// copy. Returns nothing if other threads spoiled this attempt. Needs the GIL, and lends it out.
std::string capture_here(Request request, bool list_cuda_blocks);

}  // namespace graphtrace
