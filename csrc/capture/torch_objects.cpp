// Every owning reference of tensors, storages and autograd nodes. It reads fields, not accessors:
// unpacking a saved variable reruns checkpoints, and grad_fn() rebuilds a stale view's node.
#include "capture/torch_objects.h"

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/class_type.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>
#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_cpp_function.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "capture/torch_nodes.h"
#include "compat/functions.h"
#include "trace/torch_hooks.h"

namespace graphtrace {
namespace {

c10::DeleterFnPtr slice_deleter = nullptr;  // its context is the whole storage

// The C++ object that a pybind11 instance owns, or null.
template <class Value>
const Value* pybind_value(PyObject* wrapper) {
  const auto& instance = *reinterpret_cast<pybind11::detail::instance*>(wrapper);
  const bool owns = instance.simple_layout && instance.simple_holder_constructed;
  return owns ? static_cast<const Value*>(instance.simple_value_holder[0]) : nullptr;
}

class Walker final : public TorchObjects, NodeEdges {
 public:
  explicit Walker(PythonObjects& python) : NodeEdges(python) {}

  void add_roots() override {
    for (const auto& queue : hooks::failed_backward_queues()) {
      const Id id = heap_.add(Kind::kBackwardQueue, queue.get(), 0);
      heap_.vertices[id].flags = kRoot;
      queues_.push_back(queue);
    }
  }

  Id wrapped_by(PyObject* wrapper, Species species) override {
    const Id id = wrapped(wrapper, species);
    return id != kNone && heap_.vertices[id].object == wrapper ? id : kNone;
  }

  PyTypeObject* native_type(PyObject* wrapper, Species species) override {
    if (species == Species::kTensor) return python_.types.classes.tensor;
    if (species == Species::kContext) return python_.types.classes.context;
    return species == Species::kNodeWrapper ? Py_TYPE(wrapper) : nullptr;
  }

  void expand_wrapper(Id id, PyObject* wrapper, Species species) override {
    source_ = id;
    if (heap_.vertices[id].address == wrapper)
      heap_.connect(id, wrapped(wrapper, species), Link::kContent, 0,
                    species == Species::kNodeWrapper ? Sight::kSeenIfSoleOwner : Sight::kHidden);
    if (species == Species::kTensor) {
      const auto& tensor = *reinterpret_cast<THPVariable*>(wrapper);
      own(tensor.backward_hooks, Link::kAttribute, "_backward_hooks", Sight::kSeen);
      own(tensor.post_accumulate_grad_hooks, Link::kAttribute, "_post_accumulate_grad_hooks",
          Sight::kSeen);
    } else if (species == Species::kContext) {
      const auto& context = *reinterpret_cast<THPFunction*>(wrapper);
      own(context.to_save, Link::kAttribute, "to_save", Sight::kSeen);
      own(context.saved_for_forward, Link::kAttribute, "saved_for_forward", Sight::kSeen);
      own(context.non_differentiable, Link::kAttribute, "non_differentiable", Sight::kSeen);
      own(context.dirty_tensors, Link::kAttribute, "dirty_tensors", Sight::kSeen);
      own(context.compiled_autograd_backward_state, Link::kInner, "backward state", Sight::kSeen);
    } else if (species == Species::kSavedTensor) {
      if (const auto* saved = pybind_value<autograd::SavedVariable>(wrapper))
        own_saved(*saved, heap_.text("tensor"));
    } else if (species == Species::kWork) {
      for (const c10::IValue& result : torch_compat::results_of(pybind_value<c10d::Work>(wrapper)))
        if (const Id tensor = vertex(result); tensor != kNone) results_.emplace_back(id, tensor);
    }
  }

  // A collective's handle keeps its tensors in several private fields, which differ by backend. So
  // it answers for every reference to them that nothing else explains.
  void finish() override {
    for (const auto& [work, tensor] : results_)
      while (heap_.vertices[tensor].unseen > 0)
        heap_.connect(work, tensor, Link::kInner, heap_.text("result"));
  }

