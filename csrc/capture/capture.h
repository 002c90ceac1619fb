#pragma once

#include <optional>
#include <string>

#include "capture/other_threads.h"
#include "capture/python_types.h"
#include "compat/python.h"
#include "host/figures.h"

namespace graphtrace {

// What a walk needs that a copy of the process could not find out for itself.
struct Request {
  OtherThreads others{};
  std::vector<tracer::OldBlock> cuda_blocks{};
  std::vector<python::Frame*> ended_frames{};  // innermost first; roots, as if still running
  PyObject* subject = nullptr;                 // kept even if it leads to no tensor
  std::optional<host::Figures> host{};         // without these, host memory is left out
};

// Everything that can reach a tensor or a node, as a message of columns. Needs the GIL, never lets
// go of it, and runs no Python code.
std::string capture(Request request);

// The frames of a list of frame objects.
std::vector<python::Frame*> frames_inside(PyObject* frame_objects);

}  // namespace graphtrace
