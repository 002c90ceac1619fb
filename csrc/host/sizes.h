// The host memory of single Python objects. Runs no Python code, and no __sizeof__ but CPython's.
#pragma once

#include <span>

#include "capture/python_objects.h"
#include "host/kernel.h"

namespace graphtrace::host {

// Mirrored by graphtrace.snapshots.schema.HostSizes.
enum Cause : uint8_t { kObjects, kArrays, kFigures, kMapped, kShared, kCauses };

struct Size {
  int64_t data = 0;       // resident bytes of a buffer, which belong to `cause`
  int64_t untouched = 0;  // the rest of that buffer
  float objects = 0;      // the object, and its share of each referent that is no vertex
  float shared = 0;       // the part of `objects` that something else refers to
  uint32_t count = 0;     // of those objects
  Cause cause = kArrays;
  bool is_class = false, is_figure = false;
};

class Sizes {
 public:
  // Before the walk, which it follows.
  Sizes(PythonObjects& python, std::span<const kernel::Mapping> mappings);

  // Once it is known which buffers are counted as tensors'.
  void add_buffers();

  LargeVector<Size> of;  // by vertex

  // How many items a list, tuple, dict, set, deque or cache has, or -1.
  int64_t items(PyObject* object);

  bool is_dataset(PyObject* object) { return facts(object).shape == Shape::kDataset; }

 private:
  enum class Shape : uint8_t { kPlain, kDeque, kBuffer, kMap, kImage, kCanvas, kFigure, kDataset };
  struct Facts {
    Shape shape = Shape::kPlain;
    PyTypeObject* base = nullptr;  // that has the shape
    PyCFunction size_of = nullptr;
  };

  Facts facts(PyObject* object);
  void note(Id id, PyObject* object, std::span<PyObject* const> leaves);
  // Nothing unless the range is in a mapped file.
  Size of_mapped(uint64_t address, int64_t size, bool with_shared_memory) const;
  int64_t shallow(PyObject* object);
  void add_leaf(Size& size, PyObject* leaf, float share, bool is_shared);
  void add_buffer(Size& size, PyObject* object);

  PythonObjects& python_;
  std::span<const kernel::Mapping> mappings_;
  HashMap<Facts> facts_;
  std::vector<Id> with_buffers_;
};

}  // namespace graphtrace::host
