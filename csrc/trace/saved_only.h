// Notices when nothing but saved variables refers to a storage, which is when it would have been
// freed under no_grad. Included by torch_hooks.cpp alone.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include <deque>

#include "compat/tensor.h"
#include "trace/event_log.h"

namespace graphtrace {

class SavedOnly {
 public:
  void saved(const at::Tensor& tensor) {
    const at::Tensor* base = base_of(*tensor.impl_);
    // A weight outlives every graph, and torch refuses to swap one that has a weak reference.
    if (is_weight(*(base ? *base : tensor).impl_) || !torch_compat::data_of(*tensor.impl_)) return;
    Watched& storage = watched(torch_compat::data_of(*tensor.impl_));
    const bool is_new = storage.explain(tensor, 1);
    if (is_new && base) storage.explain(*base, references_to_base(*tensor.impl_));
  }

  // Takes no strong reference: that could want the GIL.
  void poll() {
    std::erase_if(storages_, [](const Watched& storage) {
      int64_t users = 0;
      const c10::StorageImpl* impl = nullptr;
      for (const auto& [tensor, explained] : storage.tensors) {
        if (!tensor.use_count()) continue;
        const c10::TensorImpl& alive = *tensor._unsafe_get_target();
        if (is_held_elsewhere(alive, tensor.use_count(), explained)) return false;
        impl = torch_compat::storage_of(alive);
        ++users;
      }
      if (!impl) return true;
      if (is_held_elsewhere(*impl,
                            c10::raw::intrusive_ptr::use_count(const_cast<c10::StorageImpl*>(impl)),
                            users))
        return false;
      event_log::note(event_log::Kind::kOnlySaved, storage.address, 0);
      return true;
    });
  }

  void clear() { storages_.clear(); }

 private:
  static constexpr size_t kMostWatched = 256;
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Watched {
    const void* address;
    std::vector<std::pair<Weak, int64_t>> tensors;  // with the references that saves explain

    bool explain(const at::Tensor& tensor, int64_t references) {
      std::erase_if(tensors, [](const auto& each) { return !each.first.use_count(); });
      for (auto& [known, explained] : tensors)
        if (known._unsafe_get_target() == tensor.impl_.get()) return explained += references, false;
      tensors.emplace_back(Weak(tensor.impl_), references);
      return true;
    }
  };

  Watched& watched(const void* address) {
    for (Watched& each : storages_)
      if (each.address == address && each.tensors.size() < kMostWatched) return each;
    if (storages_.size() == kMostWatched) storages_.pop_front();
    return storages_.emplace_back(Watched{address, {}});
  }

  // A Python object has one reference to its owner, and gets one back while there are others.
  template <class Impl>
  static bool is_held_elsewhere(const Impl& impl, int64_t references, int64_t explained) {
    PyObject* wrapper = impl.pyobj_slot()->load_pyobj();
    if (wrapper && (references == 1 || Py_REFCNT(wrapper) > 1)) return true;
    return references - bool(wrapper) > explained;
  }

  static const torch::autograd::AutogradMeta* meta_of(const c10::TensorImpl& tensor) {
    return static_cast<const torch::autograd::AutogradMeta*>(tensor.autograd_meta_.get());
  }

  static bool is_weight(const c10::TensorImpl& tensor) {
    return meta_of(tensor) && meta_of(tensor)->requires_grad_ && !meta_of(tensor)->grad_fn_;
  }

  static const torch::autograd::DifferentiableViewMeta* view_of(const c10::TensorImpl& tensor) {
    const auto* meta = meta_of(tensor);
    return meta && meta->is_view_
               ? static_cast<const torch::autograd::DifferentiableViewMeta*>(meta)
               : nullptr;
  }

  static const at::Tensor* base_of(const c10::TensorImpl& tensor) {
    const auto* view = view_of(tensor);
    return view && view->backward_info_ ? &view->backward_info_->base_ : nullptr;
  }

  static int64_t references_to_base(const c10::TensorImpl& tensor) {
    return 1 + view_of(tensor)->forward_info_.has_value();
  }

  std::deque<Watched> storages_;
};

}  // namespace graphtrace
