// The Python side of the walk: finds vertices and unnamed edges. Runs no Python code.
#pragma once

#include <memory>

#include "capture/other_threads.h"
#include "capture/python_types.h"
#include "compat/python.h"

namespace graphtrace {

class TorchObjects;

class PythonObjects {
 public:
  PythonObjects(Heap& heap, OtherThreads others, PyObject* subject);
  ~PythonObjects();

  // kNone for null, and for an object that can hold nothing.
  Id vertex(PyObject* object);

  // Adds the roots and `tracked`, then everything that they own.
  void walk(const std::vector<PyObject*>& tracked, const std::vector<python::Frame*>& ended_frames);

  // Adds the edges out of one vertex.
  void expand(Id id);

  // For each object that is not torch's, with those of its referents that are no vertices. They
  // are in the processor's cache then, which a second pass would take as long again to achieve.
  std::function<void(Id, PyObject*, std::span<PyObject* const> leaves)> on_expanded;

  Heap& heap;
  PythonTypes types;
  const OtherThreads others;

 private:
  Id discover(PyObject* object, TypeFacts facts);
  void add_roots();
  void add_frame(python::Frame* frame);
  void mark_namespace(PyObject* dict);
  void expand_object(Id id, PyObject* object);
  void expand_array(Id id, PyObject* array);
  void expand_frame(Id id, python::Frame* frame);
  void claim_temporaries(Id id, python::Frame* frame);

  PyObject* const subject_;
  std::unique_ptr<TorchObjects> torch_;
  HashMap<Id> running_frames_;
  std::vector<PyObject*> referents_, native_referents_, leaves_;
};

// The stable head of NumPy's PyArrayObject and PyArray_Descr.
struct NumpyArray {
  struct Descriptor {
    PyObject ob_base;
    PyTypeObject* scalar_type;
    char kind;
  };

  PyObject ob_base;
  char* data;
  int dimensions;
  Py_ssize_t *shape, *strides;
  PyObject* base;
  Descriptor* descriptor;
  int flags;

  static const NumpyArray& of(const void* object) {
    return *static_cast<const NumpyArray*>(object);
  }
  bool owns_data() const { return flags & 0x4; }
  int64_t size() const {
    int64_t product = 1;
    for (int at = 0; at < dimensions; ++at) product *= shape[at];
    return product;
  }
};

}  // namespace graphtrace
