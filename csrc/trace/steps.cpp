#include "trace/steps.h"

#include <structmember.h>

#include <unordered_map>
#include <utility>

#include "support/hash_map.h"
#include "trace/listener.h"

namespace graphtrace::steps {
namespace {

// One optimizer, the leader, marks the steps, and only once for each backward pass: a step may call
// several optimizers, or one for each group of parameters.
class Optimizers {
 public:
  // How many steps this call ends.
  int on_call(uint64_t optimizer, uint64_t backwards) {
    if (!leader_) leader_ = optimizer;
    return optimizer == leader_ ? on_leader(backwards) : on_other(optimizer, backwards);
  }

 private:
  // Past this many calls with no backward pass, the job gets its gradients in some other way.
  static constexpr int kMostCallsInAStep = 32;
  static constexpr size_t kMostOthers = 1 << 14;

  int on_leader(uint64_t backwards) {
    others_.clear();
    if (std::exchange(backwards_, backwards) != backwards || !backwards) {
      calls_without_backward_ = 0;
      return 1;
    }
    if (calls_without_backward_ == kMostCallsInAStep) return 1;
    return ++calls_without_backward_ == kMostCallsInAStep ? kMostCallsInAStep : 0;
  }

  // An optimizer that takes two steps while the leader takes none has replaced it.
  int on_other(uint64_t optimizer, uint64_t backwards) {
    if (others_.size() > kMostOthers) others_.clear();
    const auto [earlier, is_first] = others_.try_emplace(optimizer, backwards);
    const bool was_in_leaders_step = backwards && earlier->second == backwards_;
    if (is_first || (backwards && earlier->second == backwards)) return 0;
    leader_ = optimizer;
    return on_leader(backwards) + !was_in_leaders_step;
  }

  uint64_t leader_ = 0, backwards_ = 0;
  int calls_without_backward_ = 0;
  std::unordered_map<uint64_t, uint64_t> others_;  // the backward passes at their last call
};

auto& optimizers = *new Optimizers;
bool counts_optimizers = false;
PyObject* step_listener = nullptr;

struct Hook {
  PyObject ob_base;
  PyObject* dict;  // Dynamo expects an ordinary instance; it stays empty
};

[[gnu::hot]] bool after_optimizer_step(PyObject* optimizer) {
  if (!counts_optimizers) return true;
  for (int ended = optimizers.on_call(address_of(optimizer), tracer::backward_passes()); ended--;)
    if (!mark()) return false;
  return true;
}

[[gnu::hot]] PyObject* call_hook(PyObject*, PyObject* arguments, PyObject*) {
  if (!PyTuple_GET_SIZE(arguments)) return PyErr_Format(PyExc_TypeError, "expected an optimizer");
  return after_optimizer_step(PyTuple_GET_ITEM(arguments, 0)) ? Py_NewRef(Py_None) : nullptr;
}

// Compiled code replays the assignment once its graph has run.
int assign_to_hook(PyObject*, PyObject*, PyObject* optimizer) {
  return after_optimizer_step(optimizer) ? 0 : -1;
}

}  // namespace

PyObject* optimizer_hook(PyObject* traced_call) {
  static PyMemberDef members[] = {
      {"__dictoffset__", T_PYSSIZET, offsetof(Hook, dict), READONLY, nullptr}, {}};
  static PyGetSetDef fields[] = {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr},
                                 {}};
  static PyType_Slot slots[] = {{Py_tp_members, members}, {Py_tp_getset, fields}, {}};
  static PyType_Spec spec{"graphtrace.StepHook", sizeof(Hook), 0, Py_TPFLAGS_DEFAULT, slots};
  static PyObject* const type = PyType_FromSpec(&spec);
  if (!type || PyObject_SetAttrString(type, "__call__", traced_call)) return nullptr;
  // The interpreter goes by these slots, and Dynamo by the class's dict.
  reinterpret_cast<PyTypeObject*>(type)->tp_call = call_hook;
  reinterpret_cast<PyTypeObject*>(type)->tp_setattro = assign_to_hook;
  return PyObject_CallNoArgs(type);
}

void count_optimizers(bool enabled) {
  counts_optimizers = enabled;
  optimizers = {};
}

void listen(PyObject* listener) {
  Py_XSETREF(step_listener, listener == Py_None ? nullptr : Py_NewRef(listener));
}

[[gnu::hot]] bool mark() {
  const int64_t step = tracer::step().step;
  if (listener::on_step) listener::on_step(step);
  if (!step_listener) return true;
  PyObject* called = Py_NewRef(step_listener);
  PyObject* result = PyObject_CallFunction(called, "L", static_cast<long long>(step));
  Py_DECREF(called);
  Py_XDECREF(result);
  return result;
}

}  // namespace graphtrace::steps
