// The C++ side of the walk, behind an interface so that only one file pays for torch's headers.
#pragma once

#include <memory>

#include "capture/python_types.h"

namespace graphtrace {

class PythonObjects;

// A tensor, storage or node and the Python object that it keeps alive are one vertex: neither can
// die without the other.
class TorchObjects {
 public:
  virtual ~TorchObjects() = default;

  virtual void add_roots() = 0;

  // The vertex that `wrapper` is part of, or kNone if it is a vertex of its own.
  virtual Id wrapped_by(PyObject* wrapper, Species species) = 0;

  // torch's own base class of a wrapper, or null.
  virtual PyTypeObject* native_type(PyObject* wrapper, Species species) = 0;

  virtual void expand_wrapper(Id id, PyObject* wrapper, Species species) = 0;
  virtual void expand(Id id) = 0;

  // Once every other reference has been counted.
  virtual void finish() = 0;
};

std::unique_ptr<TorchObjects> make_torch_objects(PythonObjects& python);

// Learns to tell a slice of a storage, which is what safetensors and torch.load(mmap=True) make.
void learn_storage_slices(PyObject* whole, PyObject* slice);

bool is_node_wrapper(PyObject* object);

// The address of a tensor's memory, or null.
const void* tensor_data(PyObject* tensor);

}  // namespace graphtrace
