// Names modules from their addresses. The hot path has no GIL, so it records nothing more.
#pragma once

#include <Python.h>

#include <string>
#include <unordered_map>
#include <vector>

#include "support/wire.h"

namespace graphtrace {

// As named_modules() spells them, from the largest tree that has the module; "" for a tree's top.
using ModulePaths = std::unordered_map<PyObject*, std::string>;

ModulePaths module_paths(const std::vector<PyObject*>& objects, PyTypeObject* module_class);
void write(Wire& wire, const ModulePaths& paths);

}  // namespace graphtrace
