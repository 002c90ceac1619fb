#include "trace/torch_hooks.h"

#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable.h>

#include "compat/python.h"
#include "compat/tensor.h"
#include "compat/torch.h"
#include "trace/elf.h"
#include "trace/event_log.h"
#include "trace/listener.h"
#include "trace/lock.h"
#include "trace/proofs.h"
#include "trace/reads.h"
#include "trace/saved_only.h"

namespace graphtrace::hooks {
namespace {

using torch::autograd::GraphTask;
using torch::autograd::ReadyQueue;
using torch::autograd::SavedVariable;
using torch_compat::key_of;

// Wraps the allocator that was there, so that torch.profiler still gets its reports.
struct TracingAllocator final : c10::Allocator {
  static inline c10::Allocator* inner;
  static inline c10::DeleterFnPtr inner_deleter;

  [[gnu::hot]] static void release(void* address) {
    if (address) tracer::freed(address);
    inner_deleter(address);
  }

  [[gnu::hot]] c10::DataPtr allocate(size_t size) override {
    if (!tracer::is_on()) return proofs::note(proofs::kAllocator), inner->allocate(size);
    c10::DataPtr data = allocate_or_report(size);
    if (data.get() && data.get() == data.get_context() &&
        data.compare_exchange_deleter(inner_deleter, release))
      tracer::allocated(data.get(), static_cast<int64_t>(size), kCpu, current_activity());
    return data;
  }

  static c10::DataPtr allocate_or_report(size_t size) try {
    return inner->allocate(size);
  } catch (const c10::Error&) {
    if (listener::on_out_of_memory) listener::on_out_of_memory(kCpu, static_cast<int64_t>(size));
    throw;
  }

