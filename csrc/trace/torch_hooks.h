// Connects the tracer to torch. No hook can be taken out safely, so each checks tracer::on.
#pragma once

#include <memory>
#include <vector>

#include "trace/tracer.h"

namespace at {
struct RecordFunction;
}

namespace torch::autograd {
struct ReadyQueue;
}

namespace graphtrace::hooks {

// Safe to repeat. proofs.h tells which hooks work.
void install();
void hook_saves();

// RecordFunction callbacks: around ops for deep tracing, around backward nodes for the event log.
void follow_ops(bool enabled);
void follow_backward(bool enabled);

// Needs follow_ops(), from before the caller's own callback was added.
bool is_outermost_in_forward(const at::RecordFunction& record);

tracer::Activity current_activity();

// Whether a storage with this deleter has an InefficientStdFunctionContext.
bool is_lent(void (*deleter)(void*));

// The queues in which a backward pass that raised may have left work.
std::vector<std::shared_ptr<torch::autograd::ReadyQueue>> failed_backward_queues();

// Call these only once CUDA is initialised. They throw where the allocator has no hooks.
void attach_to_cuda();
std::vector<tracer::OldBlock> cuda_blocks();

// What a device could still give this process.
struct DeviceRoom {
  Device device;
  int64_t total, allocated, reserved;
  int64_t limit;  // what torch may reserve, given its memory fraction and other users of the device
  int64_t free;
  bool has_blocks_awaiting_stream;
};

struct Segment {
  Device device;
  uint64_t address;
  int64_t size, allocated;
  bool in_pool;  // a CUDA graph's, or another private one
};
std::vector<Segment> cuda_segments();

// Of the devices that this process uses. Empty until attach_to_cuda() has succeeded.
std::vector<DeviceRoom> cuda_rooms();

// What CUDA's host allocator has pinned, in use or cached. It has no hook for single blocks.
int64_t pinned_bytes();

}  // namespace graphtrace::hooks
