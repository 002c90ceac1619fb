#include "host/sizes.h"

#include <algorithm>

namespace graphtrace::host {
namespace {

constexpr int64_t kSmallestPaged = 64 << 10;  // smaller buffers count as wholly resident
constexpr int64_t kAlignment = 16, kCollectorHeader = 16;
constexpr int64_t kInlineValues = 64;  // roughly, of an instance that has no dict yet
constexpr Py_ssize_t kMostNames = 64;
constexpr std::string_view kKnowTheirSize[] = {"str",
                                               "int",
                                               "list",
                                               "dict",
                                               "set",
                                               "frozenset",
                                               "array.array",
                                               "_io.BytesIO",
                                               "_io.StringIO",
                                               "collections.deque",
                                               "collections.OrderedDict"};

int64_t integer(PyObject* number) {
  int overflow = 0;
  if (!number || !PyLong_CheckExact(number)) return 0;
  return std::max<int64_t>(0, PyLong_AsLongLongAndOverflow(number, &overflow));
}

bool is_class(PyTypeObject* type, std::string_view module, std::string_view name) {
  if (!(type->tp_flags & Py_TPFLAGS_HEAPTYPE) || type->tp_name != name) return false;
  PyObject* own = PyDict_GetItemString(type->tp_dict, "__module__");
  return own && PyUnicode_Check(own) && python::utf8(own) == module;
}

// Pillow keeps one byte a pixel for these modes, and four for the others.
int64_t image_bytes(PyObject* image) {
  PyObject *size = python::attribute(image, "_size"), *mode = python::attribute(image, "_mode");
  PyObject* core = python::attribute(image, "_im");
  if (!core) core = python::attribute(image, "im");
  const bool is_loaded = core && std::string_view(Py_TYPE(core)->tp_name).ends_with("ImagingCore");
  if (!is_loaded || !size || !PyTuple_Check(size) || Py_SIZE(size) != 2) return 0;
  const std::string name = mode && PyUnicode_Check(mode) ? python::utf8(mode) : "";
  const int64_t pixels = integer(PyTuple_GET_ITEM(size, 0)) * integer(PyTuple_GET_ITEM(size, 1));
  return pixels * (name == "1" || name == "L" || name == "P" ? 1 : 4);
}

bool has_only_text_keys(PyObject* dict) {
  int referents = 0;
  traverse(&PyDict_Type, dict, [&](PyObject*) { ++referents; });
  return referents == PyDict_GET_SIZE(dict);
}

// Newer releases of BytesIO refer to their bytes object, which is then counted for itself.
bool shows_its_bytes(PyTypeObject* base, PyObject* buffer) {
  bool found = false;
  traverse(base, buffer, [&](PyObject* each) { found |= PyBytes_CheckExact(each); });
  return found;
}

void add_pages(Size& size, const void* address, int64_t bytes) {
  size.data = bytes < kSmallestPaged ? bytes : kernel::resident_bytes(address, bytes);
  size.untouched = bytes - size.data;
}

}  // namespace

Sizes::Facts Sizes::facts(PyObject* object) {
  if (const Facts* known = facts_.find(address_of(Py_TYPE(object)))) return *known;
  Facts found;
  for (PyTypeObject* type = Py_TYPE(object); type; type = type->tp_base) {
    const std::string_view name = type->tp_name;
    if (!found.size_of && std::ranges::count(kKnowTheirSize, name))
      for (const PyMethodDef* method = type->tp_methods; method && method->ml_name; ++method)
        if (method->ml_name == std::string_view("__sizeof__") && method->ml_flags == METH_NOARGS)
          found.size_of = method->ml_meth;
    const Shape shape = type == python_.types.classes.deque              ? Shape::kDeque
                        : name == "array.array" || name == "_io.BytesIO" ? Shape::kBuffer
                        : name == "mmap.mmap" && type->tp_as_buffer      ? Shape::kMap
                        : is_class(type, "PIL.Image", "Image")           ? Shape::kImage
                        : is_class(type, "matplotlib.backends.backend_agg", "RendererAgg")
                            ? Shape::kCanvas
                        : is_class(type, "matplotlib.figure", "Figure") ||
                                is_class(type, "matplotlib.backend_bases", "FigureManagerBase")
                            ? Shape::kFigure
                        : is_class(type, "torch.utils.data.dataset", "Dataset") ? Shape::kDataset
                                                                                : Shape::kPlain;
    if (shape != Shape::kPlain) found.shape = shape, found.base = type;
  }
  return facts_[address_of(Py_TYPE(object))] = found;
}

int64_t Sizes::shallow(PyObject* object) {
  const auto aligned = [](int64_t size) { return (size + kAlignment - 1) & -kAlignment; };
  PyTypeObject* type = Py_TYPE(object);
  int64_t bytes = type->tp_basicsize;
  if (PyUnicode_CheckExact(object) && PyUnicode_IS_COMPACT_ASCII(object)) {
    bytes = static_cast<int64_t>(sizeof(PyASCIIObject)) + PyUnicode_GET_LENGTH(object) + 1;
  } else if (PyList_Check(object)) {  // its items are a block of their own
    bytes += aligned(reinterpret_cast<PyListObject*>(object)->allocated * int64_t{sizeof(void*)});
  } else if (PyTuple_Check(object) || PyCode_Check(object)) {
    bytes += type->tp_itemsize * Py_SIZE(object);
  } else if (const PyCFunction size_of = type == &PyFloat_Type || type == &PyFunction_Type
                                             ? nullptr
                                             : facts(object).size_of) {
    const bool collecting = PyGC_Disable();  // it may allocate
    PyObject* answer = size_of(object, nullptr);
    if (collecting) PyGC_Enable();
    bytes = integer(answer);
    answer ? Py_DECREF(answer) : PyErr_Clear();
  }
  bytes += PyType_IS_GC(type) ? kCollectorHeader : 0;
  return aligned(bytes);
}

// Each reference to a leaf answers for an equal share, so no table of leaves is needed.
void Sizes::add_leaf(Size& size, PyObject* leaf, float share, bool is_shared) {
  constexpr Py_ssize_t kEverywhere = 1 << 12;
  const Py_ssize_t references = leaf ? Py_REFCNT(leaf) : 0;
  if (references <= 0 || references > kEverywhere) return;
  share /= static_cast<float>(references);
  is_shared |= references > 1;
  const bool is_bytes = PyBytes_CheckExact(leaf) || PyByteArray_CheckExact(leaf);
  const float bytes = share * static_cast<float>(shallow(leaf) + (is_bytes ? Py_SIZE(leaf) : 0));
  size.objects += bytes;
  size.shared += is_shared ? bytes : 0;
  size.count += !is_shared;
  // Such a container is a leaf only if it holds nothing, since one that is dying has no references.
  if (PyList_CheckExact(leaf) || PyTuple_CheckExact(leaf)) {
    for (PyObject* item : std::span(PySequence_Fast_ITEMS(leaf), Py_SIZE(leaf)))
      add_leaf(size, item, share, is_shared);
  } else if (PyDict_CheckExact(leaf)) {
    python::for_each_entry(leaf, [&](PyObject* key, PyObject* value) {
      add_leaf(size, key, share, is_shared);
      add_leaf(size, value, share, is_shared);
    });
  }
}

Sizes::Sizes(PythonObjects& python, std::span<const kernel::Mapping> mappings)
    : python_(python), mappings_(mappings) {
  python.on_expanded = [this](auto... arguments) { note(arguments...); };
}

void Sizes::note(Id id, PyObject* object, std::span<PyObject* const> leaves) {
  if (id >= of.size()) of.resize(python_.heap.vertices.size());
  Size &size = of[id], leaf;
  const auto [shape, base, size_of] = facts(object);
  const bool is_shell = shape == Shape::kBuffer && shows_its_bytes(base, object);
  // A float would stop growing.
  double bytes = static_cast<double>(is_shell ? base->tp_basicsize : shallow(object)), shared = 0;
  const auto add = [&](PyObject* each) {
    add_leaf(leaf, each, 1, false);
    bytes += std::exchange(leaf.objects, 0);
    shared += std::exchange(leaf.shared, 0);
  };
  std::ranges::for_each(leaves, add);
  // tp_traverse skips the keys of a dict that has only strings for keys. Names are shared anyway.
  if (PyDict_CheckExact(object) && PyDict_GET_SIZE(object) > kMostNames &&
      python_.heap.vertices[id].kind != Kind::kNamespace && has_only_text_keys(object))
    python::for_each_entry(object, [&](PyObject* key, PyObject*) { add(key); });
  if (Py_TYPE(object)->tp_flags & Py_TPFLAGS_MANAGED_DICT) bytes += kInlineValues;

  const Species species = python_.types.of(object).species;
  if (shape == Shape::kBuffer && !is_shell)
    size.data = static_cast<int64_t>(std::exchange(bytes, 0));
  if (species == Species::kArray || species == Species::kBytes || shape == Shape::kMap ||
      shape == Shape::kImage || shape == Shape::kCanvas)
    with_buffers_.push_back(id);
  size.objects = static_cast<float>(bytes);
  size.shared = static_cast<float>(shared);
  size.count = leaf.count + 1;
  size.is_class = PyType_Check(object);
  size.is_figure = shape == Shape::kFigure;
}

void Sizes::add_buffers() {
  const Heap& heap = python_.heap;
  of.resize(heap.vertices.size());
  std::vector<bool> is_tensors(of.size());
  for (const BufferRow& buffer : heap.buffers) {
    is_tensors[buffer.vertex] = true;
    if (const Size mapped = of_mapped(buffer.address, buffer.size, false); mapped.cause == kMapped)
      of[buffer.vertex] = mapped;
  }
  for (const Id id : with_buffers_)
    if (!is_tensors[id]) add_buffer(of[id], static_cast<PyObject*>(heap.vertices[id].object));
}

void Sizes::add_buffer(Size& size, PyObject* object) {
  const Facts known = facts(object);
  if (python_.types.of(object).species == Species::kArray) {
    const NumpyArray& array = NumpyArray::of(object);
    // A base that we cannot look into, such as a capsule, is another library's memory.
    const bool is_opaque = array.base && python_.types.of(array.base).species == Species::kLeaf;
    if (array.owns_data() || (is_opaque && Py_REFCNT(array.base) == 1))
      add_pages(size, array.data, integer_field(python_.types.classes.array, object, "nbytes"));
  } else if (PyBytes_CheckExact(object)) {
    add_pages(size, PyBytes_AS_STRING(object), Py_SIZE(object));
  } else if (PyByteArray_CheckExact(object)) {
    add_pages(size, PyByteArray_AS_STRING(object), Py_SIZE(object));
  } else if (known.shape == Shape::kImage) {
    size.data = image_bytes(object);
  } else if (known.shape == Shape::kCanvas) {
    const auto side = [&](const char* name) {
      PyObject* value = python::attribute(object, name);
      return value && PyFloat_Check(value) ? static_cast<int64_t>(PyFloat_AS_DOUBLE(value))
                                           : integer(value);
    };
    size.data = 4 * side("width") * side("height");
    size.cause = kFigures;
  } else if (Py_buffer view; known.shape == Shape::kMap) {
    if (known.base->tp_as_buffer->bf_getbuffer(object, &view, PyBUF_SIMPLE)) return PyErr_Clear();
    size = of_mapped(address_of(view.buf), view.len, /*with_shared_memory=*/true);
    if (size.cause == kArrays) add_pages(size, view.buf, view.len);
    known.base->tp_as_buffer->bf_releasebuffer(object, &view);
    Py_DECREF(view.obj);
  }
}

Size Sizes::of_mapped(uint64_t address, int64_t bytes, bool with_shared_memory) const {
  Size size;
  const uint64_t end = address + bytes;
  auto each = std::ranges::upper_bound(mappings_, address, {}, &kernel::Mapping::end);
  for (; each != mappings_.end() && each->start < end; ++each) {
    if (each->is_shared_memory && !with_shared_memory) return {};
    const uint64_t from = std::max(address, each->start), part = std::min(end, each->end) - from;
    const double share = static_cast<double>(part) / static_cast<double>(each->end - each->start);
    size.cause = each->is_shared_memory ? kShared : kMapped;
    size.data += each->is_shared_memory
                     ? kernel::resident_bytes(reinterpret_cast<void*>(from), part)
                     : static_cast<int64_t>(share * static_cast<double>(each->resident));
    size.untouched = bytes - size.data;
  }
  return size;
}

int64_t Sizes::items(PyObject* object) {
  if (PyList_Check(object) || PyTuple_Check(object)) return Py_SIZE(object);
  if (python::is_any_dict(object)) return PyDict_GET_SIZE(object);
  if (PyAnySet_Check(object)) return PySet_GET_SIZE(object);
  if (facts(object).shape == Shape::kDeque) return Py_SIZE(object);
  if (int64_t referents = 0; Py_IS_TYPE(object, python_.types.classes.lru_cache)) {
    traverse(Py_TYPE(object), object, [&](PyObject*) { ++referents; });
    return referents / 3;  // each entry has a key, a result and a link's type
  }
  const bool is_array = python_.types.of(object).species == Species::kArray;
  return is_array && NumpyArray::of(object).descriptor->kind == 'O' ? NumpyArray::of(object).size()
                                                                    : -1;
}

}  // namespace graphtrace::host
