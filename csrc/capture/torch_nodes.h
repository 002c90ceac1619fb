// The references of autograd nodes: next nodes, hooks and saved variables. Included by
// torch_objects.cpp alone.
#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/python_anomaly_mode.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_hook.h>
#include <torch/csrc/autograd/python_saved_variable_hooks.h>

#include "capture/torch_vertices.h"

namespace graphtrace {

namespace autograd = torch::autograd;
using torch_compat::kNodeKeepsWrapper;
using torch_compat::Node;

struct AnyFunction;  // CppNode<T> has one layout for every T

class NodeEdges {
 protected:
  explicit NodeEdges(PythonObjects& python)
      : python_(python), heap_(python.heap), vertices_(python) {}

  Id vertex(PyObject* object) { return python_.vertex(object); }
  template <class Owned>
  Id vertex(const Owned& owned) {
    return vertices_.of(owned);
  }

  template <class Owned>
  void own(const Owned& owned, Link link, std::string_view label, Sight sight = Sight::kHidden) {
    if (const Id target = vertex(owned); target != kNone)
      heap_.connect(source_, target, link, label.empty() ? 0 : heap_.text(label), sight);
  }

  template <class PythonHook, class Hook>
  void own_hook(const std::unique_ptr<Hook>& hook, const char* type, const char* label,
                Sight sight) {
    if (auto* python_hook = cast_by_name<PythonHook>(hook.get(), type))
      own(python_hook->dict, Link::kInner, label, sight);
  }

  void own_pre_hook(const std::unique_ptr<autograd::FunctionPreHook>& hook, Sight sight) {
    own_hook<autograd::PyFunctionTensorPreHook>(hook, "PyFunctionTensorPreHook", "hooks", sight);
    own_hook<autograd::PyFunctionPreHook>(hook, "PyFunctionPreHook", "pre-hooks", sight);
  }

  void own_tangents(const std::shared_ptr<autograd::ForwardGrad>& tangents) {
    if (tangents)
      for (const auto& [level, tangent] : tangents->content_) own(tangent, Link::kPart, "tangent");
  }

  void own_saved(const autograd::SavedVariable& saved, int32_t label) {
    heap_.connect(source_, vertex(saved.data_), Link::kSaved, label);
    own(saved.grad_fn_, Link::kPart, "grad_fn");
    own(saved.grad_accumulator_, Link::kPart, "grad_accumulator");
    own_tangents(saved.fw_grad_);
    using Hooks = autograd::PySavedVariableHooks;
    if (const auto* hooks = cast_by_name<Hooks>(saved.hooks_.get(), "PySavedVariableHooks")) {
      heap_.connect(source_, vertex(torch_compat::held_object(hooks->data_)), Link::kSaved, label);
      own(torch_compat::held_object(hooks->pack_hook_), Link::kInner, "pack hook");
      own(torch_compat::held_object(hooks->unpack_hook_), Link::kInner, "unpack hook");
    }
  }

  void own_saved(const std::vector<autograd::SavedVariable>& list, const std::string& name) {
    for (size_t at = 0; at < list.size(); ++at)
      own_saved(list[at], heap_.text(name + "[" + std::to_string(at) + "]"));
  }

  bool is_python_function(const Node& node) {
    return vertices_.type_of(node).mangled == "N5torch8autograd6PyNodeE";
  }

  void expand_node(Node& node) {
    heap_.nodes.push_back({torch_compat::key_of(node), source_});
    int32_t position = 0;
    for (const autograd::Edge& edge : node.next_edges_)
      heap_.connect(source_, vertex(edge.function), Link::kNext, position++);

    const bool python_function = is_python_function(node);
    // Only a wrapper's tp_traverse shows the hooks, and only while nothing else owns the node.
    const Sight sight = kNodeKeepsWrapper ? Sight::kSeenIfSourceUnowned
                        : python_function ? Sight::kHidden
                                          : Sight::kSeen;
    for (const auto& hook : node.pre_hooks_) own_pre_hook(hook, sight);
    for (const auto& hook : node.tensor_pre_hooks_) own_pre_hook(hook, sight);
    for (const auto& hook : node.post_hooks_)
      own_hook<autograd::PyFunctionPostHook>(hook, "PyFunctionPostHook", "post-hooks", sight);
    if (auto* metadata = cast_by_name<autograd::PyAnomalyMetadata>(node.anomaly_metadata_.get(),
                                                                   "PyAnomalyMetadata"))
      own(torch_compat::held_object(metadata->dict_), Link::kAttribute, "metadata");

    const NodeType& type = vertices_.type_of(node);
    if (python_function) {
      expand_python_function(static_cast<autograd::PyNode&>(node));
    } else if (type.mangled == "N5torch8autograd14AccumulateGradE") {
      own(static_cast<autograd::AccumulateGrad&>(node).variable, Link::kPart, "variable");
    } else if (std::unique_lock lock(node.mutex_, std::try_to_lock); lock) {
      // Never wait for the mutex: its owner may be waiting for the GIL.
      expand_saved(node, type);
    }
  }

  void expand_python_function(autograd::PyNode& node) {
    PyObject* context = torch_compat::context_of(node);
    if (!context) return;
    if (!kNodeKeepsWrapper) own(context, Link::kContent, "", Sight::kSeen);
    heap_.vertices[source_].type = python_.types.of(context).name;
    // They lie in `ctx`, and change only under the GIL, but it is the node's death that frees them.
    if (!python_.others.destroying_tensors)
      own_saved(reinterpret_cast<THPFunction*>(context)->saved_variables, "tensors");
  }

  void expand_saved(Node& node, const NodeType& type) {
    for (const auto& [field, label] : type.saved) {
      const void* saved = reinterpret_cast<const char*>(&node) + field->offset;
      if (field->is_list)
        own_saved(*static_cast<const std::vector<autograd::SavedVariable>*>(saved), field->name);
      else
        own_saved(*static_cast<const autograd::SavedVariable*>(saved), label);
    }
    if (type.mangled == "N5torch8autograd10CopySlicesE") {
      own(static_cast<autograd::CopySlices&>(node).fn, Link::kPart, "fn");
    } else if (type.mangled.ends_with("27DifferentiableGraphBackwardE")) {
      const auto& script = static_cast<torch_compat::DifferentiableGraphBackward&>(node);
      if (script.is_plausible()) own_saved(script.captured_tensors, "tensors");
    } else if (type.mangled.starts_with("N5torch8autograd7CppNodeI")) {
      const auto& context = static_cast<autograd::CppNode<AnyFunction>&>(node).ctx_;
      own_saved(context.saved_variables_, "tensors");
      for (const auto& [name, value] : context.saved_data) own(value, Link::kSaved, name);
    }
  }

  void expand_queue(autograd::ReadyQueue& queue) {
    std::unique_lock lock(queue.mutex_, std::try_to_lock);
    if (!lock) return;
    for (const autograd::NodeTask& task : queue.heap_.c) {
      if (!task.base_.expired()) continue;  // a later pass, still running
      own(task.fn_, Link::kItem, "");
      for (const at::Tensor& gradient : task.inputs_.buffer) own(gradient, Link::kItem, "");
    }
  }

  PythonObjects& python_;
  Heap& heap_;
  TorchVertices vertices_;
  Id source_ = kNone;  // the vertex being expanded
};

}  // namespace graphtrace
