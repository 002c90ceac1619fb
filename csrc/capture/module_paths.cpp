#include "capture/module_paths.h"

#include <algorithm>
#include <unordered_set>

#include "capture/python_types.h"
#include "compat/python.h"

namespace graphtrace {
namespace {

using Tree = std::vector<std::pair<PyObject*, std::string>>;

Tree children(PyObject* module, PyTypeObject* module_class) {
  Tree found;
  python::for_each_entry(python::attribute(module, "_modules"),
                         [&](PyObject* name, PyObject* child) {
                           if (PyUnicode_Check(name) && PyObject_TypeCheck(child, module_class))
                             found.emplace_back(child, python::utf8(name));
                         });
  return found;
}

Tree descendants(PyObject* top, PyTypeObject* module_class) {
  Tree found, pending{{top, ""}};
  for (std::unordered_set<PyObject*> seen; !pending.empty();) {
    const auto [module, path] = std::move(pending.back());
    pending.pop_back();
    if (!seen.insert(module).second) continue;
    found.emplace_back(module, path);
    const Tree below = children(module, module_class);
    for (auto child = below.rbegin(); child != below.rend(); ++child)
      pending.emplace_back(child->first, path + (path.empty() ? "" : ".") + child->second);
  }
  return found;
}

}  // namespace

ModulePaths module_paths(const std::vector<PyObject*>& objects, PyTypeObject* module_class) {
  const std::vector<PyObject*> modules = instances(objects, module_class);
  std::unordered_set<PyObject*> nested;
  for (PyObject* module : modules)
    for (const auto& [child, name] : children(module, module_class)) nested.insert(child);
  std::vector<Tree> trees;
  for (PyObject* module : modules)
    if (!nested.contains(module)) trees.push_back(descendants(module, module_class));
  std::ranges::stable_sort(trees, std::greater(), &Tree::size);
  ModulePaths paths;
  for (const Tree& tree : trees) paths.insert(tree.begin(), tree.end());
  return paths;
}

void write(Wire& wire, const ModulePaths& paths) {
  struct Row {
    const void *address, *type;
  };
  std::vector<Row> rows;
  std::vector<std::string_view> texts;
  for (const auto& [module, path] : paths) {
    rows.push_back({module, Py_TYPE(module)});
    texts.push_back(path);
  }
  wire.table("modules", rows)("address", &Row::address)("type", &Row::type);
  wire.texts("modules.path", texts);
}

}  // namespace graphtrace