  void expand(Id id) override {
    source_ = id;
    void* address = const_cast<void*>(heap_.vertices[id].address);
    switch (heap_.vertices[id].kind) {
      case Kind::kTensor:
        return expand_tensor(*static_cast<c10::TensorImpl*>(address));
      case Kind::kStorage:
        return expand_storage(*static_cast<c10::StorageImpl*>(address));
      case Kind::kNode:
        return expand_node(*static_cast<Node*>(address));
      case Kind::kScriptValue:
        return expand_script_value(vertices_.script_value(id));
      case Kind::kBackwardQueue:
        return expand_queue(*static_cast<autograd::ReadyQueue*>(address));
      default:
        return;
    }
  }

 private:
  Id wrapped(PyObject* wrapper, Species species) {
    switch (species) {
      case Species::kTensor:
        return vertices_.of(THPVariable_Unpack(wrapper));
      case Species::kStorage:
        return vertices_.of(THPStorage_Unpack(wrapper));
      case Species::kNodeWrapper:
        return vertices_.of(reinterpret_cast<autograd::THPCppFunction*>(wrapper)->cdata);
      case Species::kContext: {
        const auto* node = torch_compat::node_of_context(*reinterpret_cast<THPFunction*>(wrapper));
        return node ? vertices_.of(*node) : kNone;
      }
      case Species::kScriptHandle: {
        const auto* object = pybind_value<c10::intrusive_ptr<c10::ivalue::Object>>(wrapper);
        return object ? vertices_.of(*object) : kNone;
      }
      default:
        return kNone;
    }
  }

  void expand_tensor(c10::TensorImpl& tensor) {
    const Id storage = tensor.key_set_.has(c10::DispatchKey::MkldnnCPU) ? opaque_buffer(tensor)
                                                                        : vertex(tensor.storage_);
    heap_.connect(source_, storage, Link::kData);
    heap_.tensors.push_back({source_, storage, shape_label(tensor), dtype_label(tensor),
                             torch_compat::used_bytes(tensor)});
    if (typeid(tensor) != typeid(c10::TensorImpl)) expand_composite(tensor);
    if (auto* meta = static_cast<autograd::AutogradMeta*>(tensor.autograd_meta_.get()))
      expand_history(*meta);
  }

  // An mkldnn tensor has no storage, and shares its buffer with its detached copies.
  Id opaque_buffer(c10::TensorImpl& tensor) {
    const auto [address, size] = torch_compat::mkldnn_buffer(tensor);
    if (!address) return kNone;
    if (const Id known = heap_.find(address); known != kNone) return known;
    const Id id = heap_.add_once(Kind::kBlock, address, 0);
    heap_.vertices[id].type = heap_.text("block");
    heap_.storages.push_back({id, kNone, address_of(address), size, cpu_label_, true});
    return id;
  }

  // Tensors may share one quantizer, so it is a vertex of its own.
  void expand_quantizer(const at::QuantizerPtr& quantizer) {
    const auto* per_channel = dynamic_cast<at::PerChannelAffineQuantizer*>(quantizer.get());
    if (!per_channel) return;
    Id id = heap_.find(per_channel);
    if (id == kNone) {
      id = heap_.add_once(Kind::kBlock, per_channel, static_cast<int64_t>(quantizer.use_count()));
      heap_.vertices[id].type = heap_.text("quantizer");
      heap_.connect(id, vertex(per_channel->scales_), Link::kPart, heap_.text("scales"));
      heap_.connect(id, vertex(per_channel->zero_points_), Link::kPart, heap_.text("zero_points"));
    }
    heap_.connect(source_, id, Link::kPart, heap_.text("quantizer"));
  }

