#include "compat/own_stack.h"

// After own_stack.h, which prepares these for C++.
#include <internal/pycore_dict.h>
#include <internal/pycore_interp.h>
#if PY_MINOR_VERSION >= 15
#include <internal/pycore_lazyimportobject.h>
#endif
#include <structmember.h>

namespace graphtrace::python {
namespace {

using inlined::pointee;

#if PY_MINOR_VERSION >= 14
PyObject* owned(_PyStackRef ref) { return ref.bits & Py_TAG_REFCNT ? nullptr : pointee(ref); }
#else
PyObject* owned(PyObject* object) { return object; }
#endif

// Locals and values together, or -1 while the interpreter keeps that count to itself.
int slots_in_use(Frame* frame) {
#if PY_MINOR_VERSION >= 14
  return frame->stackpointer ? static_cast<int>(frame->stackpointer - frame->localsplus) : -1;
#else
  return frame->stacktop;
#endif
}

// The words that precede an object with a managed dict.
uintptr_t preheader(PyObject* object, int back) {
  return reinterpret_cast<uintptr_t*>(object)[-back];
}

PyObject** inline_values(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  if (!(type->tp_flags & Py_TPFLAGS_MANAGED_DICT)) return nullptr;
#if PY_MINOR_VERSION == 11
  return reinterpret_cast<PyObject**>(preheader(object, 4));
#elif PY_MINOR_VERSION == 12
  const uintptr_t tagged = preheader(object, 3);
  return tagged & 1 ? reinterpret_cast<PyObject**>(tagged + 1) : nullptr;
#else
  if (!(type->tp_flags & Py_TPFLAGS_INLINE_VALUES)) return nullptr;
  auto* values = reinterpret_cast<PyDictValues*>(address_of(object) + type->tp_basicsize);
  return values->valid ? values->values : nullptr;
#endif
}

// Some releases of 3.14 have the incremental collector.
template <class Collector>
std::vector<PyGC_Head*> generations(Collector& gc) {
  if constexpr (requires { gc.young; })
    return {&gc.young.head, &gc.old[0].head, &gc.old[1].head};
  else
    return {&gc.generations[0].head, &gc.generations[1].head, &gc.generations[2].head};
}

}  // namespace

Frame* top_frame(PyThreadState* thread) { return inlined::top_frame(thread); }

Frame* own_top_frame() {
  PyThreadState* unknown = nullptr;
  return inlined::own_top_frame(unknown);
}

Frame* caller(Frame* frame) { return inlined::skip_shims(frame->previous); }
const void* instruction(Frame* frame) { return inlined::instruction(frame); }

int line(Frame* frame) {
  PyCodeObject* running = code(frame);
  const auto offset = static_cast<const char*>(instruction(frame)) - running->co_code_adaptive;
  return std::max(0, PyCode_Addr2Line(running, static_cast<int>(offset)));
}

PyCodeObject* code(Frame* frame) { return inlined::code(frame); }

PyObject* function(Frame* frame) {
#if PY_MINOR_VERSION >= 12
  return owned(frame->f_funcobj);
#else
  return reinterpret_cast<PyObject*>(frame->f_func);
#endif
}

bool is_constructor_shim(PyCodeObject* code) {
  return PY_MINOR_VERSION >= 13 && utf8(code->co_filename) == "__init__";
}

PyObject* globals(Frame* frame) {
#if PY_MINOR_VERSION >= 13
  if (pointee(frame->f_funcobj) == Py_None) return nullptr;  // a shim's field is not initialised
#endif
  return frame->f_globals;
}

PyObject* locals_dict(Frame* frame) { return frame->f_locals; }
PyObject* frame_object(Frame* frame) { return reinterpret_cast<PyObject*>(frame->frame_obj); }

PyObject* owned_local(Frame* frame, int index) {
  const int top = slots_in_use(frame);  // 0 once the frame is cleared
  return top < 0 || index < top ? owned(frame->localsplus[index]) : nullptr;
}

bool is_free_variable(PyCodeObject* code, int index) {
  return _PyLocals_GetKind(code->co_localspluskinds, index) & CO_FAST_FREE;
}

ValueStack value_stack(Frame* frame) {
  const int base = code(frame)->co_nlocalsplus;
  const int top = slots_in_use(frame);
  ValueStack stack{{}, top >= 0};
  for (int at = base; at < (top >= 0 ? top : base + code(frame)->co_stacksize); ++at)
    if (PyObject* value = owned(frame->localsplus[at])) stack.slots.push_back(value);
  return stack;
}

Frame* frame_inside(PyObject* object) {
  if (PyFrame_Check(object)) return reinterpret_cast<PyFrameObject*>(object)->f_frame;
  if (!PyGen_CheckExact(object) && !PyCoro_CheckExact(object) && !PyAsyncGen_CheckExact(object))
    return nullptr;
  auto* generator = reinterpret_cast<PyGenObject*>(object);  // the three share one layout
  if (generator->gi_frame_state > FRAME_EXECUTING) return nullptr;
  return reinterpret_cast<Frame*>(&generator->gi_iframe);
}

void StackWalk::advance(int frames, const void* module_call) {
  inlined::advance(*this, frames, module_call);
}

std::vector<std::pair<PyObject*, PyObject*>> inline_attributes(PyObject* object) {
  std::vector<std::pair<PyObject*, PyObject*>> found;
  PyObject** values = inline_values(object);
  if (!values) return found;
  PyDictKeysObject* keys = reinterpret_cast<PyHeapTypeObject*>(Py_TYPE(object))->ht_cached_keys;
  for (Py_ssize_t at = 0; at < keys->dk_nentries; ++at)
    if (values[at]) found.emplace_back(DK_UNICODE_ENTRIES(keys)[at].me_key, values[at]);
  return found;
}

PyObject* existing_dict(PyObject* object) {
  if (PyType_Check(object)) return reinterpret_cast<PyTypeObject*>(object)->tp_dict;
  PyTypeObject* type = Py_TYPE(object);
  if (type->tp_flags & Py_TPFLAGS_MANAGED_DICT) {
    const uintptr_t word = preheader(object, 3);
    return word & 1 ? nullptr : reinterpret_cast<PyObject*>(word);
  }
  PyObject** dict = _PyObject_GetDictPtr(object);  // would make a dict only if it were managed
  return dict ? *dict : nullptr;
}

PyObject* attribute(PyObject* object, const char* name) {
  if (!object) return nullptr;
  PyObject* found = nullptr;
  const auto check = [&](PyObject* key, PyObject* value) {
    if (PyUnicode_Check(key) && !PyUnicode_CompareWithASCIIString(key, name)) found = value;
  };
  for (const auto& [key, value] : inline_attributes(object)) check(key, value);
  for_each_entry(existing_dict(object), check);
  for (const PyMemberDef* slot = Py_TYPE(object)->tp_members; slot && slot->name; ++slot)
    if (slot->type == T_OBJECT_EX && std::string_view(slot->name) == name)
      found = *reinterpret_cast<PyObject**>(address_of(object) + slot->offset);
  return found;
}

PyObject* global(const char* module, const char* name) {
  return attribute(PyDict_GetItemString(PyImport_GetModuleDict(), module), name);
}

bool is_lazy_import([[maybe_unused]] PyObject* object) {
#if PY_MINOR_VERSION >= 15
  return PyLazyImport_CheckExact(object);
#else
  return false;
#endif
}

std::string module_file(PyObject* globals) {
  if (!PyDict_Check(globals)) return "";
  PyObject* file = PyDict_GetItemString(globals, "__file__");
  // Python deletes a script's __file__ before exit handlers run.
  if (!file) file = attribute(PyDict_GetItemString(globals, "__loader__"), "path");
  return file && PyUnicode_Check(file) ? utf8(file) : "";
}

void for_each_tracked(bool frozen, const std::function<void(PyObject*)>& visit) {
  auto& collector = PyInterpreterState_Get()->gc;
  for (PyGC_Head* head :
       frozen ? std::vector{&collector.permanent_generation.head} : generations(collector))
    for (PyGC_Head* link = _PyGCHead_NEXT(head); link != head; link = _PyGCHead_NEXT(link))
      visit(reinterpret_cast<PyObject*>(link + 1));
}

std::string utf8(PyObject* text) {
  const Py_ssize_t length = PyUnicode_GET_LENGTH(text);
  if (PyUnicode_IS_ASCII(text))
    return {static_cast<const char*>(PyUnicode_DATA(text)), static_cast<size_t>(length)};
  // By hand, because CPython's encoders need the GIL.
  std::string bytes;
  for (Py_ssize_t at = 0; at < length; ++at) {
    const Py_UCS4 point = PyUnicode_READ_CHAR(text, at);
    int tail = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    constexpr unsigned char kLead[] = {0, 0xC0, 0xE0, 0xF0};
    bytes += static_cast<char>(kLead[tail] | point >> 6 * tail);
    while (tail--) bytes += static_cast<char>(0x80 | (point >> 6 * tail & 0x3F));
  }
  return bytes;
}

}  // namespace graphtrace::python
