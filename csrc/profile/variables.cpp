#include "profile/variables.h"

#include "capture/python_objects.h"

namespace graphtrace::variables {
namespace {

constexpr size_t kMostVertices = 1 << 21, kManyVertices = 2000;

struct Freed {
  uint64_t address, owners;
};

bool is_end_observed(PyObject* object) {
  static PyObject* const count_weak_references = python::global("_weakref", "getweakrefcount");
  if (Py_TYPE(object)->tp_finalize) return true;
  PyObject* count = PyObject_CallOneArg(count_weak_references, object);
  const bool has_any = !count || PyObject_IsTrue(count);
  Py_XDECREF(count);
  return has_any;
}

}  // namespace

PyObject* value_of(PyObject* frame_object, PyObject* name) {
  python::Frame* frame = python::frame_inside(frame_object);
  if (!frame || !python::globals(frame)) return nullptr;
  const PyCodeObject* code = python::code(frame);
  if (!(code->co_flags & CO_OPTIMIZED)) return PyDict_GetItem(python::globals(frame), name);
  for (int at = 0; at < code->co_nlocalsplus; ++at)
    if (!PyUnicode_Compare(PyTuple_GET_ITEM(code->co_localsplusnames, at), name))
      return python::owned_local(frame, at);
  return nullptr;
}

std::string freed_by(const std::vector<PyObject*>& values) {
  Heap heap;
  PythonObjects python(heap, {}, nullptr);
  std::vector<uint64_t> owners;
  std::vector<Id> dying;
  uint64_t observed = 0, large = 0;
  size_t edges_seen = 0;
  // A vertex dies after all that refer to it, so its owners are known by then.
  const auto pass_on = [&](uint64_t bits) {
    owners.resize(heap.vertices.size());
    for (; edges_seen < heap.edges.size(); ++edges_seen) {
      Vertex& target = heap.vertices[heap.edges[edges_seen].target];
      owners[heap.edges[edges_seen].target] |= bits;
      if (!target.unseen) dying.push_back(heap.edges[edges_seen].target), target.unseen = -1;
    }
  };
  const Id frame = heap.add(Kind::kFrame, nullptr, 0);
  for (size_t at = 0; at < values.size(); ++at) {
    heap.connect(frame, python.vertex(values[at]), Link::kUnnamed);
    pass_on(1ull << at);
  }
  for (size_t at = 0; at < dying.size() && heap.vertices.size() < kMostVertices; ++at) {
    const Vertex vertex = heap.vertices[dying[at]];
    const uint64_t bits = owners[dying[at]];
    if (vertex.object && vertex.kind != Kind::kStorage &&
        is_end_observed(static_cast<PyObject*>(vertex.object)))
      observed |= bits;
    python.expand(dying[at]);
    pass_on(bits);
    if (heap.edges.size() > kManyVertices) large |= bits;
  }
  if (heap.vertices.size() >= kMostVertices) observed |= large;

  std::vector<Freed> freed;
  for (const Span& span : heap.storages)
    if (span.exclusive) freed.push_back({span.address, owners[span.vertex]});
  if (freed.empty() && !observed && !large) return "";
  Wire wire;
  wire.table("freed", freed)("address", &Freed::address)("owners", &Freed::owners);
  return wire.number("observed", observed).number("large", large).end();
}

}  // namespace graphtrace::variables
