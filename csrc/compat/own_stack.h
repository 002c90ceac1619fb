// The reads of CPython's frames that each allocation makes, inline. A file that includes this is
// compiled with Py_BUILD_CORE.
#pragma once

#include "compat/python.h"

#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x03100000 || defined(Py_GIL_DISABLED)
#error "graphtrace supports CPython 3.11 to 3.15, with the GIL"
#endif

#undef HAVE_STD_ATOMIC  // C's <stdatomic.h> is not C++; the fallback has the same layout
#undef _PyGC_FINALIZED
#include <internal/pycore_code.h>
#include <internal/pycore_frame.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe.h>
#endif

#include <bit>

#include "support/hash_map.h"

namespace graphtrace::python::inlined {

#if PY_MINOR_VERSION >= 14
inline PyObject* pointee(_PyStackRef ref) {
  const bool is_no_object = ref.bits & (Py_INT_TAG & ~Py_TAG_REFCNT);  // an index, or a C pointer
  return is_no_object ? nullptr : reinterpret_cast<PyObject*>(ref.bits & ~uintptr_t{Py_TAG_BITS});
}
#else
inline PyObject* pointee(PyObject* object) { return object; }
#endif

// The interpreter marks each entry from C with a frame that runs no code.
inline Frame* skip_shims(Frame* frame) {
#if PY_MINOR_VERSION >= 12
  while (frame && frame->owner > FRAME_OWNED_BY_FRAME_OBJECT) frame = frame->previous;
#endif
  return frame;
}

inline Frame* top_frame(PyThreadState* thread) {
#if PY_MINOR_VERSION >= 13
  return skip_shims(thread->current_frame);
#else
  return skip_shims(thread->cframe->current_frame);
#endif
}

// `known` keeps the main thread's state, the only one that is never freed.
inline Frame* own_top_frame(PyThreadState*& known) {
  if (known) [[likely]]
    return inlined::top_frame(known);
  PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread && thread->id == 1) known = thread;
  return thread ? inlined::top_frame(thread) : nullptr;
}

inline const void* instruction(Frame* frame) {
#if PY_MINOR_VERSION >= 13
  return frame->instr_ptr;
#else
  return frame->prev_instr;
#endif
}

inline PyCodeObject* code(Frame* frame) {
#if PY_MINOR_VERSION >= 13
  return reinterpret_cast<PyCodeObject*>(pointee(frame->f_executable));
#else
  return frame->f_code;
#endif
}

[[gnu::always_inline]] inline void advance(StackWalk& walk, int frames, const void* module_call) {
  Frame *frame = walk.next, *module_frame = nullptr;
  uint64_t sum = walk.hash;
  int left = frames;
  for (; frame && left; frame = skip_shims(frame->previous), --left) {
    sum = std::rotl((sum ^ address_of(inlined::instruction(frame))) * 0x9E3779B97F4A7C15ull, 29);
    module_frame = (inlined::code(frame) == module_call) & !module_frame ? frame : module_frame;
  }
  if (module_frame && !walk.module) walk.module = pointee(module_frame->localsplus[0]);
  walk.next = frame;
  walk.hash = sum;
  walk.depth += frames - left;
}

}  // namespace graphtrace::python::inlined
