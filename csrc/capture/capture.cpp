#include "capture/capture.h"

#include <algorithm>
#include <numeric>

#include "capture/buffers.h"
#include "capture/edge_names.h"
#include "capture/other_threads.h"
#include "trace/torch_hooks.h"

namespace graphtrace {
namespace {

// Most of a heap is code and configuration that leads to no tensor.
std::vector<bool> relevant_vertices(const Heap& heap, Id subject) {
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
  // Only temporaries and aliases were added out of order.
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

}  // namespace

void capture(Heap& heap, const KnownClasses& classes, const Request& request) {
  const auto& [list_cuda_blocks, subject, ended_frames] = request;
  wait_for_tensor_destructors();
  // First, because it may run Python code. From here on the heap must not change.
  const std::vector<PyObject*> tracked = tracked_objects();
  const OtherThreads others = wait_for_other_threads();
  heap.settled = others.at_rest && !others.destroying_tensors;

  PythonObjects python(heap, classes, others);
  python.walk(tracked, ended_frames);
  resolve_buffers(python,
                  list_cuda_blocks ? hooks::cuda_blocks() : std::vector<tracer::OldBlock>());
  heap.tags.tag_nodes(heap.nodes);
  const std::vector<bool> kept = relevant_vertices(heap, subject ? heap.find(subject) : kNone);
  name_edges(python, kept);
  compact(heap, kept);
}

}  // namespace graphtrace
