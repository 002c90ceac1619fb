// Calls a profile's listener where the user's variables may have changed, or the log has filled.
#pragma once

#include <Python.h>

namespace graphtrace::lines {

// `listener(frame)` gets the calling thread's frame: before each of the user's lines that
// allocates, as a function of theirs returns, and in backward after a large release. It gets None
// when only the log needs it. `set_eval_frame` is Dynamo's, which must not compile the listener.
void follow(PyObject* listener, PyObject* set_eval_frame, bool with_lines);
void stop();

}  // namespace graphtrace::lines
