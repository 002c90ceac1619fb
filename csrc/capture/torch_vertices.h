// Turns tensors, storages and nodes into vertices. Included by torch_objects.cpp alone.
#pragma once

#include <c10/util/Type.h>

#include <unordered_map>

#include "capture/python_objects.h"
#include "compat/saved_fields.h"
#include "compat/tensor.h"
#include "compat/torch.h"

namespace graphtrace {

// By name, because libtorch_python does not export these classes' type information.
template <class Derived, class Base>
Derived* cast_by_name(Base* object, const char* name) {
  return object && std::strstr(typeid(*object).name(), name) ? static_cast<Derived*>(object)
                                                             : nullptr;
}

struct NodeType {
  int32_t name = 0;
  std::string_view mangled;
  std::vector<std::pair<const torch_compat::SavedField*, int32_t>> saved;  // with their labels
};

class TorchVertices {
 public:
  explicit TorchVertices(PythonObjects& python)
      : python_(python), heap_(python.heap), pin_(python.others.exist) {}

  Id of(const at::TensorBase& tensor) {
    if (!tensor.defined()) return kNone;
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    const Native native{Kind::kTensor, impl, tensor.use_count(), impl->pyobj_slot()->load_pyobj()};
    return find_or_add(native, tensor_name_, tensor, pinned_tensors_);
  }

  Id of(const c10::Storage& storage) {
    c10::StorageImpl* impl = storage.unsafeGetStorageImpl();
    if (!impl) return kNone;
    const Native native{Kind::kStorage, impl, storage.use_count(),
                        impl->pyobj_slot()->load_pyobj()};
    return find_or_add(native, storage_name_, storage, pinned_storages_);
  }

  // `borrowed` is how many of its references are our own.
  Id of(const torch_compat::NodePtr& node, int borrowed = 0) {
    if (!node || !node.use_count()) return kNone;
    const auto count = static_cast<size_t>(node.use_count());
    const Native native{Kind::kNode, node.get(), count, torch_compat::kept_wrapper(*node),
                        borrowed};
    return find_or_add(native, type_of(*node).name, node, pinned_nodes_);
  }

  // Only the values that TorchScript shares by reference, and that can hold tensors.
  Id of(const c10::IValue& value) {
    if (value.isTensor()) return of(value.toTensor());
    if (!value.isList() && !value.isTuple() && !value.isGenericDict() && !value.isObject())
      return kNone;
    return of_script_value(value, value.use_count());
  }

  Id of(const c10::intrusive_ptr<c10::ivalue::Object>& object) {
    const size_t references = object.use_count();
    return object ? of_script_value(object, references) : kNone;
  }

  const c10::IValue& script_value(Id id) { return script_values_.at(id); }

  const NodeType& type_of(const torch_compat::Node& node) {
    auto [entry, is_new] = node_types_.try_emplace(&typeid(node));
    NodeType& type = entry->second;
    if (!is_new) return type;
    type.mangled = typeid(node).name();
    std::string name = c10::demangle(typeid(node).name());
    const bool generated = name.starts_with("torch::autograd::generated::");
    name.erase(0, name.rfind(':', name.find('<')) + 1);
    type.name = heap_.text(name);
    for (const auto& field : torch_compat::saved_fields())
      if (generated && name == field.node) type.saved.emplace_back(&field, heap_.text(field.name));
    return type;
  }

 private:
  struct Native {
    Kind kind;
    const void* address;
    size_t count;
    PyObject* wrapper;
    int borrowed = 0;
  };

  template <class Pointer>
  Id find_or_add(const Native& native, int32_t type_name, const Pointer& pointer,
                 std::vector<Pointer>& pins) {
    const auto& [kind, address, count, wrapper, borrowed] = native;
    if (!count || (wrapper && !Py_REFCNT(wrapper))) return kNone;  // a paused destructor has it
    // Most storages have one owner, and so are met only once.
    const bool is_met_once = kind == Kind::kStorage && count == 1 && !wrapper;
    if (!is_met_once) {
      if (const Id known = heap_.find(wrapper ? wrapper : address); known != kNone) return known;
    }
    auto references = static_cast<int64_t>(count) - borrowed;
    // Leave out the wrapper's reference to us, and ours to it, which exists while we have others.
    if (wrapper) references += Py_REFCNT(wrapper) - 1 - (count > 1);
    const Id id = is_met_once ? heap_.add(kind, address, references)
                              : heap_.add_once(kind, address, references, wrapper);
    const TypeFacts facts = wrapper ? python_.types.of(wrapper) : TypeFacts{{}, 0, type_name};
    heap_.vertices[id].type = facts.name;
    heap_.vertices[id].flags = facts.flags;
    if (pin_ || borrowed) pins.push_back(pointer);
    return id;
  }

  Id of_script_value(const c10::IValue& value, size_t references) {
    const void* address = value.internalToPointer();
    if (const Id known = heap_.find(address); known != kNone) return known;
    const Id id = heap_.add_once(Kind::kScriptValue, address, static_cast<int64_t>(references));
    heap_.vertices[id].type = heap_.text("TorchScript " + value.tagKind());
    script_values_.emplace(id, value);
    return id;
  }

  PythonObjects& python_;
  Heap& heap_;
  const bool pin_;
  const int32_t tensor_name_ = heap_.text("Tensor"), storage_name_ = heap_.text("UntypedStorage");
  std::unordered_map<const std::type_info*, NodeType> node_types_;
  std::unordered_map<Id, c10::IValue> script_values_;
  std::vector<at::TensorBase> pinned_tensors_;
  std::vector<c10::Storage> pinned_storages_;
  std::vector<torch_compat::NodePtr> pinned_nodes_;
};

}  // namespace graphtrace
