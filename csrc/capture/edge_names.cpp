// tp_traverse says what an object owns, but not under which name. This reads the object again, and
// labels the edges that it recognises. So a mistake here misnames an edge, but never adds one.
#include "capture/edge_names.h"

#include <structmember.h>

#include <algorithm>
#include <charconv>

namespace graphtrace {
namespace {

// A number past both this and its dict's size is no position, and may identify someone.
constexpr Py_ssize_t kLargestPosition = 1023;

// How a dict's keys read: as keys, as its owner's attributes, or not at all.
enum class Keys : uint8_t {
  kSubscripts,
  kAttributes,
  kMirroredKeys,  // the attributes of a dict, which often repeat its keys
  kModuleAttributes,
  kChildren,
  kThreads,
  kCache
};

std::string string_entry(PyObject* dict, const char* key) {
  PyObject* value = PyDict_Check(dict) ? PyDict_GetItemString(dict, key) : nullptr;
  return value && PyUnicode_Check(value) ? python::utf8(value) : "";
}

std::string module_name(PyObject* globals) {
  const std::string name = string_entry(globals, "__name__");
  if (!name.empty() && !name.ends_with("main__") && name != "<run_path>") return name;
  std::string file = python::module_file(globals);
  if (file.ends_with("/__main__.py")) file.erase(file.rfind('/'));
  file.erase(0, file.rfind('/') + 1);
  return file.empty() || file[0] == '<' ? "main" : file.substr(0, file.rfind('.'));
}

// "train.main()", or with `enclosing`, the function that `code` was defined in.
std::string scope_name(PyObject* globals, PyCodeObject* code, bool enclosing) {
  constexpr std::string_view kLocals = ".<locals>";
  std::string name = python::utf8(code->co_qualname);
  if (enclosing) name.erase(std::min(name.rfind(kLocals), name.size()));
  for (size_t at; (at = name.find(kLocals)) != name.npos;) name.replace(at, kLocals.size(), "()");
  return module_name(globals) + "." + name + "()";
}

class Namer {
 public:
  Namer(PythonObjects& python, const std::vector<bool>& kept, PublicNames& names)
      : heap_(python.heap),
        names_(names),
        classes_(python.types.classes),
        kept_(kept),
        waiting_(kept.size(), kNone),
        keys_(kept.size(), Keys::kSubscripts) {}

  void run() {
    // An owner decides how its dict reads, and a module's dict how `_modules` does.
    std::vector<std::pair<size_t, size_t>> dicts;
    for (size_t first = 0, end; first < heap_.edges.size(); first = end) {
      const Id source = heap_.edges[first].source;
      for (end = first; end < heap_.edges.size() && heap_.edges[end].source == source;) ++end;
      if (!kept_[source]) continue;
      auto* object = static_cast<PyObject*>(heap_.vertices[source].object);
      if (object && (PyDict_CheckExact(object) || PyODict_CheckExact(object)))
        dicts.emplace_back(first, end);
      else
        name_range(first, end);
    }
    std::ranges::stable_partition(dicts, [&](const auto& range) {
      return keys_[heap_.edges[range.first].source] != Keys::kSubscripts;
    });
    for (const auto& [first, end] : dicts) name_range(first, end);
  }

 private:
  void name_range(size_t first, size_t end) {
    first_ = first;
    next_waiting_.assign(end - first, kNone);
    bool any = false;
    for (size_t at = end; at-- > first;) {
      const Edge& edge = heap_.edges[at];
      if (edge.link != Link::kUnnamed || !kept_[edge.target]) continue;
      next_waiting_[at - first] = std::exchange(waiting_[edge.target], static_cast<Id>(at - first));
      any = true;
    }
    const Id source = heap_.edges[first].source;
    Vertex& vertex = heap_.vertices[source];
    auto* object = static_cast<PyObject*>(vertex.object);
    if (vertex.kind == Kind::kFrame)
      name_frame(vertex, static_cast<python::Frame*>(const_cast<void*>(vertex.address)));
    else if (any)
      name_object(source, object);
    for (size_t at = first; any && at < end; ++at)
      if (Edge& edge = heap_.edges[at]; edge.link == Link::kUnnamed) name_leftover(edge, object);
  }

