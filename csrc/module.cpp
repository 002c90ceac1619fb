// The Python bindings. graphtrace/runtime/native/extension.pyi describes them.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <malloc.h>

#include <span>

#include "capture/capture.h"
#include "capture/other_threads.h"
#include "capture/torch_objects.h"
#include "compat/python.h"
#include "trace/alarms.h"
#include "trace/event_log.h"
#include "trace/steps.h"
#include "trace/torch_hooks.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace graphtrace {
namespace {

auto& classes = *new KnownClasses;

// Rows to named NumPy columns.
template <class Row>
class Columns {
 public:
  template <class Allocator>
  explicit Columns(const std::vector<Row, Allocator>& rows) : rows_(rows) {}

  template <class Field>
  Columns& operator()(const char* name, Field Row::* field) {
    // Ids become signed, so that kNone reads as -1.
    const char* dtype = std::is_same_v<Field, bool> ? "?"
                        : sizeof(Field) == 1        ? "u1"
                        : sizeof(Field) == 2        ? "i2"
                        : sizeof(Field) == 4        ? "i4"
                                                    : "i8";
    py::array column(py::dtype(dtype), static_cast<py::ssize_t>(rows_.size()));
    auto* out = static_cast<Field*>(column.mutable_data());
    for (const Row& row : rows_) *out++ = row.*field;
    table[name] = column;
    return *this;
  }

  py::dict table;

 private:
  std::span<const Row> rows_;
};

py::dict columns_of(const Tags& tags) {
  py::list strings;
  for (const std::string& text : tags.strings.all())
    strings.append(py::reinterpret_steal<py::str>(
        PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogatepass")));
  // clang-format off
  return py::dict(
      "strings"_a = strings,
      "frames"_a = Columns(tags.frames)("file", &FrameRow::file)("function", &FrameRow::function)
          ("line", &FrameRow::line)("author", &FrameRow::author).table,
      "sites"_a = Columns(tags.sites)("first_frame", &SiteRow::first_frame)("depth", &SiteRow::depth)
          ("op", &SiteRow::op)("landmark", &SiteRow::landmark)
          ("module_class", &SiteRow::module_class)("module_address", &SiteRow::module)
          ("module_type", &SiteRow::module_type)("forward", &SiteRow::forward)
          ("shrank", &SiteRow::shrank)("backpropagated", &SiteRow::backpropagated)
          ("live_bytes", &SiteRow::live_bytes)("device", &SiteRow::device)
          ("phase", &SiteRow::phase).table);
  // clang-format on
}

py::dict capture_columns(bool list_cuda_blocks, uintptr_t subject, const py::list& ended_frames) {
  Request request{list_cuda_blocks, reinterpret_cast<PyObject*>(subject), {}};
  for (py::handle frame : ended_frames)
    if (python::Frame* inside = python::frame_inside(frame.ptr()))
      request.ended_frames.push_back(inside);
  if (python::Frame* exiting = alarms::exiting_frame) request.ended_frames.push_back(exiting);
  Heap heap;
  capture(heap, classes, request);
  py::dict result = columns_of(heap.tags);
  // clang-format off
  result["vertices"] = Columns(heap.vertices)("kind", &Vertex::kind)("flags", &Vertex::flags)
      ("type", &Vertex::type)("name", &Vertex::name)("author", &Vertex::author)
      ("address", &Vertex::address)("unseen", &Vertex::unseen).table;
  result["edges"] = Columns(heap.edges)("source", &Edge::source)("target", &Edge::target)
      ("link", &Edge::link)("label", &Edge::label)("sight", &Edge::sight).table;
  result["tensors"] = Columns(heap.tensors)("vertex", &TensorRow::vertex)
      ("buffer", &TensorRow::buffer)("shape", &TensorRow::shape)("dtype", &TensorRow::dtype)
      ("used", &TensorRow::used).table;
  result["nodes"] = Columns(heap.nodes)("vertex", &NodeRow::vertex)("key", &NodeRow::key)
      ("site", &NodeRow::site)("step", &NodeRow::step).table;
  result["buffers"] = Columns(heap.buffers)("vertex", &BufferRow::vertex)("size", &BufferRow::size)
      ("device", &BufferRow::device)("address", &BufferRow::address)("site", &BufferRow::site)
      ("step", &BufferRow::step)("node", &BufferRow::node)("clock", &BufferRow::clock)
      ("awaiting_stream", &BufferRow::awaiting_stream).table;
  // clang-format on
  result["settled"] = heap.settled;
  return result;
}

py::object tag_columns(py::handle tensor) {
  if (!PyType_IsSubtype(Py_TYPE(tensor.ptr()), classes.tensor))
    throw py::type_error(std::string("expected a tensor, not ") + Py_TYPE(tensor.ptr())->tp_name);
  Tags tags;
  const std::optional<BlockRow> block = tags.block_at(tensor_data(tensor.ptr()));
  if (!block || block->site < 0) return py::none();
  return py::make_tuple(columns_of(tags), block->site, block->step, block->node);
}

py::dict live_site_columns() {
  Tags tags;
  tags.add_live_sites();
  return columns_of(tags);
}

py::dict stop_log() {
  using event_log::Event;
  hooks::follow_backward(false);
  const std::unique_ptr<event_log::Log> log = event_log::stop();
  if (!log) throw std::runtime_error("no event log is running");
  py::dict result = columns_of(log->tags);
  // clang-format off
  result["events"] = Columns(log->events)("kind", &Event::kind)("device", &Event::device)
      ("site", &Event::site)("shape", &Event::shape)("dtype", &Event::dtype)
      ("address", &Event::address)("size", &Event::size)("node", &Event::node).table;
  // clang-format on
  result["overflowed"] = log->overflowed;
  return result;
}

PyTypeObject* kept_type(py::handle type) {
  return reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
}

void configure(const py::dict& types, const py::list& script_handles, py::handle module_call,
               py::handle set_eval_frame, const std::vector<std::pair<std::string, int>>& authors) {
  classes = {
      kept_type(types["tensor"]),    kept_type(types["parameter"]),    kept_type(types["storage"]),
      kept_type(types["context"]),   kept_type(types["module"]),       kept_type(types["array"]),
      kept_type(types["deque"]),     kept_type(types["lru_cache"]),    kept_type(types["local"]),
      kept_type(types["optimizer"]), kept_type(types["saved_tensor"]), {}};
  for (py::handle type : script_handles) classes.script_handles.push_back(kept_type(type));
  for (const auto& [prefix, author] : authors)
    author_rules.emplace_back(prefix, static_cast<Author>(author));
  alarms::WithoutDynamo::set_eval_frame = set_eval_frame.inc_ref().ptr();
  install_python_stacks(module_call.ptr());
  count_tensor_destructors(classes.tensor);
}

py::list live_instances(const py::tuple& bases) {
  std::vector<PyObject*> objects = tracked_objects();
  for (PyObject* object : python::frozen_objects()) objects.push_back(object);
  HashMap<bool> wanted;
  // Filled before any Python object is made, which could start a collection.
  std::vector<py::object> found;
  for (PyObject* object : objects) {
    const bool* known = wanted.find(address_of(Py_TYPE(object)));
    if (!known) {
      bool& answer = wanted[address_of(Py_TYPE(object))];
      for (py::handle base : bases)
        answer |= PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(base.ptr()));
      known = &answer;
    }
    if (*known) found.push_back(py::reinterpret_borrow<py::object>(object));
  }
  return py::cast(found);
}

py::tuple as_tuple(const tracer::Sample& sample) {
  return py::make_tuple(sample.time, sample.step, sample.live, sample.floor, sample.peak);
}

int64_t untraced_malloc_bytes() {
#if __GLIBC_PREREQ(2, 33)
  const struct mallinfo2 info = mallinfo2();
  const auto used = static_cast<int64_t>(info.uordblks + info.hblkhd);
  return std::max<int64_t>(used - tracer::counters().live_on_cpu, 0);
#else
  return 0;
#endif
}

}  // namespace
}  // namespace graphtrace

