// What differs between torch 2.11 and 2.16, told apart by feature, not by version number.
#pragma once

#include <c10/core/SafePyObject.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <optional>

#include "trace/tracer.h"

// Exported, but in no header that torch ships. Null in a build without oneDNN.
namespace at::native {
[[gnu::weak, gnu::visibility("default")]] int64_t data_ptr_from_mkldnn(const Tensor&);
[[gnu::weak, gnu::visibility("default")]] int64_t nbytes_from_mkldnn(const Tensor&);
}  // namespace at::native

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

inline std::pair<const void*, int64_t> mkldnn_buffer(c10::TensorImpl& impl) {
  if (!at::native::data_ptr_from_mkldnn || !at::native::nbytes_from_mkldnn) return {};
  at::Tensor borrowed(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(&impl));
  const std::pair found(reinterpret_cast<const void*>(at::native::data_ptr_from_mkldnn(borrowed)),
                        at::native::nbytes_from_mkldnn(borrowed));
  borrowed.unsafeReleaseTensorImpl();
  return found;
}

// The tensors of a collective that has ended. Reads the future's fields, whose accessors lock.
template <class Work>
c10::ArrayRef<c10::IValue> results_of(const Work* work) try {
  const auto future = work ? const_cast<Work*>(work)->getFuture() : nullptr;
  // A future that only we hold was made by the call, and will not outlive it.
  if (future.use_count() < 2 || !future->completed_ || !future->value_.isList()) return {};
  return future->value_.toListRef();
} catch (const c10::Error&) {  // this kind of work has no future
  return {};
}

// The head of functorch's class. Its own header includes one that torch's wheels do not ship.
// CMakeLists.txt checks that header's text instead.
inline constexpr bool kKnowsTensorWrapper = GRAPHTRACE_WRAPPER_STARTS_WITH_VALUE;
struct TensorWrapper : c10::TensorImpl {
  at::Tensor value_;
};

// The head of TorchScript's node, which is private to graph_executor.cpp.
struct DifferentiableGraphBackward : Node {
  std::shared_ptr<void> executor;
  std::vector<uint8_t> capture_types;
  std::vector<torch::autograd::SavedVariable> captured_tensors;

  // No header has the class, so each node is checked, without following any of its pointers.
  bool is_plausible() const {
    const auto bytes = reinterpret_cast<uintptr_t>(std::to_address(captured_tensors.end())) -
                       reinterpret_cast<uintptr_t>(captured_tensors.data());
    return executor && capture_types.size() <= capture_types.capacity() &&
           capture_types.capacity() < (1 << 24) && bytes % sizeof captured_tensors[0] == 0 &&
           captured_tensors.size() <= captured_tensors.capacity() &&
           captured_tensors.capacity() < (1 << 24);
  }
};

// The fields of PySavedVariableHooks and PyAnomalyMetadata.
inline PyObject* held_object(PyObject* field) { return field; }
inline PyObject* held_object(const c10::SafePyObject& field) { return field.data_; }
inline PyObject* held_object(const std::optional<c10::SafePyObject>& field) {
  return field ? field->data_ : nullptr;
}

}  // namespace graphtrace::torch_compat