  c10::DeleterFnPtr raw_deleter() const override { return inner_deleter ? release : nullptr; }
  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return inner->is_simple_data_ptr(data);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    inner->copy_data(to, from, size);
  }
};

c10::Allocator* const tracing_allocator = new TracingAllocator;

// The outermost op under each Python frame of this thread that has called one.
struct OpenOps {
  struct Op {
    const at::RecordFunction* record;
    python::Frame* frame;
  };
  Op ops[64];
  size_t count;
};
thread_local OpenOps open_ops;
thread_local SavedOnly saved_only;

std::unique_ptr<at::ObserverContext> on_op_start(const at::RecordFunction& record) {
  if (!tracer::is_on()) return nullptr;
  event_log::is_on() ? saved_only.poll() : saved_only.clear();
  OpenOps& open = open_ops;
  const OpenOps::Op op{&record, python::own_top_frame()};
  const bool nested = open.count && open.ops[open.count - 1].frame == op.frame;
  // Only operators have a schema; other records span a whole Function or graph.
  if (!nested && open.count < std::size(open.ops) &&
      !std::holds_alternative<std::string>(record.fn_))
    open.ops[open.count++] = op;
  return nullptr;
}

void on_op_end(const at::RecordFunction& record, at::ObserverContext*) {
  OpenOps& open = open_ops;
  if (open.count && open.ops[open.count - 1].record == &record) --open.count;
}

const char* dispatched_op() {
  const OpenOps& open = open_ops;
  if (!open.count || open.ops[open.count - 1].frame != python::own_top_frame()) return nullptr;
  return open.ops[open.count - 1].record->name();
}

// A node lets go of what it saved only after its own end has been reported.
std::unique_ptr<at::ObserverContext> on_backward_node_start(const at::RecordFunction&) {
  event_log::note(event_log::Kind::kRunning, nullptr, 0);
  if (const auto tell = listener::on_large_release; tell && event_log::take_large_release()) tell();
  return nullptr;
}

void on_backward_node_end(const at::RecordFunction&, at::ObserverContext*) {
  const auto node = torch::autograd::get_current_node();
  if (!node) return;
  event_log::note(event_log::Kind::kRan, nullptr, key_of(*node));
  if (const auto* accumulate = dynamic_cast<torch::autograd::AccumulateGrad*>(node.get())) {
    if (const auto* meta = torch::autograd::impl::get_autograd_meta(accumulate->variable))
      event_log::note(event_log::Kind::kGradient, torch_compat::data_of(*meta->grad_.impl_), 0);
  }
}

void set_callback(at::CallbackHandle& handle, bool enabled, at::RecordFunctionCallback callback) {
  if (enabled && !handle) handle = at::addGlobalCallback(callback);
  if (!enabled && handle) at::removeCallback(std::exchange(handle, 0));
}

// torch has no native hook for the events below, so its own calls to them are redirected.

// Every node but AccumulateGrad takes a sequence number as it is made.
uint64_t (*real_next_sequence_number)();
[[gnu::hot]] uint64_t next_sequence_number() {
  const uint64_t sequence = real_next_sequence_number();
  if (!tracer::is_on())
    proofs::note(proofs::kNodes);
  else if (!tracer::defer_node(sequence))
    tracer::node_created(node_key(at::RecordFunction::currentThreadId(), sequence),
                         current_activity());
  return sequence;
}

void (*real_save)(SavedVariable*, const at::Tensor&, bool, bool);
void save(SavedVariable* self, const at::Tensor& tensor, bool is_output, bool inplace_on_view) {
  real_save(self, tensor, is_output, inplace_on_view);
  proofs::note(proofs::kSaves);
  if (!event_log::is_on() || !self->data_.defined()) return;
  const c10::TensorImpl& kept = *self->data_.impl_;
  // A Python Function saves after its forward has run, so only its outputs know their node.
  const auto* meta = is_output ? torch::autograd::impl::get_autograd_meta(tensor) : nullptr;
  const uint64_t node = meta && meta->grad_fn_ ? key_of(*meta->grad_fn_)
                                               : node_key(at::RecordFunction::currentThreadId(),
                                                          at::sequence_number::peek() - 1);
  event_log::saved(torch_compat::data_of(kept), torch_compat::used_bytes(kept), node,
                   torch_compat::shape_of(kept), torch_compat::dtype_of(kept));
  saved_only.saved(self->data_);
}

auto& failed_queues = *new std::vector<std::weak_ptr<ReadyQueue>>;
void (*real_on_backward_error)(void*, const std::shared_ptr<GraphTask>&, const void*, void*);
void on_backward_error(void* engine, const std::shared_ptr<GraphTask>& task, const void* node,
                       void* error) {
  {
    Locked locked(tracer_lock);
    std::erase_if(failed_queues, [&](const auto& queue) {
      return queue.expired() || !(queue.owner_before(task->cpu_ready_queue_) ||
                                  task->cpu_ready_queue_.owner_before(queue));
    });
    failed_queues.push_back(task->cpu_ready_queue_);
  }
  real_on_backward_error(engine, task, node, error);
}

// torch.UntypedStorage(n), and so copy.deepcopy(), ask for the default allocator by name.
c10::Allocator* (*real_default_allocator)();
c10::Allocator* default_allocator() {
  proofs::note(proofs::kDefaultAllocator);
  c10::Allocator* allocator = real_default_allocator();
  return allocator == TracingAllocator::inner ? tracing_allocator : allocator;
}

// Memory that NumPy or DLPack lends is traced as a block of no size, under its context's address.
// That gives it a line and an age.
using Lend = c10::DataPtr(void*, std::function<void(void*)>, c10::Device);
Lend* real_lend;
c10::DeleterFnPtr real_give_back;
void give_back(void* context) {
  tracer::freed(context);
  real_give_back(context);
}
c10::DataPtr lend(void* address, std::function<void(void*)> deleter, c10::Device device) {
  proofs::note(proofs::kLending);
  c10::DataPtr data = real_lend(address, std::move(deleter), device);
  if (tracer::is_on() && data.compare_exchange_deleter(real_give_back, give_back))
    tracer::allocated(data.get_context(), 0, kCpu, current_activity());
  return data;
}

// So is a mapped file, which is what a DataLoader's batch in shared memory is.
decltype(mmap)* real_map;
decltype(munmap)* real_unmap;
std::atomic<bool> was_mapped{false};
void* map(void* hint, size_t size, int protection, int flags, int file, off_t offset) noexcept {
  void* address = real_map(hint, size, protection, flags, file, offset);
  was_mapped = true;
  if (file >= 0 && address != MAP_FAILED && tracer::is_on())
    tracer::allocated(address, 0, kCpu, current_activity());
  return address;
}
int unmap(void* address, size_t size) noexcept {
  if (was_mapped) proofs::note(proofs::kMapping);
  tracer::freed(address);
  return real_unmap(address, size);
}

using elf::redirect;

}  // namespace

