#pragma once

#include <cstddef>
#include <span>

namespace graphtrace::torch_compat {

// A SavedVariable, or a vector of them, inside one of torch's generated nodes.
struct SavedField {
  const char* node;
  const char* name;
  size_t offset;
  bool is_list;
};

// Defined by the file that saved_fields.py writes from the installed torch's headers.
std::span<const SavedField> saved_fields();

}  // namespace graphtrace::torch_compat
