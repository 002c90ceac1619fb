#include "trace/python_stack.h"

#include <algorithm>

#include "support/hash_map.h"

namespace graphtrace {
namespace {

auto& codes = *new HashMap<Ref<Code>>;
auto& stacks = *new HashMap<Ref<PythonStack>>;
uint64_t stacks_made = 0;
destructor real_code_dealloc;
void (*on_code_death)(PyCodeObject*);

// Python 3.11 has no code watchers, and a weak reference cannot be made without the GIL.
void on_code_dealloc(PyObject* code) {
  {
    Locked locked(tracer_lock);
    if (Ref<Code>* known = codes.find(address_of(code))) {
      (*known)->dead = true;
      ++PythonStack::code_deaths;
      codes.erase(address_of(code));
    }
  }
  on_code_death(reinterpret_cast<PyCodeObject*>(code));
  real_code_dealloc(code);
}

Code* intern_code(PyCodeObject* code) {
  Ref<Code>& known = codes[address_of(code)];
  if (!known) {
    std::string file = python::utf8(code->co_filename);
    const Author author = python::is_constructor_shim(code) ? Author::kOurselves : author_of(file);
    known = new Code{std::move(file), python::utf8(code->co_qualname), author};
  }
  return known.get();
}

bool builds_module(const Code& code) {
  return code.author == Author::kRuntime &&
         (code.function.ends_with(".__init__") || code.function.starts_with("Module.") ||
          code.function.ends_with(".__deepcopy__") || code.file.ends_with("/serialization.py"));
}

Ref<PythonStack> copy_stack(python::Frame* frame, int depth) {
  Ref<PythonStack> stack = new PythonStack;
  stack->serial = ++stacks_made;
  stack->deaths_checked = PythonStack::code_deaths;
  stack->frames.reserve(depth);
  bool in_module = false;
  for (; depth--; frame = python::caller(frame)) {
    Code* code = intern_code(python::code(frame));
    stack->frames.push_back({code, python::line(frame)});
    stack->has_user_frame |= code->author == Author::kUser;
    in_module |= python::code(frame) == module_call_code;
    stack->in_optimizer |= !in_module && code->function.starts_with("Optimizer.profile_hook_step.");
  }
  stack->builds_module =
      !in_module && !stack->frames.empty() && builds_module(*stack->frames[0].code.get());
  return stack;
}

}  // namespace

bool PythonStack::check_again() {
  deaths_checked = code_deaths;
  stale = std::ranges::any_of(frames, [](const Frame& frame) { return frame.code->dead; });
  return !stale;
}

void install_python_stacks(PyObject* module_call, void (*code_listener)(PyCodeObject*)) {
  on_code_death = code_listener;
  module_call_code = Py_NewRef(module_call);
  real_code_dealloc = std::exchange(PyCode_Type.tp_dealloc, on_code_dealloc);
}

python::StackWalk walk_python_stack(python::Frame* top, bool whole) {
  python::StackWalk walk{top};
  walk.advance(whole ? kMostWhole : kBatch, module_call_code);
  while (walk.next && walk.depth < kMostLight && !intern_python_stack(top, walk)->has_user_frame)
    walk.advance(kBatch, module_call_code);
  return walk;
}

PythonStack* intern_python_stack(python::Frame* top, const python::StackWalk& walk) {
  Ref<PythonStack>& known = stacks[walk.hash | 1];
  if (!known || !known->is_valid()) known = copy_stack(top, walk.depth);
  return known.get();
}

void forget_python_stacks(bool only_stale) {
  stacks.erase_if([&](Ref<PythonStack>& stack) { return !only_stale || !stack->is_valid(); });
}

}  // namespace graphtrace