  Edge* claim(PyObject* target) {
    const Id id = target ? heap_.find(target) : kNone;
    if (id == kNone || waiting_[id] == kNone) return nullptr;
    return &heap_.edges[first_ + std::exchange(waiting_[id], next_waiting_[waiting_[id]])];
  }

  void set(Edge* edge, Link link, int32_t label = 0) {
    if (!edge) return;
    const bool to_cell = heap_.vertices[edge->target].kind == Kind::kCell;
    edge->link = to_cell ? Link::kClosure : link;
    edge->label = to_cell ? 0 : label;
  }

  void attribute(PyObject* target, const char* name) {
    if (Edge* edge = claim(target)) set(edge, Link::kAttribute, heap_.text(name));
  }

  void attribute(PyObject* target, PyObject* name) {
    if (Edge* edge = claim(target)) set(edge, Link::kAttribute, heap_.text(python::utf8(name)));
  }

  void content(PyObject* target, Keys keys = Keys::kSubscripts) {
    if (Edge* edge = claim(target)) {
      set(edge, Link::kContent);
      keys_[edge->target] = keys;
    }
  }

  void name_leftover(Edge& edge, PyObject* owner) {
    waiting_[edge.target] = kNone;
    if (!kept_[edge.target]) return;
    if (owner && PyDict_Check(owner)) return set(&edge, Link::kDictKey);  // an OrderedDict's links
    if (owner && (PyAnySet_Check(owner) || Py_IS_TYPE(owner, classes_.lru_cache)))
      return set(&edge, Link::kItem);
    set(&edge, Link::kInner, heap_.vertices[edge.target].type);
  }

  void name_object(Id id, PyObject* object) {
    Vertex& vertex = heap_.vertices[id];
    PyTypeObject* type = Py_TYPE(object);
    const Keys keys = vertex.flags & kModule    ? Keys::kModuleAttributes
                      : vertex.flags & kMapping ? Keys::kMirroredKeys
                                                : Keys::kAttributes;
    if (PyFunction_Check(object))
      name_function(vertex, reinterpret_cast<PyFunctionObject*>(object));
    content(python::existing_dict(object), keys);
    for (const auto& [name, value] : python::inline_attributes(object))
      name_entry(keys, name, value);
    name_members(object);

    if (python::is_any_dict(object)) {
      name_dict(id, object);
    } else if (PyList_Check(object) || PyTuple_Check(object)) {
      name_sequence(object);
    } else if (PyCell_Check(object)) {
      content(PyCell_GET(object));
    } else if (python::Frame* frame = python::frame_inside(object)) {
      name_frame(vertex, frame);
    } else if (PyMethod_Check(object) && PyFunction_Check(PyMethod_GET_FUNCTION(object))) {
      auto* function = reinterpret_cast<PyFunctionObject*>(PyMethod_GET_FUNCTION(object));
      vertex.name = heap_.text(python::utf8(function->func_qualname));
    } else if (PyType_Check(object)) {
      vertex.name = heap_.text(reinterpret_cast<PyTypeObject*>(object)->tp_name);
    } else if (PyExceptionInstance_Check(object)) {
      const auto* error = reinterpret_cast<PyBaseExceptionObject*>(object);
      attribute(error->traceback, "__traceback__");
      attribute(error->cause, "__cause__");
      attribute(error->context, "__context__");
      attribute(error->args, "args");
    } else if (PyTraceBack_Check(object)) {
      attribute(reinterpret_cast<PyObject*>(reinterpret_cast<PyTracebackObject*>(object)->tb_next),
                "tb_next");
    } else if (PyType_IsSubtype(type, classes_.deque)) {
      int32_t position = 0;
      traverse(classes_.deque, object, [&](PyObject* item) {
        if (item != reinterpret_cast<PyObject*>(type)) set(claim(item), Link::kIndex, position++);
      });
    } else if (type == classes_.lru_cache || PyType_IsSubtype(type, classes_.thread_local_)) {
      traverse(type, object, [&](PyObject* part) {
        if (PyDict_CheckExact(part))
          content(part, type == classes_.lru_cache ? Keys::kCache : Keys::kThreads);
      });
    }
    attribute(reinterpret_cast<PyObject*>(type), "__class__");
  }

