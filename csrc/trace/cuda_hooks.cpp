#include <stdexcept>

#include "trace/torch_hooks.h"

#ifdef GRAPHTRACE_CUDA
#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <dlfcn.h>
#include <unistd.h>

#include "trace/listener.h"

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
  } else if (entry.action_ == cuda::TraceEntry::SEGMENT_ALLOC ||
             entry.action_ == cuda::TraceEntry::SEGMENT_MAP) {
    tracer::set_reserved(entry.device_, static_cast<int64_t>(entry.size_), true);
  } else if (entry.action_ == cuda::TraceEntry::SEGMENT_FREE ||
             entry.action_ == cuda::TraceEntry::SEGMENT_UNMAP) {
    tracer::set_reserved(entry.device_, -static_cast<int64_t>(entry.size_), true);
  }
}

void on_out_of_memory(int64_t device, size_t size, size_t, size_t) {
  if (listener::on_out_of_memory)
    listener::on_out_of_memory(static_cast<Device>(device), static_cast<int64_t>(size));
}

bool attached = false;  // neither hook can be detached
pid_t attached_in = 0;  // a forked child must not call CUDA

// The runtime is torch's own, and we are not linked to it.
template <class Function>
Function* runtime_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// Leaves both as they are on failure.
void read_device_memory(c10::DeviceIndex device, size_t& free, size_t& total) {
  static auto* const read = runtime_function<decltype(cudaMemGetInfo)>("cudaMemGetInfo");
  static auto* const exchange_mode =
      runtime_function<decltype(cudaThreadExchangeStreamCaptureMode)>(
          "cudaThreadExchangeStreamCaptureMode");
  if (!read || !exchange_mode) return;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // a CUDA graph may be recording
  const c10::DeviceIndex previous = c10::cuda::ExchangeDevice(device);
  exchange_mode(&mode);
  read(&free, &total);
  exchange_mode(&mode);
  static_cast<void>(c10::cuda::MaybeSetDevice(previous));
}

}  // namespace

void attach_to_cuda() {
  if (!attached) {
    cuda::attachAllocatorTraceTracker(on_event);
    cuda::attachOutOfMemoryObserver(on_out_of_memory);
    attached = true;
    attached_in = getpid();
  }
  tracer::adopt(cuda_blocks);
  for (c10::DeviceIndex device = 0; device < c10::cuda::device_count(); ++device)
    tracer::set_reserved(device, cuda::getDeviceStats(device).reserved_bytes[0].current, false);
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

std::vector<Segment> cuda_segments() {
  std::vector<Segment> found;
  if (attached_in != getpid()) return found;
  for (const auto& each : cuda::snapshot({0, 0}, /*include_traces=*/false).segments)
    found.push_back({each.device, each.address, static_cast<int64_t>(each.total_size),
                     static_cast<int64_t>(each.active_size),
                     each.owner_private_pool_id.first || each.owner_private_pool_id.second});
  return found;
}

std::vector<DeviceRoom> cuda_rooms() {
  std::vector<DeviceRoom> rooms;
  if (attached_in != getpid()) return rooms;
  for (c10::DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
    const auto stats = cuda::getDeviceStats(device);
    const int64_t allocated = stats.allocated_bytes[0].current;
    const int64_t reserved = stats.reserved_bytes[0].current;
    if (!stats.reserved_bytes[0].allocated) continue;  // asking would make a context
    size_t free = 0, total = 0;
    read_device_memory(device, free, total);
    const auto allowed = static_cast<int64_t>(cuda::getMemoryFraction(device) * total);
    rooms.push_back({device, static_cast<int64_t>(total), allocated, reserved,
                     std::min(allowed, reserved + static_cast<int64_t>(free)),
                     static_cast<int64_t>(free), stats.active_bytes[0].current > allocated});
  }
  return rooms;
}

int64_t pinned_bytes() {
  at::HostAllocator* allocator =
      attached_in == getpid() ? at::getHostAllocator(at::kCUDA) : nullptr;
  return allocator ? allocator->get_stats().allocated_bytes.current : 0;
}

}  // namespace graphtrace::hooks

#else

namespace graphtrace::hooks {

std::vector<tracer::OldBlock> cuda_blocks() {
  throw std::runtime_error("no CUDA headers were found when graphtrace was built");
}

void attach_to_cuda() { cuda_blocks(); }

std::vector<Segment> cuda_segments() { return {}; }

std::vector<DeviceRoom> cuda_rooms() { return {}; }

int64_t pinned_bytes() { return 0; }

}  // namespace graphtrace::hooks

#endif
