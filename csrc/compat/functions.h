// Reads what a lambda inside a std::function has captured first. No standard says where that is, so
// each reader first tries itself on a lambda of our own, and gives null if it is wrong.
#pragma once

#include <functional>
#include <memory>

namespace graphtrace::functions {

// For a lambda whose only capture is one pointer, which is kept inside the std::function.
template <class Signature>
const void* only_capture(const std::function<Signature>& function) {
  static_assert(sizeof function >= sizeof(void*));
  const auto read = [](const auto& any) { return *reinterpret_cast<const void* const*>(&any); };
  static const bool is_right = [&] {
    const void* known = &function;
    return read(std::function<const void*()>([known] { return known; })) == known;
  }();
  return is_right ? read(function) : nullptr;
}

// For a lambda whose first capture is a smart pointer, which puts the lambda on the heap.
template <class Signature>
const void* first_owning_capture(const std::function<Signature>& function) {
  const auto read = [](const auto& any) { return **reinterpret_cast<void* const* const*>(&any); };
  static const bool is_right = [&] {
    const auto known = std::make_shared<int>();
    return read(std::function<int()>([known] { return *known; })) == known.get();
  }();
  return is_right ? read(function) : nullptr;
}

}  // namespace graphtrace::functions
