// A dict's key may be a token or a person's name. It is shown only if the program's code spells it,
// or if it names a module or a parameter.
#pragma once

#include <Python.h>

#include <vector>

#include "support/hash_map.h"

namespace graphtrace {

class PublicNames {
 public:
  // `objects` must outlive this. They are read at the first question.
  PublicNames(const std::vector<PyObject*>& objects, PyTypeObject* module_class)
      : objects_(objects), module_class_(module_class) {}

  bool has(PyObject* text);

  // A script's top-level code is freed once it has run. Call this as any code object dies.
  static void outlive(PyCodeObject* code);

 private:
  void gather();

  const std::vector<PyObject*>& objects_;
  PyTypeObject* module_class_;
  bool gathered_ = false;
  HashMap<bool> in_code_, in_modules_;
};

}  // namespace graphtrace