  void expand_composite(c10::TensorImpl& tensor) {
    if (auto* coo = dynamic_cast<at::SparseTensorImpl*>(&tensor)) {
      own(coo->indices_, Link::kPart, "indices()");
      own(coo->values_, Link::kPart, "values()");
    } else if (auto* csr = dynamic_cast<at::SparseCsrTensorImpl*>(&tensor)) {
      own(csr->crow_indices_, Link::kPart, "crow_indices()");
      own(csr->col_indices_, Link::kPart, "col_indices()");
      own(csr->values_, Link::kPart, "values()");
    } else if (auto* quantized = dynamic_cast<at::QTensorImpl*>(&tensor)) {
      expand_quantizer(quantized->quantizer_);
    } else if (auto* nested = dynamic_cast<at::native::NestedTensorImpl*>(&tensor)) {
      own(nested->nested_sizes_, Link::kPart, "sizes");
      own(nested->nested_strides_, Link::kPart, "strides");
      own(nested->storage_offsets_, Link::kPart, "offsets");
    } else if (auto* tracked =
                   cast_by_name<torch_compat::TensorWrapper>(&tensor, "functorch13TensorWrapper")) {
      if (torch_compat::kKnowsTensorWrapper) own(tracked->value_, Link::kPart, "value");
    } else if (auto* batched = dynamic_cast<at::functorch::BatchedTensorImpl*>(&tensor)) {
      own(batched->value_, Link::kPart, "value");
    } else if (auto* functional = dynamic_cast<at::FunctionalTensorWrapper*>(&tensor)) {
      own(functional->value_, Link::kPart, "value");
    }
  }

  void expand_history(autograd::AutogradMeta& meta) {
    if (!python_.others.destroying_tensors) own(meta.grad_, Link::kAttribute, "grad");
    if (const Id node = vertex(meta.grad_fn_); node != kNone) {
      // A tensor's tp_traverse shows its node's Python object, if it is the node's sole owner.
      const bool shown = kNodeKeepsWrapper ? heap_.vertices[node].object != nullptr
                                           : is_python_function(*meta.grad_fn_);
      heap_.connect(source_, node, Link::kGradFn, 0,
                    shown ? Sight::kSeenIfSoleOwner : Sight::kHidden);
    }
    // Not owned, but the only trace of a graph that native code holds.
    vertices_.of(meta.grad_accumulator_.lock(), /*borrowed=*/1);
    for (const auto& hook : meta.hooks_) own_pre_hook(hook, Sight::kSeen);
    own_hook<autograd::PyFunctionTensorPostAccGradHooks>(
        meta.post_acc_grad_hooks_, "PyFunctionTensorPostAccGradHooks", "hooks", Sight::kHidden);
    own_tangents(meta.fw_grad_);
    if (meta.is_view_) {
      const auto& view = static_cast<autograd::DifferentiableViewMeta&>(meta);
      for (const auto* info : {&view.backward_info_, &view.forward_info_})
        if (*info) expand_view(**info);
    }
  }

  void expand_view(const autograd::ViewInfo& view) {
    own(view.base_, Link::kPart, "_base");
    if (!view.view_fn_) return;  // only views of subclasses and of complex tensors are replayed
    // The generated inverse is a lambda that captures the view's input first, then its arguments.
    const bool has_inverse =
        std::strstr(view.rev_view_fn_.target_type().name(), "ADInplaceOrView") &&
        functions::first_owning_capture(view.rev_view_fn_) == view.base_.impl_.get();
    if (has_inverse) own(view.base_, Link::kPart, "_base");
    // Our own copies must be gone before references are counted.
    std::vector<c10::MaybeOwned<at::TensorBase>> arguments;
    for (const at::TensorBase& each : view.view_fn_->get_tensors())
      arguments.insert(arguments.end(), 1 + has_inverse,
                       c10::MaybeOwned<at::TensorBase>::borrowed(each));
    for (const auto& argument : arguments) own(*argument, Link::kPart, "view argument");
  }