PYBIND11_MODULE(extension, module) {
  using namespace graphtrace;
  module.def("configure", configure);
  module.def("learn_storage_slices", [](py::handle whole, py::handle slice) {
    learn_storage_slices(whole.ptr(), slice.ptr());
  });
  module.def("author_of", [](std::string_view file) { return static_cast<int>(author_of(file)); });
  module.def("install", hooks::install);
  module.def("attach_to_cuda", hooks::attach_to_cuda);
  module.def("check_cuda", [] { hooks::cuda_blocks(); });
  module.def("start", tracer::start);
  module.def("stop", tracer::stop);
  module.def("is_on", tracer::is_on);
  module.def("set_deep", hooks::follow_ops);
  module.def("listen_to_steps", [](py::handle on_step, py::handle on_optimizer) {
    steps::listen(on_step.ptr(), on_optimizer.ptr());
    return py::reinterpret_steal<py::object>(steps::optimizer_hook());
  });
  module.def("follow_optimizer", steps::follow_optimizer);
  module.def("wake", steps::wake);
  module.def("step", [] {
    if (!steps::mark()) throw py::error_already_set();
  });
  module.def("step_quietly", [] { tracer::step(); });
  module.def("sample", [] { return as_tuple(tracer::sample()); });
  module.def("timeline", [] {
    py::list points;
    for (const tracer::Sample& sample : tracer::timeline()) points.append(as_tuple(sample));
    return points;
  });
  module.def("counters", [] {
    const tracer::Counters now = tracer::counters();
    return py::make_tuple(now.step, now.live, now.clock, now.last_backward);
  });
  module.def("untraced_malloc_bytes", untraced_malloc_bytes,
             py::call_guard<py::gil_scoped_release>());
  module.def("tag", tag_columns);
  module.def("live_sites", live_site_columns);
  module.def("capture", capture_columns);
  module.def("live_instances", live_instances);
  module.def("data_address",
             [](py::handle tensor) { return address_of(tensor_data(tensor.ptr())); });
  module.def("start_log", [] {
    event_log::start();
    hooks::follow_backward(true);
  });
  module.def("log_position", event_log::position);
  module.def("stop_log", stop_log);
  module.def("listen",
             [](py::handle listener, bool pile_ups) { alarms::listen(listener.ptr(), pile_ups); });
  module.def("take_pile_up", [] {
    const alarms::PileUp pile = alarms::take_pile_up();
    return py::make_tuple(pile.alarms, pile.born);
  });
  module.def("watch_frame_exit", alarms::watch_frame_exit);
}
