// CPython's private layouts, 3.11 to 3.15, behind one interface. Nothing here changes a reference
// count or allocates a Python object, so a thread may read its own frames without the GIL.
#pragma once

#include <Python.h>

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

struct _PyInterpreterFrame;

namespace graphtrace::python {

using Frame = _PyInterpreterFrame;

Frame* top_frame(PyThreadState* thread);
Frame* own_top_frame();
Frame* caller(Frame* frame);
const void* instruction(Frame* frame);
int line(Frame* frame);
PyCodeObject* code(Frame* frame);
PyObject* globals(Frame* frame);  // null in a constructor's shim
PyObject* function(Frame* frame);
PyObject* locals_dict(Frame* frame);
PyObject* frame_object(Frame* frame);

// The code of the frame that CPython puts under a constructor. It is in no source file.
bool is_constructor_shim(PyCodeObject* code);

// Null where the variable is unbound or only borrows its value.
PyObject* owned_local(Frame* frame, int index);
bool is_free_variable(PyCodeObject* code, int index);

// The value stack. Where its depth is unknown the pointers may be stale: never follow one.
struct ValueStack {
  std::vector<const void*> slots;
  bool depth_known;
};
ValueStack value_stack(Frame* frame);

// The frame inside a frame object, generator or coroutine; otherwise null.
Frame* frame_inside(PyObject* object);

// A hash of the calling thread's stack, taken from the innermost frame outwards.
struct StackWalk {
  Frame* next;
  uint64_t hash = 1;
  int depth = 0;
  PyObject* module = nullptr;  // `self` of the innermost frame that runs `module_call`

  void advance(int frames, const void* module_call);
};

// Attributes that an instance keeps without a dict, as (name, value).
std::vector<std::pair<PyObject*, PyObject*>> inline_attributes(PyObject* object);

// The instance dict, if one has been made.
PyObject* existing_dict(PyObject* object);

// An instance's, a class's or a module's own attribute, past all descriptors. Null in gives null.
PyObject* attribute(PyObject* object, const char* name);

// A global of a module, if that has been imported.
PyObject* global(const char* module, const char* name);

// The file of the module that has these globals, or nothing.
std::string module_file(PyObject* globals);

bool is_lazy_import(PyObject* object);

// A frozendict too, which has a dict's layout and is not one.
inline bool is_any_dict(PyObject* object) {
#if PY_MINOR_VERSION >= 15
  return PyAnyDict_Check(object);
#else
  return PyDict_Check(object);
#endif
}

// Does nothing unless `dict` is one.
template <class Visit>
void for_each_entry(PyObject* dict, Visit visit) {
  PyObject *key, *value;
  for (Py_ssize_t at = 0; dict && PyDict_Check(dict) && PyDict_Next(dict, &at, &key, &value);)
    visit(key, value);
}

// Each object that the collector tracks: either those that gc.freeze() hid, or all the others.
void for_each_tracked(bool frozen, const std::function<void(PyObject*)>& visit);

// Lone surrogates pass through, so decode with "surrogatepass".
std::string utf8(PyObject* text);

}  // namespace graphtrace::python