void install() {
  if (!TracingAllocator::inner) {
    tracer::install();
    TracingAllocator::inner = c10::GetCPUAllocator();
    TracingAllocator::inner_deleter = TracingAllocator::inner->raw_deleter();
    c10::SetCPUAllocator(tracing_allocator);
    redirect("_ZN3c1022GetDefaultCPUAllocatorEv", default_allocator, real_default_allocator);
    if (redirect("_ZN5torch8autograd6Engine19thread_on_exceptionERK*", on_backward_error,
                 real_on_backward_error))
      proofs::note(proofs::kBackwardErrors);
    is_lent(nullptr);
    redirect("_ZN3c1029InefficientStdFunctionContext11makeDataPtrEPvSt8functionIFvS1_EENS_6DeviceE",
             lend, real_lend);
    if (redirect("munmap", unmap, real_unmap)) {
      redirect("mmap", map, real_map);
      redirect("mmap64", map, real_map);
    }
    reads::install();
  }
  // Each time, for the extensions of torch that have been loaded since.
  redirect("_ZN2at15sequence_number17get_and_incrementEv", next_sequence_number,
           real_next_sequence_number);
}

void hook_saves() {
  redirect("_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb", save, real_save);
}

bool is_lent(void (*deleter)(void*)) {
  if (!real_give_back)
    real_give_back =
        c10::InefficientStdFunctionContext::makeDataPtr(nullptr, {}, c10::kCPU).get_deleter();
  return deleter == real_give_back || deleter == give_back;
}

void follow_ops(bool enabled) {
  static at::CallbackHandle handle = 0;
  tracer::deep = enabled;
  set_callback(
      handle, enabled,
      at::RecordFunctionCallback(on_op_start, on_op_end).scopes({at::RecordScope::FUNCTION}));
}

void follow_backward(bool enabled) {
  static at::CallbackHandle handle = 0;
  saved_only.clear();
  if (enabled) hook_saves();
  set_callback(handle, enabled,
               at::RecordFunctionCallback(on_backward_node_start, on_backward_node_end)
                   .scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

bool is_outermost_in_forward(const at::RecordFunction& record) {
  const OpenOps& open = open_ops;
  return open.count && open.ops[open.count - 1].record == &record &&
         !torch::autograd::get_current_node();
}

[[gnu::hot]] tracer::Activity current_activity() {
  const auto node = torch::autograd::get_current_node();
  return {static_cast<bool>(node), node ? key_of(*node) : 0, c10::GradMode::is_enabled,
          tracer::deep.load(std::memory_order_relaxed) ? dispatched_op() : nullptr};
}

std::vector<std::shared_ptr<ReadyQueue>> failed_backward_queues() {
  std::vector<std::shared_ptr<ReadyQueue>> queues;
  Locked locked(tracer_lock);
  queues.reserve(failed_queues.size());
  for (const auto& queue : failed_queues)
    if (auto alive = queue.lock()) queues.push_back(std::move(alive));
  return queues;
}

}  // namespace graphtrace::hooks
