#include "host/figures.h"

#include <unistd.h>

#include <algorithm>
#include <ranges>

#include "compat/python.h"
#include "trace/blocks.h"
#include "trace/peaks.h"
#include "trace/torch_hooks.h"

namespace graphtrace::host {
namespace {

// oneDNN keeps a kernel for each shape that these ops have had.
bool has_run_onednn_ops() {
  Locked locked(tracer_lock);
  for (const Site* site = Site::all; site; site = site->next) {
    const std::string_view op = site->native && site->device == kCpu ? site->native->op : "";
    for (const char* part : {"conv", "mkldnn", "lstm"})
      if (op.find(part) != op.npos) return true;
  }
  return false;
}

// Of torch.empty() and the like. Sampled, since this is part of the job's pause.
int64_t untouched_tensor_bytes() {
  constexpr int64_t kSmallest = 32 << 20, kSamples = 32;
  constexpr size_t kMost = 64;
  std::vector<std::pair<int64_t, uint64_t>> large;
  if (Locked locked(tracer_lock); peaks::of(kCpu).live >= kSmallest)
    blocks.for_each([&](uint64_t address, const Block& block) {
      if (block.device == kCpu && block.size >= kSmallest) large.emplace_back(block.size, address);
    });
  std::ranges::sort(large, std::greater());
  int64_t untouched = 0;
  for (const auto& [size, address] : large | std::views::take(kMost))
    for (int64_t part = size / kSamples, at = part / 2; at < size; at += part)
      untouched += kernel::resident_bytes(reinterpret_cast<void*>(address + at), 1) ? 0 : part;
  return untouched;
}

int64_t compiled_graphs() {
  PyObject* codes = python::global("torch._dynamo.convert_frame", "output_codes");
  PyObject* seen = python::attribute(codes, "seen");
  return seen && PyList_Check(seen) ? Py_SIZE(seen) : 0;
}

}  // namespace

void Figures::read_mappings() {
  if (mappings_of) mappings = kernel::mapped_files(std::exchange(mappings_of, 0));
}

Figures figures_now() {
  return {.pid = getpid(),
          .resident = kernel::resident(),
          .tensors = tracer::counters().live_on_cpu,
          .untouched = untouched_tensor_bytes(),
          .pinned = hooks::pinned_bytes(),
          .mappings_of = getpid()};
}

void write(Wire& wire, const Figures& figures) {
  kernel::write(wire, figures.resident);
  int64_t mapped = 0;
  for (const kernel::Mapping& each : figures.mappings)
    mapped += each.is_shared_memory ? 0 : each.resident;
  wire.number("host.tensors", figures.tensors).number("host.pinned", figures.pinned);
  wire.number("host.pid", figures.pid).number("host.untouched", figures.untouched);
  wire.number("host.freed", figures.freed).number("host.mapped", mapped);
  wire.number("host.has_run_onednn_ops", has_run_onednn_ops());
  wire.number("host.compiled_graphs", compiled_graphs());
  wire.number("host.modules", PyDict_GET_SIZE(PyImport_GetModuleDict()));
}

}  // namespace graphtrace::host
