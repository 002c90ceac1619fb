#include "capture/python_types.h"

#include <algorithm>
#include <stdexcept>

#include "capture/torch_objects.h"
#include "compat/python.h"

namespace graphtrace {
namespace {

bool is_atom(PyObject* object) {
  constexpr Py_ssize_t kLongestText = 64 << 10;  // a longer one gets a name of its own
  if (object && PyUnicode_CheckExact(object)) return PyUnicode_GET_LENGTH(object) <= kLongestText;
  return !object || PyLong_CheckExact(object) || PyFloat_CheckExact(object) ||
         PyCode_Check(object) || object == Py_None;
}

bool has_reset_method(PyTypeObject* type) {
  for (; type && type->tp_flags & Py_TPFLAGS_HEAPTYPE; type = type->tp_base)
    if (type->tp_dict && PyDict_GetItemString(type->tp_dict, "reset")) return true;
  return false;
}

}  // namespace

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
                          : type == classes.work                            ? Species::kWork
                          : PyBytes_CheckExact(object) || PyByteArray_CheckExact(object)
                              ? Species::kBytes
                          : PyUnicode_CheckExact(object) ? Species::kText
                          : PyType_IS_GC(type)           ? Species::kPlain
                                                         : Species::kLeaf;
  const int flags =
      (python::is_any_dict(object) ? kMapping : 0) | (has_reset_method(type) ? kResettable : 0) |
      (is(classes.module) ? kModule : 0) | (is(classes.parameter) ? kParameter : 0) |
      (is(classes.optimizer) ? kOptimizer : 0) | (is(classes.thread_local_) ? kThreadLocal : 0);
  const std::string_view name = type->tp_name;
  return {species, static_cast<uint8_t>(flags), heap_.text(name.substr(name.rfind('.') + 1))};
}

bool holds_nothing(PyObject* object) {
  constexpr Py_ssize_t kSmall = 16;  // it is asked again for each reference to it
  if (is_atom(object)) return true;
  if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
    PyObject** items = PySequence_Fast_ITEMS(object);
    return Py_SIZE(object) <= kSmall && std::all_of(items, items + Py_SIZE(object), is_atom);
  }
  if (!PyDict_CheckExact(object) || PyDict_GET_SIZE(object) > kSmall) return false;
  bool only_atoms = true;
  python::for_each_entry(object, [&](PyObject* key, PyObject* value) {
    only_atoms &= is_atom(key) && is_atom(value);
  });
  return only_atoms;
}

std::vector<PyObject*> tracked_objects() {
  std::vector<PyObject*> objects;
  for (const bool frozen : {false, true})
    python::for_each_tracked(frozen, [&](PyObject* object) {
      if (Py_REFCNT(object) && !holds_nothing(object)) objects.push_back(object);
    });
  return objects;
}

std::vector<PyObject*> instances(const std::vector<PyObject*>& objects, PyTypeObject* base) {
  std::vector<PyObject*> found;
  for (PyObject* object : objects)
    if (Py_TYPE(object)->tp_flags & Py_TPFLAGS_HEAPTYPE && PyObject_TypeCheck(object, base))
      found.push_back(object);
  return found;
}

int64_t integer_field(PyTypeObject* base, void* object, std::string_view name) {
  for (const PyGetSetDef* field = base->tp_getset; field->name; ++field) {
    if (field->name != name) continue;
    PyObject* value = field->get(static_cast<PyObject*>(object), field->closure);
    if (!value) break;
    const int64_t number = value == Py_None ? 0 : PyLong_AsLongLong(value);
    Py_DECREF(value);
    return number;
  }
  throw std::runtime_error("cannot read " + std::string(name) + " of " + base->tp_name);
}

}  // namespace graphtrace