  void expand_storage(c10::StorageImpl& storage) {
    const c10::DataPtr& data = storage.data_ptr_;
    if (!data.get() || storage.size_bytes_is_heap_allocated_) return;  // meta, fake or empty
    Id lender = kNone;
    bool from_dlpack = false;
    if (hooks::is_lent(data.get_deleter())) {
      // torch's own lambdas, whose one capture is the Python object that they release.
      const auto& deleter =
          static_cast<c10::InefficientStdFunctionContext*>(data.get_context())->deleter_;
      const std::string_view lambda = deleter.target_type().name();
      if (lambda.starts_with("ZN5torch5utils17tensor_from_numpy") ||
          lambda.starts_with("ZN5torch5utils17tensor_frombuffer"))
        lender =
            vertex(static_cast<PyObject*>(const_cast<void*>(functions::only_capture(deleter))));
      heap_.connect(source_, lender, Link::kPart, heap_.text("array"));
      from_dlpack = lambda.find("fromDLPack") != lambda.npos;
    } else if (slice_deleter && data.get_deleter() == slice_deleter) {
      c10::Storage whole(c10::intrusive_ptr<c10::StorageImpl>::reclaim(
          static_cast<c10::StorageImpl*>(data.get_context())));
      lender = vertex(whole);
      whole.unsafeReleaseStorageImpl();  // it was only borrowed
      heap_.connect(source_, lender, Link::kPart, heap_.text("whole"));
    }
    const c10::Device device = data.device();
    heap_.storages.push_back(
        {source_, lender, address_of(data.get()), storage.size_bytes_.as_int_unchecked(),
         device.is_cpu() ? cpu_label_ : heap_.text(device.str()), data.get() == data.get_context(),
         from_dlpack, address_of(data.get_context())});
  }

  void expand_script_value(const c10::IValue& value) {
    const auto own_items = [&](c10::ArrayRef<c10::IValue> items) {
      for (size_t at = 0; at < items.size(); ++at)
        heap_.connect(source_, vertex(items[at]), Link::kIndex, static_cast<int32_t>(at));
    };
    if (value.isList()) own_items(value.toListRef());
    if (value.isTuple()) own_items(value.toTupleRef().elements());
    if (value.isGenericDict()) {
      for (const auto& entry : value.toGenericDict()) {
        own(entry.key(), Link::kDictKey, "");
        own(entry.value(), Link::kItem, "");
      }
    }
    if (value.isObject()) {
      const c10::ivalue::Object& object = value.toObjectRef();
      for (size_t at = 0; at < object.slots().size(); ++at)
        own(object.slots()[at], Link::kAttribute, object.type()->getAttributeName(at));
    }
  }

  int32_t shape_label(const c10::TensorImpl& tensor) {
    uint64_t key = 1 + torch_compat::has_plain_sizes(tensor);
    for (const int64_t size : tensor.sizes_and_strides_.sizes_arrayref()) key = mix(key, size) + 1;
    if (const int32_t* known = shapes_.find(key | 1ull << 63)) return *known;
    return shapes_[key | 1ull << 63] = heap_.text(torch_compat::shape_of(tensor));
  }

  int32_t dtype_label(const c10::TensorImpl& tensor) {
    int32_t& label = dtypes_[tensor.data_type_.index_ + 1];
    return label ? label : label = heap_.text(torch_compat::dtype_of(tensor));
  }

  HashMap<int32_t> shapes_, dtypes_;
  std::vector<std::shared_ptr<autograd::ReadyQueue>> queues_;
  std::vector<std::pair<Id, Id>> results_;  // of collectives
  const int32_t cpu_label_ = heap_.text("cpu");
};

}  // namespace

std::unique_ptr<TorchObjects> make_torch_objects(PythonObjects& python) {
  return std::make_unique<Walker>(python);
}

void learn_storage_slices(PyObject* whole, PyObject* slice) {
  const c10::DataPtr& data = THPStorage_Unpack(slice).data_ptr();
  if (data.get_context() == THPStorage_Unpack(whole).unsafeGetStorageImpl())
    slice_deleter = data.get_deleter();
}

bool is_node_wrapper(PyObject* object) { return autograd::THPCppFunction_Check(object); }

const void* tensor_data(PyObject* tensor) {
  return torch_compat::data_of(*THPVariable_Unpack(tensor).unsafeGetTensorImpl());
}

}  // namespace graphtrace
