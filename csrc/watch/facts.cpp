#include "watch/facts.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>

#include "host/kernel.h"
#include "support/authors.h"
#include "support/clock.h"

namespace graphtrace::facts {
namespace {

constexpr const char* kSizeVariables[] = {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS"};
constexpr const char* kOtherVariables[] = {
    "RANK",         "LOCAL_RANK",   "NODE_RANK",           "OMPI_COMM_WORLD_RANK",
    "SLURM_PROCID", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"};

auto& current = *new Facts;
std::mutex lock;
PyObject* loaded_modules = nullptr;

int64_t integer(PyObject* number, int64_t otherwise) {
  return number && PyLong_CheckExact(number) ? PyLong_AsLongLong(number) : otherwise;
}

// Only of torch's own class, whose methods are native and talk to no other rank.
int64_t ask_group(PyObject* group, const char* method, int64_t otherwise) {
  if (!group || !std::string_view(Py_TYPE(group)->tp_name).starts_with("torch.")) return otherwise;
  PyObject* answer = PyObject_CallMethod(group, method, nullptr);
  const int64_t number = integer(answer, otherwise);
  Py_XDECREF(answer);
  PyErr_Clear();
  return number;
}

}  // namespace

Facts get() {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
  const std::lock_guard locked(lock);
  return current;
}

void set(Facts facts) {
  const std::lock_guard locked(lock);
  current = std::move(facts);
}

void refresh_identity() {
  using python::attribute, python::global;
  loaded_modules = PyImport_GetModuleDict();
  Identity identity = get().identity;  // the process group comes late, and goes early
  PyObject* group =
      attribute(global("torch.distributed.distributed_c10d", "_world"), "_default_pg");
  Py_XINCREF(group);  // the calls let go of the GIL
  identity.rank = ask_group(group, "rank", identity.rank);
  identity.world_size = ask_group(group, "size", identity.world_size);
  Py_XDECREF(group);

  identity.variables.clear();
  const auto read = [&](const char* name) {
    const char* value = std::getenv(name);
    if (value) identity.variables.push_back(std::string(name) + "=" + value);
    return value ? std::atoll(value) : 0;
  };
  for (const char* name : kOtherVariables) read(name);
  for (const char* name : kSizeVariables)
    identity.launched_size = std::max<int64_t>(identity.launched_size, read(name));
  if (PyObject* info = global("torch.utils.data._utils.worker", "_worker_info"); info != Py_None) {
    PyObject* id = attribute(info, "id");
    identity.worker = integer(id, identity.worker);
  }
  PyObject* name = attribute(global("multiprocessing.process", "_current_process"), "_name");
  if (name && PyUnicode_Check(name)) identity.name = python::utf8(name);

  Facts facts = get();
  facts.identity = std::move(identity);
  set(std::move(facts));
}

std::vector<python::Frame*> running_frames() {
  std::vector<python::Frame*> frames;
  PyThreadState* oldest = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  while (PyThreadState_Next(oldest)) oldest = PyThreadState_Next(oldest);
  python::Frame* own = python::own_top_frame();
  for (auto* frame = own ? own : python::top_frame(oldest); frame; frame = python::caller(frame))
    frames.push_back(frame);
  return frames;
}

void note_failure(Device device, int64_t size, const std::vector<python::Frame*>& innermost_first) {
  const tracer::Counters now = tracer::counters();
  Facts facts = get();
  Failure& failure = facts.failure;
  failure = {device, size, now.step, now.clock, seconds(CLOCK_REALTIME), failure.count + 1,
             {},     {},   {}};
  for (python::Frame* frame : innermost_first) {
    failure.files.push_back(python::utf8(python::code(frame)->co_filename));
    failure.functions.push_back(python::utf8(python::code(frame)->co_qualname));
    failure.lines.push_back({python::line(frame), author_of(failure.files.back())});
  }
  set(std::move(facts));
}

void write(Wire& wire, Occasion occasion) {
  const auto [identity, failure, pauses, at_start, cuda_note, is_forked] = get();
  const tracer::Counters now = tracer::counters();
  wire.number("occasion", occasion).number("time", seconds(CLOCK_REALTIME));
  wire.number("step", now.step).number("live", now.live).number("live_on_cpu", now.live_on_cpu);
  wire.number("clock", now.clock).number("backward_passes", now.backward_passes);
  wire.number("inherited_clock", is_forked ? at_start.clock : 0).number("is_forked", is_forked);
  // One word, which is safe to read without the GIL.
  wire.number("modules", reinterpret_cast<PyDictObject*>(loaded_modules)->ma_used);
  wire.number("reserved", tracer::reserved());
  kernel::write(wire, kernel::resident());
  wire.text("cuda_note", cuda_note).text("fault", tracer::fault);
  wire.texts("identity.variables", identity.variables).text("identity.name", identity.name);
  wire.number("identity.rank", identity.rank).number("identity.world_size", identity.world_size);
  wire.number("identity.worker", identity.worker);
  wire.number("pauses.count", pauses.count).number("pauses.seconds", pauses.seconds);
  wire.number("pauses.longest", pauses.longest);
  wire.number("failure.device", failure.device).number("failure.size", failure.size);
  wire.number("failure.step", failure.step).number("failure.clock", failure.clock);
  wire.number("failure.time", failure.time).number("failure.count", failure.count);
  wire.texts("failure_stack.file", failure.files)
      .texts("failure_stack.function", failure.functions);
  wire.table("failure_stack", failure.lines)("line", &Failure::Line::line)("author",
                                                                           &Failure::Line::author);
}

}  // namespace graphtrace::facts
