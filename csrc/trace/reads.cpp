#include "trace/reads.h"

#include <ATen/core/IListRef.h>
#include <ATen/record_function.h>
#include <pthread.h>

#include "compat/tensor.h"
#include "trace/blocks.h"
#include "trace/elf.h"
#include "trace/event_log.h"
#include "trace/proofs.h"
#include "trace/torch_hooks.h"

namespace graphtrace::reads {
namespace {

constexpr size_t kFewestJoined = 3;

std::mutex switching;  // so that no fork lands while torch's table of callbacks is locked
at::CallbackHandle callback = 0;
std::atomic<int64_t> ops_left{0};
thread_local int joins_running = 0;

void note(const at::Tensor& tensor, bool by_join) {
  const c10::StorageImpl* storage = torch_compat::storage_of(*tensor.impl_);
  if (storage && storage->data_ptr_)
    tracer::was_read(storage->data_ptr_.get(), storage->data_ptr_.get_context(), by_join);
}

// Storing a tensor often passes it through one of these, which use none of its values.
bool only_passes_on(std::string_view op) {
  return op == "aten::detach" || op == "detach" || op == "aten::alias" || op == "aten::to";
}

template <class Visit>
void for_each_input(const at::RecordFunction& record, Visit visit) {
  for (const c10::IValue& input : record.inputs_) {
    if (input.isTensor()) visit(input.toTensor());
    if (input.isTensorList())
      for (const c10::IValue& item : input.toListRef()) visit(item.toTensor());
  }
}

void log(const at::RecordFunction& record) {
  using namespace torch_compat;
  event_log::op(record.name());
  for_each_input(record, [](const at::Tensor& tensor) {
    if (const c10::TensorImpl& impl = *tensor.impl_; data_of(impl))
      event_log::input(data_of(impl), used_bytes(impl), shape_of(impl), dtype_of(impl));
  });
}

std::unique_ptr<at::ObserverContext> on_op(const at::RecordFunction& record) {
  if (--ops_left <= 0) sample(0);
  if (event_log::follows_ops && hooks::is_outermost_in_forward(record)) log(record);
  if (!joins_running && tracer::is_on() && !only_passes_on(record.name()))
    for_each_input(record, [](const at::Tensor& tensor) { note(tensor, false); });
  return nullptr;
}

template <class Tensors, proofs::Proof kProof>
struct Join {
  static inline at::Tensor (*real)(Tensors, int64_t);

  static at::Tensor call(Tensors tensors, int64_t dimension) {
    proofs::note(kProof);
    if (tracer::is_on() && !joins_running && tensors.size() >= kFewestJoined)
      for (const at::Tensor& tensor : tensors) note(tensor, true);
    struct Running {
      Running() { ++joins_running; }
      ~Running() { --joins_running; }
    } const running;
    return real(tensors, dimension);
  }
};

}  // namespace

void install() {
  using Cat = Join<const at::ITensorListRef&, proofs::kCat>;
  using Stack = Join<at::TensorList, proofs::kStack>;
  elf::redirect("_ZN2at4_ops3cat4callERKN3c108IListRefINS_6TensorEEEl", Cat::call, Cat::real);
  elf::redirect("_ZN2at4_ops5stack4callEN3c108ArrayRefINS_6TensorEEEl", Stack::call, Stack::real);
  const auto release = [] { switching.unlock(); };
  pthread_atfork([] { switching.lock(); }, release, release);
}

void sample(int64_t ops) {
  const std::lock_guard lock(switching);
  ops_left = ops;
  if (ops && !callback)
    callback = at::addGlobalCallback(
        at::RecordFunctionCallback(on_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  if (!ops && callback) at::removeCallback(std::exchange(callback, 0));
}

}  // namespace graphtrace::reads
