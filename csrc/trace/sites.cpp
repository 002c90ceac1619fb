#include "trace/sites.h"

#include <cstdlib>
#include <span>

#include "support/hash_map.h"

namespace graphtrace {
namespace {

constexpr size_t kMostSites = 1 << 16, kMostNativeStacks = 1 << 14, kDeathsPerSweep = 1 << 11;
constexpr size_t kNodeRecords = 1 << 18;

auto& sites = *new HashMap<Ref<Site>>;
auto& native_stacks = *new HashMap<std::vector<Ref<NativeStack>>>;
// Zeroed by the kernel, so that a page costs memory only once it is used.
const std::span<NodeRecord> records(static_cast<NodeRecord*>(std::calloc(kNodeRecords,
                                                                         sizeof(NodeRecord))),
                                    kNodeRecords);
uint64_t sites_made = 0, sites_cached = 0, native_stacks_cached = 0, deaths_at_sweep = 0;

uint64_t key_of(const Place& place, const void* frame_address) {
  uint64_t key = mix(place.walk.hash, address_of(frame_address));
  if (PyObject* module = place.walk.module)
    key = mix(key, address_of(module) + (address_of(Py_TYPE(module)) << 17));
  const auto flags = static_cast<uint64_t>(place.device + 1) << 2 | place.backward << 1;
  key = mix(key, address_of(place.forward) << 12 | flags | place.grad_mode);
  if (place.dispatched_op) key = mix(key, std::hash<std::string_view>()(place.dispatched_op));
  return key | 1;
}

uint64_t native_key(python::Frame* top, const void* frame_address) {
  return mix(mix(1, top ? address_of(python::instruction(top)) : 0), address_of(frame_address)) | 1;
}

Phase phase_of(const Place& place, const PythonStack& stack) {
  if (place.backward) return Phase::kBackward;
  if (!stack.in_optimizer) return Phase::kForward;
  // A closure's forward pass also runs under Optimizer.step, but with gradients on.
  const bool updating = !place.grad_mode || stack.frames[0].code->function.ends_with(".step");
  return updating ? Phase::kOptimizer : Phase::kForward;
}

Site* add_site(uint64_t key, const Place& place, NativeStack* native, uint64_t clock) {
  Ref<Site> site = new Site;
  site->stack = intern_python_stack(place.top, place.walk);
  site->native = native;
  site->born = clock;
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

Site* node_site(const Place& place, uint64_t clock) {
  const uint64_t key = key_of(place, nullptr);
  Site* site = cached(key);
  return site ? site : add_site(key, place, nullptr, clock);
}

Site* allocation_site(const Place& place, const void* frame_address, uint64_t clock) {
  const uint64_t key = key_of(place, frame_address);
  for (Site* site = cached(key); site; site = site->other_op.get())
    if (site->native->is_current()) return site;
  if (auto* known = native_stacks.find(native_key(place.top, frame_address)))
    for (const Ref<NativeStack>& native : *known)
      if (native->is_current()) return add_site(key, place, native.get(), clock);
  return nullptr;
}

void remember_native_stack(python::Frame* top, const void* frame_address, NativeStack stack) {
  if (++native_stacks_cached > kMostNativeStacks) {
    native_stacks = {};
    native_stacks_cached = 0;
  }
  native_stacks[native_key(top, frame_address)].emplace_back(new NativeStack(std::move(stack)));
}

NodeRecord& record_for(uint64_t node) {
  // One thread's nodes are neighbours, which is kind to the cache; threads start far apart.
  return records[(sequence_of(node) + thread_of(node) * 0x9E379) % kNodeRecords];
}

const NodeRecord* find_record(uint64_t node) {
  const NodeRecord& record = record_for(node);
  return record.node == node && record.site ? &record : nullptr;
}

void trim_sites() {
  const bool full = sites_cached > kMostSites;
  if (!full && PythonStack::code_deaths - deaths_at_sweep < kDeathsPerSweep) return;
  deaths_at_sweep = PythonStack::code_deaths;
  sites.erase_if([&](Ref<Site>& site) { return full || !site->stack->is_valid(); });
  sites_cached = sites.size();
  forget_python_stacks(!full);
  // Else generated code would leave a site behind in every record.
  for (NodeRecord& record : records)
    if (record.site && !record.site->stack->is_valid()) record = {};
}

}  // namespace graphtrace
