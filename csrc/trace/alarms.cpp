#include "trace/alarms.h"

#include <frameobject.h>

#include "support/hash_map.h"

namespace graphtrace::alarms {
namespace {

PyObject* listener = nullptr;
std::atomic<bool> pending{false};

// Leaves the thread's exception as it was. The listener handles its own errors, all but Ctrl-C.
template <class... Arguments>
void notify(const char* method, const char* format, Arguments... arguments) {
  if (!listening) return;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  {
    const WithoutDynamo scope;
    PyObject* called = Py_NewRef(listener);
    Py_XDECREF(PyObject_CallMethod(called, method, format, arguments...));
    if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    PyErr_Clear();
    Py_DECREF(called);
  }
  PyErr_Restore(type, value, traceback);
}

// Kept in a frame object's f_trace, which is inert unless a tracer is set. CPython releases the
// frame object before it clears the locals, so this one's death comes just in time.
struct Sentinel {
  PyObject ob_base;
  PyObject* frame_object;  // borrowed: it owns us
  python::Frame* frame;
};

void on_sentinel_death(PyObject* self) {
  const auto& sentinel = *reinterpret_cast<Sentinel*>(self);
  // Otherwise a debugger replaced us, or a traceback took the locals over.
  if (Py_REFCNT(sentinel.frame_object) == 0 &&
      python::frame_inside(sentinel.frame_object) == sentinel.frame && !exiting_frame) {
    exiting_frame = sentinel.frame;
    notify("on_frame_exit", nullptr);
    exiting_frame = nullptr;
  }
  PyTypeObject* type = Py_TYPE(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

PyTypeObject* sentinel_type() {
  const ternaryfunc ignore_event = [](PyObject*, PyObject*, PyObject*) { Py_RETURN_NONE; };
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(on_sentinel_death)},
                                {Py_tp_call, reinterpret_cast<void*>(ignore_event)},
                                {}};
  static PyType_Spec spec{"graphtrace.FrameExit", sizeof(Sentinel), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyObject* type = PyType_FromSpec(&spec);
  return reinterpret_cast<PyTypeObject*>(type);
}

void plant_sentinel(PyObject* frame_object) {
  PyObject* tracer = PyObject_GetAttrString(frame_object, "f_trace");
  if (tracer == Py_None) {
    if (Sentinel* sentinel = PyObject_New(Sentinel, sentinel_type())) {
      sentinel->frame_object = frame_object;
      sentinel->frame = python::frame_inside(frame_object);
      PyObject_SetAttrString(frame_object, "f_trace", &sentinel->ob_base);
      Py_DECREF(sentinel);
    }
  }
  Py_XDECREF(tracer);
}

}  // namespace

WithoutDynamo::~WithoutDynamo() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (callback_) Py_XDECREF(PyObject_CallOneArg(set_eval_frame, callback_));
  Py_XDECREF(callback_);
  PyErr_Restore(type, value, traceback);
}

void listen(PyObject* new_listener, bool pile_ups) {
  rings_for_pile_ups = pile_ups;
  listening = new_listener != Py_None;
  Py_XSETREF(listener, Py_NewRef(new_listener));
}

PileUp take_pile_up() {
  Locked locked(tracer_lock);
  return std::exchange(strongest, {});
}

void ring() {
  const auto deliver = [](void*) {
    pending = false;
    notify("on_pile_up", nullptr);
    return 0;
  };
  if (!pending.exchange(true) && Py_AddPendingCall(deliver, nullptr)) pending = false;
}

void out_of_memory(Device device, int64_t size) noexcept {
  // An OpenMP worker must not want the GIL: the thread that waits for it may hold it.
  if (!listening || !PyGILState_GetThisThreadState()) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  notify("on_out_of_memory", "iL", device, static_cast<long long>(size));
  PyGILState_Release(state);
}

void watch_frame_exit(uint64_t address) {
  PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
  while (frame) {
    auto* object = reinterpret_cast<PyObject*>(frame);
    const bool resumable = python::code(python::frame_inside(object))->co_flags &
                           (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR);
    if (address_of(python::frame_inside(object)) == address && !resumable) plant_sentinel(object);
    frame = PyFrame_GetBack(frame);
    Py_DECREF(object);
  }
}

}  // namespace graphtrace::alarms
