#include "capture/python_types.h"

#include <algorithm>
#include <stdexcept>

#include "capture/torch_objects.h"
#include "compat/python.h"

namespace graphtrace {

TypeFacts PythonTypes::examine(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  const auto is = [&](PyTypeObject* base) { return PyType_IsSubtype(type, base); };
  const Species species = is(classes.tensor)                                ? Species::kTensor
                          : is(classes.storage)                             ? Species::kStorage
                          : is(classes.context)                             ? Species::kContext
                          : is(classes.array)                               ? Species::kArray
                          : is(classes.saved_tensor)                        ? Species::kSavedTensor
                          : is_node_wrapper(object)                         ? Species::kNodeWrapper
                          : std::ranges::any_of(classes.script_handles, is) ? Species::kScriptHandle
                          : PyType_IS_GC(type)                              ? Species::kPlain
                                                                            : Species::kLeaf;
  const int flags = (is(classes.module) ? kModule : 0) | (is(classes.parameter) ? kParameter : 0) |
                    (is(classes.optimizer) ? kOptimizer : 0);
  const std::string_view name = type->tp_name;
  return {species, static_cast<uint8_t>(flags), heap_.text(name.substr(name.rfind('.') + 1))};
}

std::vector<PyObject*> tracked_objects() {
  PyObject* gc = PyImport_ImportModule("gc");
  PyObject* list = gc ? PyObject_CallMethod(gc, "get_objects", nullptr) : nullptr;
  Py_XDECREF(gc);
  if (!list) {
    const bool lacks_memory = PyErr_ExceptionMatches(PyExc_MemoryError);
    PyErr_Clear();
    if (lacks_memory) throw std::bad_alloc();
    throw std::runtime_error("gc.get_objects() failed");
  }
  std::vector<PyObject*> objects;
  objects.reserve(PyList_GET_SIZE(list));
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(list); ++at)
    // With one reference, it is a leftover of the call itself, and dies with the list.
    if (PyObject* object = PyList_GET_ITEM(list, at); Py_REFCNT(object) > 1)
      objects.push_back(object);
  Py_DECREF(list);
  return objects;
}

}  // namespace graphtrace
