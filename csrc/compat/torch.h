// What differs between torch 2.11 and 2.16, told apart by feature, not by version number.
#pragma once

#include <c10/core/SafePyObject.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <optional>

#include "trace/tracer.h"

namespace graphtrace::torch_compat {

using torch::autograd::Node;

// shared_ptr at first, then intrusive_ptr.
using NodePtr = decltype(torch::autograd::Edge::function);

inline uint64_t key_of(const Node& node) { return node_key(node.thread_id(), node.sequence_nr()); }

// With intrusive_ptr, a node and its Python wrapper keep each other alive, as a tensor's do.
inline constexpr bool kNodeKeepsWrapper = std::is_base_of_v<c10::intrusive_ptr_target, Node>;

template <class AnyNode>
PyObject* kept_wrapper(AnyNode& node) {
  if constexpr (kNodeKeepsWrapper) return node.pyobj_slot()->load_pyobj();
  return nullptr;
}

// The `ctx` of a Python Function.
template <class PyNode>
PyObject* context_of(PyNode& node) {
  if constexpr (!kNodeKeepsWrapper) return node.obj;
  return kept_wrapper(node);
}

// The node that a `ctx` is the kept wrapper of.
template <class Context>
NodePtr* node_of_context(Context& context) {
  if constexpr (kNodeKeepsWrapper) return &context.cdata;
  return nullptr;
}

// The head of functorch's class. Its own header includes one that torch's wheels do not ship.
struct TensorWrapper : c10::TensorImpl {
  at::Tensor value_;
};

// The head of TorchScript's node, which is private to graph_executor.cpp.
struct DifferentiableGraphBackward : Node {
  std::shared_ptr<void> executor;
  std::vector<uint8_t> capture_types;
  std::vector<torch::autograd::SavedVariable> captured_tensors;
};

// The fields of PySavedVariableHooks and PyAnomalyMetadata.
inline PyObject* held_object(PyObject* field) { return field; }
inline PyObject* held_object(const c10::SafePyObject& field) { return field.data_; }
inline PyObject* held_object(const std::optional<c10::SafePyObject>& field) {
  return field ? field->data_ : nullptr;
}

}  // namespace graphtrace::torch_compat
