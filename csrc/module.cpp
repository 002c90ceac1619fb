// The Python bindings. graphtrace/runtime/native/extension.pyi describes them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "capture/here.h"
#include "capture/module_paths.h"
#include "capture/public_names.h"
#include "capture/torch_objects.h"
#include "profile/lines.h"
#include "profile/variables.h"
#include "trace/event_log.h"
#include "trace/proofs.h"
#include "trace/reads.h"
#include "trace/sites.h"
#include "trace/steps.h"
#include "trace/torch_hooks.h"
#include "watch/watch.h"

namespace py = pybind11;

namespace graphtrace {
namespace {

py::bytes capture_message(bool list_cuda_blocks, uintptr_t subject, const py::list& ended_frames,
                          bool with_host) {
  return capture_here({.ended_frames = frames_inside(ended_frames.ptr()),
                       .subject = reinterpret_cast<PyObject*>(subject),
                       .host = with_host ? std::optional(host::figures_now()) : std::nullopt},
                      list_cuda_blocks);
}

py::bytes tag_message(py::handle tensor) {
  if (!PyType_IsSubtype(Py_TYPE(tensor.ptr()), known_classes.tensor))
    throw py::type_error(std::string("expected a tensor, not ") + Py_TYPE(tensor.ptr())->tp_name);
  Tags tags;
  const std::optional<BlockRow> block = tags.block_at(tensor_data(tensor.ptr()));
  if (!block || block->site < 0 || !block->size) return "";
  Wire wire;
  tags.write(wire);
  return wire.number("site", block->site)
      .number("step", block->step)
      .number("node", block->node)
      .end();
}

py::bytes live_sites_message() {
  Tags tags;
  tags.add_live_sites();
  Wire wire;
  tags.write(wire);
  return wire.end();
}

py::bytes module_paths_message() {
  Wire wire;
  {
    Locked locked(tracer_lock);
    wire.number("newest_site", Site::all ? Site::all->serial : 0);
  }
  write(wire, module_paths(tracked_objects(), known_classes.module));
  return wire.end();
}

py::bytes freed_by_variables(const py::list& variables) {
  std::vector<PyObject*> values;
  for (py::handle each : variables)
    values.push_back(variables::value_of(each[py::int_(0)].ptr(), each[py::int_(1)].ptr()));
  if (values.size() > 64) throw py::value_error("too many variables");
  return variables::freed_by(values);
}

PyTypeObject* kept_type(py::handle type) {
  return type.is_none() ? nullptr : reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
}

void configure(const py::dict& types, const py::list& script_handles, py::handle module_call,
               const std::vector<std::pair<std::string, int>>& authors,
               std::unordered_map<std::string, std::string> ops) {
  op_names = std::move(ops);
  const auto type = [&](const char* name) { return kept_type(types[name]); };
  known_classes = {type("tensor"),    type("parameter"),    type("storage"),
                   type("context"),   type("module"),       type("array"),
                   type("deque"),     type("lru_cache"),    type("local"),
                   type("optimizer"), type("saved_tensor"), type("queue"),
                   type("profiler"),  type("work"),         {}};
  for (py::handle each : script_handles) known_classes.script_handles.push_back(kept_type(each));
  for (const auto& [prefix, author] : authors)
    author_rules.emplace_back(prefix, static_cast<Author>(author));
  install_python_stacks(module_call.ptr(), PublicNames::outlive);
  count_tensor_destructors(known_classes.tensor);
}

void bind_tracing(py::module_& module) {
  module.def("install", hooks::install);
  module.def("hook_saves", hooks::hook_saves);
  module.def("hook_python", watch::install);
  module.def("proofs", [] { return proofs::found.load(); });
  module.def("attach_to_cuda", hooks::attach_to_cuda);
  module.def("check_cuda", [] { hooks::cuda_blocks(); });
  module.def("start", [] {
    tracer::start();
    watch::note_failures();
  });
  module.def("stop", [] {
    tracer::stop();
    reads::sample(0);
  });
  module.def("set_deep", hooks::follow_ops);
  module.def("sample_reads", reads::sample);
  module.def("optimizer_hook", [](py::handle traced_call) {
    PyObject* hook = steps::optimizer_hook(traced_call.ptr());
    if (!hook) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(hook);
  });
  module.def("count_optimizers", steps::count_optimizers);
  module.def("listen_to_steps", [](py::handle listener) { steps::listen(listener.ptr()); });
  module.def("step", [] {
    if (!steps::mark()) throw py::error_already_set();
  });
  module.def("step_quietly", [] { tracer::step(); });
  module.def("live_bytes", [] { return tracer::counters().live; });
}

void bind_profiling(py::module_& module) {
  module.def("start_log", [](bool with_ops) {
    event_log::start(with_ops);
    hooks::follow_backward(true);
  });
  module.def("drain_log", [] { return py::bytes(event_log::drain()); });
  module.def("log_names", [] { return py::bytes(event_log::names()); });
  module.def("stop_log", [] {
    lines::stop();
    hooks::follow_backward(false);
    event_log::stop();
  });
  module.def("follow_lines", [](py::handle listener, py::handle set_eval_frame, bool with_lines) {
    lines::follow(listener.ptr(), set_eval_frame.ptr(), with_lines);
  });
  module.def("variable", [](py::handle frame, py::str name) {
    PyObject* value = variables::value_of(frame.ptr(), name.ptr());
    return py::reinterpret_borrow<py::object>(value ? value : Py_None);
  });
  module.def("may_hold_memory", [](py::handle frame, py::str name) {
    PyObject* value = variables::value_of(frame.ptr(), name.ptr());
    return value && !holds_nothing(value) && !PyModule_Check(value) && !PyType_Check(value);
  });
  module.def("freed_by_variables", freed_by_variables);
  module.def("describe_failure", [](Device device, py::list frames) {
    return py::bytes(watch::describe_failure(device, frames_inside(frames.ptr())));
  });
}

void bind_watching(py::module_& module) {
  module.def("attach", [](std::string address, std::string token, uid_t owner) {
    watch::attach({std::move(address), std::move(token), owner});
  });
  module.def("listen_for_news", [](py::handle listener) { watch::listen(listener.ptr()); });
  module.def("end", [](const std::string& address, int ending, Device device, py::list frames) {
    watch::end(address, static_cast<captures::Ending>(ending), device, frames_inside(frames.ptr()));
  });
  module.def("hand_over", watch::hand_over);
  module.def("pause_watching", watch::set_paused);
  module.def("set_cuda_note", watch::set_cuda_note);
}

}  // namespace
}  // namespace graphtrace

PYBIND11_MODULE(extension, module) {
  using namespace graphtrace;
  module.def("configure", configure);
  module.def("learn_storage_slices", [](py::handle whole, py::handle slice) {
    learn_storage_slices(whole.ptr(), slice.ptr());
  });
  module.def("author_of",
             [](py::str file) { return static_cast<int>(author_of(python::utf8(file.ptr()))); });
  module.def("tag", tag_message);
  module.def("live_sites", live_sites_message);
  module.def("module_paths", module_paths_message);
  module.def("capture", capture_message);
  module.def("data_address",
             [](py::handle tensor) { return address_of(tensor_data(tensor.ptr())); });
  bind_tracing(module);
  bind_profiling(module);
  bind_watching(module);
}
