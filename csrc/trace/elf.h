// The dynamic symbols of libraries that are already loaded.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace graphtrace::elf {

struct Range {
  uintptr_t start = 0, end = 0;
  bool contains(uintptr_t address) const { return start <= address && address < end; }
};

// The executable segment that holds `address`.
Range code_segment(const void* address);

// Visits each function that libraries whose file name starts with `library` export.
void for_each_export(std::string_view library,
                     const std::function<void(std::string_view name, Range code)>& visit);

// Sends the calls that torch, and libraries linked to it, make to the function whose mangled name
// starts with `symbol` to `replacement`, after storing the real function in `original`.
// Returns whether any library makes such calls. Calling it again covers libraries loaded since.
bool redirect_calls(std::string_view symbol, void* replacement, void** original);

}  // namespace graphtrace::elf
