// Step boundaries. A quiet step runs no Python code: a cold Python hook alone adds over 1% to a
// small step. All of it needs the GIL.
#pragma once

#include <Python.h>

#include <cstdint>

namespace graphtrace::steps {

// `on_step(step, floor)` returns the next step that it must hear of unless the floor rises.
// `on_optimizer(optimizer)` is told of each step of an optimizer that is not being followed.
void listen(PyObject* on_step, PyObject* on_optimizer);

// A new reference to a post hook for all optimizers.
PyObject* optimizer_hook();
void follow_optimizer(uintptr_t address);

// Has on_step() hear of the next step.
void wake();

// Returns false if on_step() raised.
bool mark();

}  // namespace graphtrace::steps
