#include "trace/steps.h"

#include "trace/alarms.h"

namespace graphtrace::steps {
namespace {

PyObject *on_step, *on_optimizer;
uintptr_t followed = 0;
int64_t wake_step = 0, heard_floor = 0;

[[gnu::hot]] PyObject* after_optimizer_step(PyObject*, PyObject* arguments, PyObject*) {
  if (!PyTuple_GET_SIZE(arguments)) return PyErr_Format(PyExc_TypeError, "expected an optimizer");
  PyObject* optimizer = PyTuple_GET_ITEM(arguments, 0);
  if (address_of(optimizer) == followed) return mark() ? Py_NewRef(Py_None) : nullptr;
  const alarms::WithoutDynamo scope;
  return PyObject_CallOneArg(on_optimizer, optimizer);
}

}  // namespace

void listen(PyObject* step_listener, PyObject* optimizer_listener) {
  Py_XSETREF(on_step, Py_NewRef(step_listener));
  Py_XSETREF(on_optimizer, Py_NewRef(optimizer_listener));
}

// An instance, since Dynamo warns when it meets a built-in function.
PyObject* optimizer_hook() {
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(after_optimizer_step)}, {}};
  static PyType_Spec spec{"graphtrace.StepHook", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT, slots};
  static PyObject* type = PyType_FromSpec(&spec);
  return PyObject_CallNoArgs(type);
}

void follow_optimizer(uintptr_t address) { followed = address; }

void wake() { wake_step = 0; }

[[gnu::hot]] bool mark() {
  const tracer::Sample sample = tracer::step();
  if (sample.floor <= heard_floor && sample.step < wake_step) return true;
  heard_floor = sample.floor;
  const alarms::WithoutDynamo scope;
  PyObject* next = PyObject_CallFunction(on_step, "LL", static_cast<long long>(sample.step),
                                         static_cast<long long>(sample.floor));
  if (next) wake_step = PyLong_AsLongLong(next);
  Py_XDECREF(next);
  return !PyErr_Occurred();
}

}  // namespace graphtrace::steps
