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

enum class Callers : uint8_t { kTorch, kPython };  // torch includes the libraries linked to it

// Sends the calls that `callers` make to `symbol` to `replacement`, after storing the real function
// in `original`. A trailing * matches the rest of a mangled name. Returns whether any library makes
// such calls. Calling it again covers libraries loaded since.
bool redirect_calls(std::string_view symbol, void* replacement, void** original, Callers callers);

template <class Function>
bool redirect(std::string_view symbol, Function* replacement, Function*& original,
              Callers callers = Callers::kTorch) {
  return redirect_calls(symbol, reinterpret_cast<void*>(replacement),
                        reinterpret_cast<void**>(&original), callers);
}

}  // namespace graphtrace::elf
