#include <stdexcept>

#include "trace/torch_hooks.h"

#ifdef GRAPHTRACE_CUDA
#include <c10/cuda/CUDACachingAllocator.h>

#include "trace/alarms.h"

namespace graphtrace::hooks {
namespace {

namespace cuda = c10::cuda::CUDACachingAllocator;

// Runs under the device's allocator lock: taking the GIL deadlocks, and throwing loses a segment.
void on_event(const cuda::TraceEntry& entry) noexcept {
  const auto* address = reinterpret_cast<const void*>(entry.addr_);
  if (entry.action_ == cuda::TraceEntry::ALLOC) {
    if (tracer::is_on())
      tracer::allocated(address, static_cast<int64_t>(entry.size_), entry.device_,
                        current_activity());
  } else if (entry.action_ == cuda::TraceEntry::FREE_COMPLETED) {
    tracer::freed(address);  // also when off: tags outlive tracing
  }
}

void on_out_of_memory(int64_t device, size_t size, size_t, size_t) {
  alarms::out_of_memory(static_cast<Device>(device), static_cast<int64_t>(size));
}

}  // namespace

void attach_to_cuda() {
  static bool attached = false;  // neither hook can be detached
  if (!attached) {
    cuda::attachAllocatorTraceTracker(on_event);
    cuda::attachOutOfMemoryObserver(on_out_of_memory);
    attached = true;
  }
  tracer::adopt(cuda_blocks);
}

std::vector<tracer::OldBlock> cuda_blocks() {
  std::vector<tracer::OldBlock> found;
  for (const auto& segment : cuda::snapshot({0, 0}, /*include_traces=*/false).segments) {
    uint64_t address = segment.address;
    for (const auto& block : segment.blocks) {
      if (block.active)
        found.push_back({address, static_cast<int64_t>(block.requested_size), segment.device,
                         /*awaiting_stream=*/!block.allocated});
      address += block.size;
    }
  }
  return found;
}

}  // namespace graphtrace::hooks

#else

namespace graphtrace::hooks {

std::vector<tracer::OldBlock> cuda_blocks() {
  throw std::runtime_error("no CUDA headers were found when graphtrace was built");
}

void attach_to_cuda() { cuda_blocks(); }

}  // namespace graphtrace::hooks

#endif
