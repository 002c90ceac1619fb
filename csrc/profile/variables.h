// What deleting some variables would free at once, found without deleting them.
#pragma once

#include <Python.h>

#include <string>
#include <vector>

namespace graphtrace::variables {

// A borrowed reference to a running frame's local or global, or null. Reading f_locals instead
// would keep every local alive.
PyObject* value_of(PyObject* frame_object, PyObject* name);

// Takes away one reference to each of up to 64 values, and follows the counts that reach zero. The
// message has each block that goes with the values that own it, and the values whose end would run
// code or took long to follow, as bit sets. Needs the GIL.
std::string freed_by(const std::vector<PyObject*>& values);

}  // namespace graphtrace::variables
