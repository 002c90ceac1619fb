// The host memory of Python's heap, as a tree of its few large holders. Each object belongs to the
// first path that reaches it, the user's names going first, and all else is folded into those.
#pragma once

#include "host/sizes.h"

namespace graphtrace::host {

// The columns are described in graphtrace/snapshots/schema.py. Each covers all that is below.
struct HolderRow {
  int64_t objects = 0, arrays = 0, figures = 0, mapped = 0, shared = 0;
  int64_t untouched = 0, held_elsewhere = 0, count = 0, items = -1;
  int32_t item_type = 0;
  Id sharer = kNone;
  bool is_dataset = false;
};

class Fold {
 public:
  // After buffers are resolved, and before edges are named.
  Fold(Heap& heap, Sizes& sizes);

  // Adds the vertices whose edges need names.
  void mark(std::vector<bool>& named) const;

  // After edges are named, and before the heap is compacted.
  void extract();

  void write(Wire& wire) const;
  const LargeVector<Vertex>& vertices() const { return vertices_; }

 private:
  void grow_tree();
  void spread(const std::vector<Id>& roots);
  bool follows(const Edge& edge) const;
  void weigh();
  void choose_holders();
  int64_t items_of(Id id);
  void sum_up();
  std::vector<bool> find_sharers();
  Id parent(Id id) const {
    return edge_to_[id] == kNone ? kNone : heap_.edges[edge_to_[id]].source;
  }
  PyObject* object(Id id) const { return static_cast<PyObject*>(heap_.vertices[id].object); }
  Id keep(Id id);

  Heap& heap_;
  Sizes& sizes_;
  LargeVector<Size>& own_ = sizes_.of;
  std::vector<Id> first_edge_, next_edge_;
  std::vector<Id> order_, edge_to_;  // parents come before their children
  std::vector<bool> is_reached_;
  std::vector<int64_t> total_;
  std::vector<Id> row_of_;  // of the nearest holder at or above a vertex
  std::vector<Id> holders_;
  std::vector<HolderRow> rows_;
  HolderRow whole_;
  int64_t smallest_ = 0;
  LargeVector<Vertex> vertices_;
  std::vector<Edge> edges_;
};

}  // namespace graphtrace::host
