#include "trace/native_stack.h"

#include <Python.h>
#include <unwind.h>

#include <algorithm>
#include <charconv>
#include <string>
#include <vector>

#include "support/hash_map.h"
#include "trace/elf.h"

namespace graphtrace {
namespace {

enum class Role { kOp, kLandmark, kBoundary };

struct Symbol {
  elf::Range code;
  Role role;
  std::string name;
};

constexpr std::string_view kOpPrefix = "_ZN2at4_ops";
constexpr int kMostFrames = 256;

constexpr struct {
  std::string_view prefix;
  Role role;
  const char* name;
} kKnown[] = {
    {"_ZN5torch8autograd6Engine17evaluate_function", Role::kBoundary, ""},
    {"_ZN2at8autocast11cached_cast", Role::kLandmark, "autocast"},
    {"_ZN2at4cuda24getCurrentCUDABlasHandle", Role::kLandmark, "cublas"},
    {"_ZN2at4cuda22getCUDABlasLtWorkspace", Role::kLandmark, "cublas"},
    {"_ZN2at4cuda25allocateCUDABlasWorkspace", Role::kLandmark, "cublas"},
};

auto& symbols = *new std::vector<Symbol>;
elf::Range interpreter;

const Symbol* symbol_at(uintptr_t address) {
  auto after = std::ranges::upper_bound(symbols, address, {},
                                        [](const Symbol& symbol) { return symbol.code.start; });
  return after != symbols.begin() && after[-1].code.contains(address) ? &after[-1] : nullptr;
}

void keep_if_known(std::string_view name, elf::Range code) {
  if (name.starts_with(kOpPrefix)) {
    size_t length = 0;
    const char* text = std::from_chars(&name[kOpPrefix.size()], name.end(), length).ptr;
    const std::string op(text, length);
    const auto known = op_names.find(op);
    symbols.push_back({code, Role::kOp, known == op_names.end() ? "aten::" + op : known->second});
  }
  for (const auto& known : kKnown)
    if (name.starts_with(known.prefix)) symbols.push_back({code, known.role, known.name});
}

struct Unwinding {
  const uintptr_t* base;
  const uintptr_t* callee_bottom;
  int frames;
  NativeStack stack;
};

__attribute__((no_sanitize_address)) _Unwind_Reason_Code visit(_Unwind_Context* context,
                                                               void* argument) {
  auto& [base, callee_bottom, frames, stack] = *static_cast<Unwinding*>(argument);
  const auto* bottom = reinterpret_cast<const uintptr_t*>(_Unwind_GetCFA(context));
  if (bottom <= callee_bottom) return _URC_NO_REASON;
  const uintptr_t address = _Unwind_GetIP(context);
  // The return address is somewhere in the callee's frame: on x86-64, in its top word.
  const uintptr_t* where = bottom - 1;
  while (where > callee_bottom && *where != address) --where;
  if (*where == address && where - base <= UINT16_MAX) {
    // When full, drop one from the middle: the outermost frames name the op.
    if (stack.count == NativeStack::kMostSlots)
      std::shift_left(stack.slots + stack.count / 2, stack.slots + stack.count, 1), --stack.count;
    stack.slots[stack.count++] = static_cast<uint16_t>(where - base);
  }
  callee_bottom = bottom;

  if (const Symbol* symbol = symbol_at(address - 1)) {
    if (symbol->role == Role::kBoundary) return _URC_END_OF_STACK;
    (symbol->role == Role::kOp ? stack.op : stack.landmark) = symbol->name.c_str();
  }
  const bool done = interpreter.contains(address) || ++frames == kMostFrames;
  return done ? _URC_END_OF_STACK : _URC_NO_REASON;
}

}  // namespace

void load_native_symbols() {
  elf::for_each_export("libtorch_cpu", keep_if_known);
  elf::for_each_export("libtorch_cuda.", keep_if_known);
  std::ranges::sort(symbols, {}, [](const Symbol& symbol) { return symbol.code.start; });
  interpreter = elf::code_segment(reinterpret_cast<const void*>(PyFunction_Type.tp_dealloc));
}

NativeStack unwind(const void* frame_address) {
  std::lock_guard guard(unwinding);
  const auto* base = static_cast<const uintptr_t*>(frame_address);
  Unwinding state{base, base, 0, {}};
  _Unwind_Backtrace(visit, &state);
  for (NativeStack& stack = state.stack; stack.count % NativeStack::kSlotsAtOnce;)
    stack.slots[stack.count++] = stack.slots[0];
  state.stack.checksum = state.stack.checksum_at(base);
  return state.stack;
}

}  // namespace graphtrace
