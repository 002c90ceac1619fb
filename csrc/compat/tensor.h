// Reads tensors through their fields: the accessors may call a subclass's Python code, or throw.
#pragma once

#include <c10/core/TensorImpl.h>

#include <string>

namespace graphtrace::torch_compat {

inline c10::StorageImpl* storage_of(const c10::TensorImpl& tensor) {
  return tensor.storage_.unsafeGetStorageImpl();
}

inline const void* data_of(const c10::TensorImpl& tensor) {
  return storage_of(tensor) ? storage_of(tensor)->data_ptr_.get() : nullptr;
}

inline bool has_plain_sizes(const c10::TensorImpl& tensor) {
  return !tensor.has_symbolic_sizes_strides_ && !tensor.is_nested();
}

inline std::string shape_of(const c10::TensorImpl& tensor) {
  if (!has_plain_sizes(tensor)) return "?";
  std::string text;
  for (const int64_t size : tensor.sizes_and_strides_.sizes_arrayref())
    (text += text.empty() ? "" : ", ") += std::to_string(size);
  return text;
}

// A copy, since torch 2.11 returns a temporary.
inline std::string dtype_of(const c10::TensorImpl& tensor) {
  return std::string(c10::getDtypeNames(tensor.data_type_.toScalarType()).first);
}

// The bytes that the elements take, an expanded dimension counting once.
inline int64_t used_bytes(const c10::TensorImpl& tensor) {
  if (!has_plain_sizes(tensor)) return INT32_MAX;
  auto bytes = static_cast<int64_t>(tensor.data_type_.itemsize());
  const auto& layout = tensor.sizes_and_strides_;
  for (size_t dim = 0; dim < layout.size(); ++dim)
    if (layout.stride_at_unchecked(dim)) bytes *= layout.size_at_unchecked(dim);
  return bytes;
}

}  // namespace graphtrace::torch_compat
