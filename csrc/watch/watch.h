// Decides when the heap is captured, from what happens in the job. A short job would be over before
// a supervisor could ask. All of it needs the GIL, and none of it runs Python code.
#pragma once

#include <Python.h>

#include "watch/captures.h"
#include "watch/links.h"

namespace graphtrace::watch {

// Patches CPython. It does nothing more until a supervisor is attached.
void install();

void attach(links::Link link);

// `listener(address, news)` is called on the agent's thread.
void listen(PyObject* listener);

// Tells one supervisor, or all of them if `address` is empty, that no more will come. `frames` are
// those of the error that is ending the job, innermost first.
void end(const std::string& address, captures::Ending ending, Device device,
         const std::vector<python::Frame*>& frames);

// Tells a supervisor that this process has started one of its own for the same directory.
void hand_over(const std::string& address);

// While find_leaks() or profile() takes its own captures.
void set_paused(bool paused);

// Where CUDA's allocator has no hooks, no counter shows growth, and captures follow the steps.
void set_cuda_note(std::string note);

// These two need no supervisor. The message is a capture's opening, for an error that was caught.
void note_failures();
std::string describe_failure(Device device, const std::vector<python::Frame*>& frames);

}  // namespace graphtrace::watch
