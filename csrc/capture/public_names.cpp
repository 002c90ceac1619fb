#include "capture/public_names.h"

#include <algorithm>
#include <ranges>
#include <span>

#include "capture/python_types.h"
#include "compat/python.h"
#include "support/authors.h"

namespace graphtrace {
namespace {

constexpr Py_ssize_t kLongestConstant = 48, kLongestName = 200;
constexpr size_t kMostOutliving = 1 << 16;

auto& in_dead_code = *new HashMap<bool>;

uint64_t hash_of(std::string_view text) { return std::hash<std::string_view>()(text) | 1; }

void add(HashMap<bool>& names, PyObject* constant, Py_ssize_t longest = kLongestConstant) {
  if (PyUnicode_Check(constant)) {
    if (PyUnicode_GET_LENGTH(constant) <= longest) names[hash_of(python::utf8(constant))];
  } else if (PyTuple_CheckExact(constant)) {
    for_each_ahead(
        std::span(PySequence_Fast_ITEMS(constant), Py_SIZE(constant)),
        [] [[gnu::always_inline]] (PyObject* item) { prefetch(item); },
        [&](PyObject* item) { add(names, item); });
  } else if (PyCode_Check(constant)) {
    const auto* code = reinterpret_cast<PyCodeObject*>(constant);
    for (PyObject* part : {code->co_consts, code->co_names})
      if (part) add(names, part);
  }
}

}  // namespace

void PublicNames::outlive(PyCodeObject* code) {
  if (code->co_name && code->co_filename && in_dead_code.size() < kMostOutliving &&
      !PyUnicode_CompareWithASCIIString(code->co_name, "<module>") &&
      author_of(python::utf8(code->co_filename)) == Author::kUser)
    add(in_dead_code, reinterpret_cast<PyObject*>(code));
}

void PublicNames::gather() {
  HashMap<bool> seen;
  const auto add_code = [&](void* code) {
    if (!std::exchange(seen[address_of(code)], true)) add(in_code_, static_cast<PyObject*>(code));
  };
  for (PyObject* object : objects_) {
    if (PyFunction_Check(object)) add_code(PyFunction_GET_CODE(object));
    // An import that has not happened keeps its module's top-level code from dying.
    if (python::is_lazy_import(object))
      traverse(Py_TYPE(object), object, [&](PyObject* part) {
        if (PyCode_Check(part)) add_code(part);
      });
  }
  for (PyObject* module : instances(objects_, module_class_))
    for (const char* field : {"_modules", "_parameters", "_buffers"})
      python::for_each_entry(python::attribute(module, field), [&](PyObject* name, PyObject*) {
        add(in_modules_, name, kLongestName);
      });
}

bool PublicNames::has(PyObject* text) {
  if (PyUnicode_GET_LENGTH(text) > kLongestName) return false;
  if (!std::exchange(gathered_, true)) gather();
  const std::string name = python::utf8(text);
  if (in_code_.find(hash_of(name)) || in_dead_code.find(hash_of(name))) return true;
  return std::ranges::all_of(name | std::views::split('.'), [&](const auto& part) {
    return in_modules_.find(hash_of(std::string(&*part.begin(), std::ranges::distance(part))));
  });
}

}  // namespace graphtrace