  // __slots__, and the fields that C types declare, such as a method's __self__.
  void name_members(PyObject* object) {
    for (PyTypeObject* type = Py_TYPE(object); type; type = type->tp_base)
      for (const PyMemberDef* member = type->tp_members; member && member->name; ++member)
        if (member->type == T_OBJECT || member->type == T_OBJECT_EX)
          attribute(*reinterpret_cast<PyObject**>(address_of(object) + member->offset),
                    member->name);
  }

  void name_sequence(PyObject* sequence) {
    static PyObject* const kFields = PyUnicode_InternFromString("_fields");
    const Py_ssize_t size = Py_SIZE(sequence);
    PyObject* fields =
        PyTuple_CheckExact(sequence) ? nullptr : _PyType_Lookup(Py_TYPE(sequence), kFields);
    const bool named = fields && PyTuple_Check(fields) && PyTuple_GET_SIZE(fields) == size;
    for (Py_ssize_t at = 0; at < size; ++at) {
      PyObject** items = PySequence_Fast_ITEMS(sequence);
      heap_.ids.prefetch(address_of(items[std::min(at + 12, size - 1)]));
      PyObject* item = items[at];
      if (named && PyUnicode_Check(PyTuple_GET_ITEM(fields, at)))
        attribute(item, PyTuple_GET_ITEM(fields, at));
      else
        set(claim(item), Link::kIndex, static_cast<int32_t>(at));
    }
  }

  void name_dict(Id id, PyObject* dict) {
    Keys keys = keys_[id];
    if (Vertex& vertex = heap_.vertices[id]; vertex.kind == Kind::kNamespace) {
      keys = Keys::kAttributes;
      const std::string file = python::module_file(dict), name = string_entry(dict, "__name__");
      vertex.name = heap_.text(module_name(dict));
      vertex.author = !file.empty()                                   ? author_of(file)
                      : name == "__main__" || !(vertex.flags & kRoot) ? Author::kUser
                                                                      : Author::kRuntime;
    }
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
      name_entry(keys, key, value, PyDict_GET_SIZE(dict));
      set(claim(key), keys_[id] == Keys::kCache ? Link::kItem : Link::kDictKey);
    }
  }

  void name_entry(Keys keys, PyObject* key, PyObject* value, Py_ssize_t entries = 0) {
    if (keys == Keys::kThreads) return content(value, Keys::kAttributes);
    Edge* edge = claim(value);
    if (!edge) return;
    int overflow = 0;
    if (const long number = PyLong_CheckExact(key) ? PyLong_AsLongAndOverflow(key, &overflow) : -1;
        number >= 0 && number <= std::max(entries, kLargestPosition) && keys != Keys::kCache)
      return set(edge, Link::kIndex, static_cast<int32_t>(number));
    const bool is_data = keys == Keys::kSubscripts || keys == Keys::kMirroredKeys;
    if (!PyUnicode_Check(key) || keys == Keys::kCache || (is_data && !names_.has(key)))
      return set(edge, Link::kItem);

    const std::string name = python::utf8(key);
    int32_t position = 0;
    const char* end = name.data() + name.size();
    if (keys == Keys::kModuleAttributes &&
        (name == "_modules" || name == "_parameters" || name == "_buffers")) {
      set(edge, Link::kContent);
      keys_[edge->target] = Keys::kChildren;
    } else if (keys == Keys::kChildren && !name.empty() &&
               std::from_chars(name.data(), end, position).ptr == end) {
      set(edge, Link::kIndex, position);
    } else if (keys == Keys::kModuleAttributes && name == "_c") {
      set(edge, Link::kContent);  // a ScriptModule's attributes live in there
    } else {
      set(edge, keys == Keys::kSubscripts ? Link::kKey : Link::kAttribute, heap_.text(name));
    }
  }

