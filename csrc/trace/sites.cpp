#include "trace/sites.h"

#include <cstdlib>
#include <span>

namespace graphtrace {
namespace {

constexpr size_t kMostSites = 1 << 16, kMostNativeStacks = 1 << 14, kDeathsPerSweep = 1 << 11;

auto& sites = *new HashMap<Ref<Site>>;
auto& native_stacks = *new HashMap<std::vector<Ref<NativeStack>>>;
uint64_t sites_made = 0, sites_cached = 0, native_stacks_cached = 0, deaths_at_sweep = 0;

uint64_t native_key(const Place& place) {
  const uint64_t instruction = place.top ? address_of(python::instruction(place.top)) : 0;
  return mix(mix(place.thread, instruction), address_of(place.frame_address)) | 1;
}

Phase phase_of(const Place& place, const PythonStack& stack) {
  if (place.backward) return Phase::kBackward;
  if (!stack.in_optimizer) return Phase::kForward;
  // A closure's forward pass also runs under Optimizer.step, but with gradients on.
  const bool updating = !place.grad_mode() || stack.frames[0].code->function.ends_with(".step");
  return updating ? Phase::kOptimizer : Phase::kForward;
}

Site* add_site(uint64_t key, const Place& place, NativeStack* native) {
  Ref<Site> site = new Site;
  site->stack = intern_python_stack(place.top, place.walk);
  site->key = key;
  site->depth = static_cast<uint16_t>(place.walk.depth);
  site->native = native;
  site->forward = place.forward;
  site->serial = ++sites_made;
  site->device = place.device;
  site->phase = phase_of(place, *site->stack.get());
  if (PyObject* module = place.walk.module) {
    site->module = address_of(module);
    site->module_type = address_of(Py_TYPE(module));
    site->module_class = Py_TYPE(module)->tp_name;
  }
  if (place.dispatched_op) site->dispatched_op = place.dispatched_op;
  Ref<Site>& first = sites[key];
  if (first && first->stack->is_valid()) site->other_op = std::move(first);
  first = site;
  ++sites_cached;
  return site.get();
}

Site* cached(uint64_t key) {
  Ref<Site>* first = sites.find(key);
  return first && (*first)->stack->is_valid() ? first->get() : nullptr;
}

}  // namespace

// Zeroed by the kernel, so that a page costs memory only once it is used.
NodeRecord* const node_records =
    static_cast<NodeRecord*>(std::calloc(kNodeRecords, sizeof(NodeRecord)));

Site* find_site(const Place& place) {
  const uint64_t key = place.key();
  Site* site = cached(key);
  if (!place.frame_address) return site ? site : add_site(key, place, nullptr);
  for (; site; site = site->other_op.get())
    if (site->native->is_current(place.frame_address)) return site;
  if (auto* known = native_stacks.find(native_key(place)))
    for (const Ref<NativeStack>& native : *known)
      if (native->is_current(place.frame_address)) return add_site(key, place, native.get());
  return nullptr;
}

void remember_native_stack(const Place& place, const NativeStack& stack) {
  if (++native_stacks_cached > kMostNativeStacks) {
    native_stacks = {};
    native_stacks_cached = 0;
  }
  native_stacks[native_key(place)].emplace_back(new NativeStack(stack));
}

void trim_sites() {
  const bool full = sites_cached > kMostSites;
  if (!full && PythonStack::code_deaths - deaths_at_sweep < kDeathsPerSweep) return;
  deaths_at_sweep = PythonStack::code_deaths;
  sites.erase_if([&](Ref<Site>& site) { return full || !site->stack->is_valid(); });
  sites_cached = sites.size();
  forget_python_stacks(!full);
  // Else generated code would leave a site behind in every record.
  for (NodeRecord& record : std::span(node_records, kNodeRecords))
    if (record.site && !record.site->stack->is_valid()) record = {};
}

}  // namespace graphtrace
