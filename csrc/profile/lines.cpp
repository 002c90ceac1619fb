#include "profile/lines.h"

#include <frameobject.h>

#include "compat/python.h"
#include "support/authors.h"
#include "support/hash_map.h"
#include "trace/event_log.h"
#include "trace/listener.h"

namespace graphtrace::lines {
namespace {

constexpr int kQuietRuns = 16;  // of a line with no allocation, after which it is passed over
constexpr size_t kMostLines = 1 << 20;

PyObject *on_line = nullptr, *set_evaluator = nullptr;
PyThreadState* followed = nullptr;
auto& users_files = *new HashMap<bool>;  // by name objects, which are kept alive
auto& quiet_runs = *new HashMap<int>;
uint64_t last_line = 1, clock_at_line = 0, clock_at_call = 0;

int call(PyObject* frame) {
  if (!on_line) return 0;
  PyObject* called = Py_NewRef(on_line);
  PyObject* evaluator = PyObject_CallOneArg(set_evaluator, Py_None);
  PyObject* result = evaluator ? PyObject_CallOneArg(called, frame) : nullptr;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (evaluator) Py_XDECREF(PyObject_CallOneArg(set_evaluator, evaluator));
  PyErr_Restore(type, value, traceback);
  Py_XDECREF(evaluator);
  Py_XDECREF(result);
  Py_DECREF(called);
  return result ? 0 : -1;
}

bool is_users(const PyCodeObject* code) {
  if (const bool* known = users_files.find(address_of(code->co_filename))) return *known;
  const std::string file = python::utf8(code->co_filename);
  return users_files[address_of(Py_NewRef(code->co_filename))] = author_of(file) == Author::kUser;
}

int trace(PyObject*, PyFrameObject* frame, int event, PyObject*) {
  auto* object = reinterpret_cast<PyObject*>(frame);
  const PyCodeObject* code = python::code(python::frame_inside(object));
  if (!is_users(code)) {
    static PyObject* const wants_lines = PyUnicode_InternFromString("f_trace_lines");
    return event == PyTrace_CALL ? PyObject_SetAttr(object, wants_lines, Py_False) : 0;
  }
  if (event != PyTrace_LINE && event != PyTrace_RETURN) return 0;
  const uint64_t clock = tracer::counters().clock;
  if (event == PyTrace_RETURN)
    return std::exchange(clock_at_call, clock) == clock ? 0 : call(Py_None);
  if (quiet_runs.size() > kMostLines) quiet_runs = {};
  int& runs = quiet_runs[last_line];
  runs = std::exchange(clock_at_line, clock) == clock ? std::min(runs + 1, kQuietRuns) : 0;
  last_line = mix(address_of(code), PyFrame_GetLineNumber(frame)) | 1;
  return quiet_runs[last_line] == kQuietRuns ? 0 : call(object);
}

// The error is from one of the job's signal handlers, and backward has no way to pass it on.
void raise_soon() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  const auto raise = [](void* pending) {
    auto* error = static_cast<PyObject*>(pending);
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error)), error);
    Py_DECREF(error);
    return -1;
  };
  Py_AddPendingCall(raise, value);
}

void on_large_release() {
  const PyGILState_STATE gil = PyGILState_Ensure();
  if (PyFrameObject* frame = followed ? PyThreadState_GetFrame(followed) : nullptr) {
    if (call(reinterpret_cast<PyObject*>(frame))) raise_soon();
    Py_DECREF(frame);
  }
  PyGILState_Release(gil);
}

}  // namespace

void follow(PyObject* listener, PyObject* set_eval_frame, bool with_lines) {
  Py_XSETREF(on_line, Py_NewRef(listener));
  Py_XSETREF(set_evaluator, Py_NewRef(set_eval_frame));
  event_log::on_full = [] { Py_AddPendingCall([](void*) { return call(Py_None); }, nullptr); };
  if (!with_lines) return;
  quiet_runs = {};
  followed = PyThreadState_Get();
  listener::on_large_release = on_large_release;
  PyEval_SetTrace(trace, nullptr);
}

void stop() {
  if (followed == PyThreadState_Get() && followed->c_tracefunc == trace)
    PyEval_SetTrace(nullptr, nullptr);
  followed = nullptr;
  listener::on_large_release = nullptr;
  Py_CLEAR(on_line);
}

}  // namespace graphtrace::lines
