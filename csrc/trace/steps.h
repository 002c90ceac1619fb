// Step boundaries. A step runs no Python code of ours: a profiler or a debugger would show it, and
// a signal's exception could land in it. All of it needs the GIL.
#pragma once

#include <Python.h>

namespace graphtrace::steps {

// A new reference to a post hook for all optimizers. Dynamo traces `traced_call(hook, optimizer,
// args, kwargs)` in its place, which must assign the optimizer to an attribute of the hook.
PyObject* optimizer_hook(PyObject* traced_call);

// Also forgets which optimizer has been marking steps.
void count_optimizers(bool enabled);

// `listener(step)` is called after each step; None stops that.
void listen(PyObject* listener);

// Returns false if the listener raised.
bool mark();

}  // namespace graphtrace::steps