  void name_cell(PyObject* cell, PyObject* globals, PyCodeObject* code, int index) {
    const Id id = heap_.find(cell);
    const bool is_free = python::is_free_variable(code, index);
    if (id == kNone || !kept_[id]) return;
    // The frame that made a cell knows its scope. A closure only knows its parent, if that: so take
    // the outermost, which also keeps the name the same from capture to capture.
    const std::string scope = scope_name(globals, code, is_free);
    const bool has_parent = python::utf8(code->co_qualname).find("<locals>") != std::string::npos;
    const std::pair rank(!is_free ? 0 : has_parent ? scope.size() : SIZE_MAX, scope);
    const auto [best, is_first] = cell_scopes_.try_emplace(id, rank);
    if (!is_first && best->second <= rank) return;
    best->second = rank;
    const std::string variable = python::utf8(PyTuple_GET_ITEM(code->co_localsplusnames, index));
    heap_.vertices[id].name = heap_.text(scope + "." + variable);
    heap_.vertices[id].author = author_of(python::utf8(code->co_filename));
  }

  void name_function(Vertex& vertex, PyFunctionObject* function) {
    auto* code = reinterpret_cast<PyCodeObject*>(function->func_code);
    vertex.name = heap_.text(python::utf8(function->func_qualname));
    attribute(function->func_defaults, "__defaults__");
    attribute(function->func_kwdefaults, "__kwdefaults__");
    content(function->func_closure);
    const int first_free = code->co_nlocalsplus - code->co_nfreevars;
    for (int at = 0; function->func_closure && at < code->co_nfreevars; ++at)
      name_cell(PyTuple_GET_ITEM(function->func_closure, at), function->func_globals, code,
                first_free + at);
  }

  void name_frame(Vertex& vertex, python::Frame* frame) {
    PyCodeObject* code = python::code(frame);
    // A frame that was cleared has dropped its function, and with it its globals.
    if (!python::function(frame) && vertex.kind != Kind::kFrame) return;
    if (!python::globals(frame)) {
      vertex.name = heap_.text("a constructor");
      vertex.author = Author::kRuntime;
      return;
    }
    vertex.name = heap_.text(scope_name(python::globals(frame), code, false));
    vertex.author = author_of(python::utf8(code->co_filename));
    for (int at = 0; at < code->co_nlocalsplus; ++at) {
      PyObject* local = python::owned_local(frame, at);
      Edge* edge = claim(local);
      if (!edge) continue;
      set(edge, Link::kAttribute,
          heap_.text(python::utf8(PyTuple_GET_ITEM(code->co_localsplusnames, at))));
      if (edge->link == Link::kClosure) name_cell(local, python::globals(frame), code, at);
    }
    if (Edge* edge = claim(python::locals_dict(frame)))
      set(edge, Link::kInner, heap_.text("locals"));
  }

  Heap& heap_;
  PublicNames& names_;
  const KnownClasses& classes_;
  const std::vector<bool>& kept_;
  std::vector<Id> waiting_, next_waiting_;  // by target: the current source's unnamed edges
  std::vector<Keys> keys_;
  std::unordered_map<Id, std::pair<size_t, std::string>> cell_scopes_;
  size_t first_ = 0;
};

}  // namespace

void name_edges(PythonObjects& python, const std::vector<bool>& kept, PublicNames& names) {
  Namer(python, kept, names).run();
}

}  // namespace graphtrace
