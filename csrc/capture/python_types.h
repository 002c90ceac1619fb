#pragma once

#include <Python.h>

#include <vector>

#include "capture/heap.h"

namespace graphtrace {

// The classes that the walk treats specially, handed over by Python.
struct KnownClasses {
  PyTypeObject *tensor, *parameter, *storage, *context, *module, *array, *deque, *lru_cache,
      *thread_local_, *optimizer, *saved_tensor, *queue, *profiler;
  PyTypeObject* work;  // of a collective; null where torch has no distributed package
  std::vector<PyTypeObject*> script_handles;  // pybind11 classes around one ivalue::Object pointer
};
inline auto& known_classes = *new KnownClasses;

enum class Species : uint8_t {
  kLeaf,  // holds no references that we could follow
  kPlain,
  kText,
  kBytes,  // which a tensor may borrow
  kArray,
  kTensor,
  kStorage,
  kContext,
  kNodeWrapper,
  kScriptHandle,
  kSavedTensor,
  kWork,
};

struct TypeFacts {
  Species species;
  uint8_t flags;
  int32_t name;
};

class PythonTypes {
 public:
  PythonTypes(const KnownClasses& classes, Heap& heap) : classes(classes), heap_(heap) {}

  TypeFacts of(PyObject* object) {
    const TypeFacts* known = facts_.find(address_of(Py_TYPE(object)));
    return known ? *known : facts_[address_of(Py_TYPE(object))] = examine(object);
  }

  const KnownClasses& classes;

 private:
  TypeFacts examine(PyObject* object);

  Heap& heap_;
  HashMap<TypeFacts> facts_;
};

// Strings, numbers, and small containers of nothing else, which are most of a heap.
bool holds_nothing(PyObject* object);

// Borrowed references to what the collector tracks, less what holds nothing.
std::vector<PyObject*> tracked_objects();

std::vector<PyObject*> instances(const std::vector<PyObject*>& objects, PyTypeObject* base);

// Through the base class's own descriptor, so that a subclass's code does not run. 0 for None.
int64_t integer_field(PyTypeObject* base, void* object, std::string_view name);

// tp_traverse with a lambda.
template <class Visit>
void traverse(PyTypeObject* type, PyObject* object, Visit visit) {
  if (!type->tp_traverse) return;
  const visitproc call = [](PyObject* target, void* visitor) {
    (*static_cast<Visit*>(visitor))(target);
    return 0;
  };
  type->tp_traverse(object, call, &visit);
}

}  // namespace graphtrace
