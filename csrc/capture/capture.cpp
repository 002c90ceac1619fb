#include "capture/capture.h"

#include <algorithm>
#include <numeric>

#include "capture/buffers.h"
#include "capture/circumstances.h"
#include "capture/edge_names.h"
#include "capture/module_paths.h"
#include "host/fold.h"
#include "support/clock.h"

namespace graphtrace {
namespace {

// Most of a heap is code and configuration that leads to no tensor.
std::vector<bool> relevant_vertices(Heap& heap, Id subject) {
  std::vector<Id> last_edge(heap.vertices.size(), kNone), earlier_edge(heap.edges.size());
  for (Id at = 0; at < heap.edges.size(); ++at)
    earlier_edge[at] = std::exchange(last_edge[heap.edges[at].target], at);

  std::vector<bool> kept(heap.vertices.size());
  std::vector<Id> pending;
  const auto keep = [&](Id id) {
    if (id == kNone || kept[id]) return;
    kept[id] = true;
    pending.push_back(id);
  };
  keep(subject);
  const int32_t cuda_graph = heap.text("CUDAGraph");  // it has no tensor, but keeps a pool
  for (Id id = 0; id < kept.size(); ++id)
    if (heap.vertices[id].type == cuda_graph) keep(id);
  for (const TensorRow& tensor : heap.tensors) keep(tensor.vertex);
  for (const NodeRow& node : heap.nodes) keep(node.vertex);
  for (const BufferRow& buffer : heap.buffers) keep(buffer.vertex);
  for (size_t next = 0; next < pending.size(); ++next)
    for (Id at = last_edge[pending[next]]; at != kNone; at = earlier_edge[at])
      keep(heap.edges[at].source);
  return kept;
}

void compact(Heap& heap, const std::vector<bool>& kept) {
  std::vector<Id> new_id(kept.size(), kNone);
  Id count = 0;
  for (Id id = 0; id < kept.size(); ++id) {
    if (!kept[id]) continue;
    Vertex& vertex = heap.vertices[new_id[id] = count++] = heap.vertices[id];
    vertex.unseen = vertex.flags & kRoot ? 0 : std::max(vertex.unseen, 0);
    if (vertex.object) vertex.address = vertex.object;  // what id() gives
  }
  heap.vertices.resize(count);

  std::erase_if(heap.edges, [&](const Edge& edge) { return !kept[edge.target]; });
  for (Edge& edge : heap.edges) {
    edge.source = new_id[edge.source];
    edge.target = new_id[edge.target];
  }
  // Only a few edges, such as temporaries and aliases, were added out of order.
  const auto late = std::ranges::is_sorted_until(heap.edges, {}, &Edge::source);
  std::ranges::stable_sort(late, heap.edges.end(), {}, &Edge::source);
  std::ranges::inplace_merge(heap.edges, late, {}, &Edge::source);

  for (TensorRow& tensor : heap.tensors) {
    tensor.vertex = new_id[tensor.vertex];
    if (tensor.buffer != kNone) tensor.buffer = new_id[tensor.buffer];
  }
  for (NodeRow& node : heap.nodes) node.vertex = new_id[node.vertex];
  for (BufferRow& buffer : heap.buffers) buffer.vertex = new_id[buffer.vertex];
}

void write(Wire& wire, const Heap& heap) {
  heap.tags.write(wire);
  write_rows(wire, "vertices", heap.vertices);
  write_rows(wire, "edges", heap.edges);
  // clang-format off
  wire.table("tensors", heap.tensors)("vertex", &TensorRow::vertex)("buffer", &TensorRow::buffer)
      ("shape", &TensorRow::shape)("dtype", &TensorRow::dtype)("used", &TensorRow::used);
  wire.table("nodes", heap.nodes)("vertex", &NodeRow::vertex)("key", &NodeRow::key)
      ("site", &NodeRow::site)("step", &NodeRow::step)("clock", &NodeRow::clock)
      ("backwards", &NodeRow::backwards)("ran", &NodeRow::ran);
  wire.table("buffers", heap.buffers)("vertex", &BufferRow::vertex)("size", &BufferRow::size)
      ("device", &BufferRow::device)("address", &BufferRow::address)("site", &BufferRow::site)
      ("step", &BufferRow::step)("node", &BufferRow::node)("clock", &BufferRow::clock)
      ("read", &BufferRow::read)("awaiting_stream", &BufferRow::awaiting_stream);
  // clang-format on
}

}  // namespace

std::string capture(Request request) {
  if (request.host) request.host->read_mappings();
  Wire wire;
  const tracer::Counters counters = tracer::counters();
  wire.number("time", seconds(CLOCK_REALTIME)).number("step", counters.step);
  wire.number("clock", counters.clock).number("settled", request.others.have_settled());
  wire.text("fault", tracer::fault);
  const std::vector<tracer::Sample> timeline = tracer::timeline();
  tracer::write(wire, timeline);

  Heap heap;
  const std::vector<PyObject*> tracked = tracked_objects();
  PythonObjects python(heap, request.others, request.subject);
  std::optional<host::Sizes> sizes;
  if (request.host) sizes.emplace(python, request.host->mappings);
  python.walk(tracked, request.ended_frames);
  resolve_buffers(python, request.cuda_blocks);
  heap.tags.tag_nodes(heap.nodes);
  const std::vector<bool> kept =
      relevant_vertices(heap, request.subject ? heap.find(request.subject) : kNone);
  PublicNames names(tracked, known_classes.module);
  std::vector<bool> named = kept;
  std::optional<host::Fold> fold;
  if (sizes) fold.emplace(heap, *sizes).mark(named);
  name_edges(python, named, names);
  if (fold) fold->extract();
  compact(heap, kept);

  heap.tags.write_peaks(wire);
  write(wire, heap);
  write(wire, module_paths(tracked, known_classes.module));
  write_circumstances(wire, known_classes, tracked);
  write_bounds(wire, "bounds", heap.vertices, known_classes);
  if (fold) {
    fold->write(wire);
    write_bounds(wire, "host_bounds", fold->vertices(), known_classes);
    write(wire, *request.host);
  }
  return wire.end();
}

std::vector<python::Frame*> frames_inside(PyObject* frame_objects) {
  std::vector<python::Frame*> frames;
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(frame_objects); ++at)
    if (python::Frame* inside = python::frame_inside(PyList_GET_ITEM(frame_objects, at)))
      frames.push_back(inside);
  return frames;
}

}  // namespace graphtrace
