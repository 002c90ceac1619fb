#include "capture/circumstances.h"

#include <algorithm>

#include "compat/python.h"

namespace graphtrace {
namespace {

using python::attribute;

struct Bound {
  const void* address;
  int64_t items;
};

int64_t positive(PyObject* number) {
  int overflow = 0;
  if (!number || !PyLong_CheckExact(number)) return 0;
  return std::max<int64_t>(0, PyLong_AsLongLongAndOverflow(number, &overflow));
}

// lru_cache keeps its maxsize in the closure of cache_parameters().
int64_t cache_bound(PyObject* cache) {
  PyObject* parameters = attribute(cache, "cache_parameters");
  PyObject* cells =
      parameters && PyFunction_Check(parameters) ? PyFunction_GET_CLOSURE(parameters) : nullptr;
  return cells && Py_SIZE(cells) ? positive(PyCell_GET(PyTuple_GET_ITEM(cells, 0))) : 0;
}

std::vector<Bound> bounds(std::span<const Vertex> vertices, const KnownClasses& classes) {
  std::vector<Bound> found;
  for (const Vertex& vertex : vertices) {
    auto* object = static_cast<PyObject*>(vertex.object);
    if (vertex.kind != Kind::kObject || !object) continue;
    Bound bound{object, 0};
    if (PyObject_TypeCheck(object, classes.deque))
      bound.items = integer_field(classes.deque, object, "maxlen");
    else if (PyObject_TypeCheck(object, classes.queue))
      bound = {attribute(object, "queue"), positive(attribute(object, "maxsize"))};
    else if (Py_IS_TYPE(object, classes.lru_cache))
      bound.items = cache_bound(object);
    if (bound.items > 0) found.push_back(bound);
  }
  return found;
}

bool records_shapes(PyObject* profiler) {
  return attribute(profiler, "entered") == Py_True &&
         attribute(profiler, "kineto_results") == Py_None &&
         attribute(profiler, "record_shapes") == Py_True;
}

void write_user_modules(Wire& wire) {
  std::vector<std::string> names, files;
  python::for_each_entry(PyImport_GetModuleDict(), [&](PyObject* name, PyObject* module) {
    if (!PyModule_Check(module) || !PyUnicode_Check(name)) return;
    const std::string path = python::module_file(PyModule_GetDict(module));
    if (!path.starts_with('/') || !path.ends_with(".py") || author_of(path) != Author::kUser)
      return;
    names.push_back(python::utf8(name));
    files.push_back(path);
  });
  wire.texts("files.module", names).texts("files.path", files);
}

// A notebook's cells are on no disk. linecache has them, with no modification time.
void write_cells(Wire& wire) {
  std::vector<std::string> files, texts;
  python::for_each_entry(
      python::global("linecache", "cache"), [&](PyObject* file, PyObject* entry) {
        if (!PyUnicode_Check(file) || !PyTuple_Check(entry) || Py_SIZE(entry) != 4) return;
        PyObject* lines = PyTuple_GET_ITEM(entry, 2);
        if (PyTuple_GET_ITEM(entry, 1) != Py_None || !PyList_Check(lines) ||
            author_of(python::utf8(file)) != Author::kUser)
          return;
        files.push_back(python::utf8(file));
        texts.emplace_back();
        for (Py_ssize_t at = 0; at < Py_SIZE(lines); ++at)
          if (PyObject* line = PyList_GET_ITEM(lines, at); PyUnicode_Check(line))
            texts.back() += python::utf8(line);
      });
  wire.texts("cells.file", files).texts("cells.text", texts);
}

// IPython's execution count for each cell's file.
void write_cell_numbers(Wire& wire) {
  PyObject* shell_class = python::global("IPython.core.interactiveshell", "InteractiveShell");
  PyObject* shell = attribute(shell_class, "_instance");
  struct Row {
    int64_t number;
  };
  std::vector<Row> rows;
  std::vector<std::string> files;
  python::for_each_entry(attribute(attribute(shell, "compile"), "_filename_map"),
                         [&](PyObject* file, PyObject* number) {
                           if (!PyUnicode_Check(file)) return;
                           files.push_back(python::utf8(file));
                           rows.push_back({positive(number)});
                         });
  wire.texts("inputs.file", files).table("inputs", rows)("number", &Row::number);
  wire.number("in_ipython", shell && shell != Py_None);
}

}  // namespace

void write_bounds(Wire& wire, std::string_view name, std::span<const Vertex> vertices,
                  const KnownClasses& classes) {
  const std::vector<Bound> found = bounds(vertices, classes);
  wire.table(name, found)("address", &Bound::address)("items", &Bound::items);
}

void write_circumstances(Wire& wire, const KnownClasses& classes,
                         const std::vector<PyObject*>& objects) {
  wire.number("gc_enabled", PyGC_IsEnabled() != 0);
  wire.number("profiler_records_shapes",
              std::ranges::any_of(instances(objects, classes.profiler), records_shapes));
  write_user_modules(wire);
  write_cells(wire);
  write_cell_numbers(wire);
}

}  // namespace graphtrace
