#include "host/fold.h"

#include <algorithm>
#include <map>
#include <ranges>

namespace graphtrace::host {
namespace {

// A holder has at least this many bytes, and this share of the heap. So there are few of them.
constexpr int64_t kSmallest = 64 << 10, kSmallestShare = 4096;
constexpr int kDeepest = 24;
constexpr int64_t kMostNames = 16;  // a dict with more keys than this holds data
constexpr int64_t HolderRow::* kByCause[] = {&HolderRow::objects, &HolderRow::arrays,
                                             &HolderRow::figures, &HolderRow::mapped,
                                             &HolderRow::shared};

Author author_of_root(const Vertex& root) {
  if (root.kind == Kind::kFrame) {
    auto* frame = static_cast<python::Frame*>(const_cast<void*>(root.address));
    return author_of(python::utf8(python::code(frame)->co_filename));
  }
  if (root.kind != Kind::kNamespace) return Author::kRuntime;
  auto* globals = static_cast<PyObject*>(root.object);
  const std::string file = python::module_file(globals);
  PyObject* name = PyDict_GetItemString(globals, "__name__");
  const bool is_main = name && PyUnicode_Check(name) && python::utf8(name) == "__main__";
  return !file.empty() ? author_of(file) : is_main ? Author::kUser : Author::kRuntime;
}

void add(HolderRow& row, const HolderRow& part) {
  for (const auto field : kByCause) row.*field += part.*field;
  row.untouched += part.untouched;
  row.held_elsewhere += part.held_elsewhere;
  row.count += part.count;
}

}  // namespace

Fold::Fold(Heap& heap, Sizes& sizes) : heap_(heap), sizes_(sizes) {
  sizes.add_buffers();
  grow_tree();
  weigh();
  choose_holders();
  sum_up();
  own_ = {}, total_ = {}, row_of_ = {}, order_ = {};
}

void Fold::grow_tree() {
  const auto count = static_cast<Id>(heap_.vertices.size());
  first_edge_.assign(count, kNone);
  next_edge_.resize(heap_.edges.size());
  for (Id at = static_cast<Id>(heap_.edges.size()); at--;)
    next_edge_[at] = std::exchange(first_edge_[heap_.edges[at].source], at);
  edge_to_.assign(count, kNone);
  is_reached_.resize(count);
  order_.reserve(count);

  std::vector<Id> users_globals, users_frames, other_frames, other_globals;
  for (Id id = 0; id < count; ++id) {
    const Vertex& vertex = heap_.vertices[id];
    if (!(vertex.flags & kRoot)) continue;
    const bool is_users = author_of_root(vertex) == Author::kUser;
    (vertex.kind == Kind::kFrame ? (is_users ? users_frames : other_frames)
                                 : (is_users ? users_globals : other_globals))
        .push_back(id);
  }
  spread(users_globals);
  for (const Id frame : users_frames) spread({frame});
  for (const Id frame : other_frames) spread({frame});
  spread(other_globals);
  // What native code holds, and then garbage.
  for (const bool is_held : {true, false})
    for (Id id = 0; id < count; ++id)
      if (!is_reached_[id] && object(id) && (!is_held || heap_.vertices[id].unseen > 0))
        spread({id});
  first_edge_ = {}, next_edge_ = {};
}

void Fold::spread(const std::vector<Id>& roots) {
  size_t next = order_.size();
  for (const Id root : roots) is_reached_[root] = true, order_.push_back(root);
  for (; next < order_.size(); ++next) {
    for (Id at = first_edge_[order_[next]]; at != kNone; at = next_edge_[at]) {
      const Edge& edge = heap_.edges[at];
      if (is_reached_[edge.target] || !follows(edge)) continue;
      is_reached_[edge.target] = true;
      edge_to_[edge.target] = at;
      order_.push_back(edge.target);
    }
  }
}

// A class's attributes are not its instances', and a graph's memory is counted with the tensors.
bool Fold::follows(const Edge& edge) const {
  const Vertex &source = heap_.vertices[edge.source], &target = heap_.vertices[edge.target];
  if (target.kind == Kind::kNode) return false;
  return !own_[edge.target].is_class || source.kind == Kind::kNamespace;
}

void Fold::weigh() {
  total_.resize(own_.size());
  int64_t everything = 0;
  for (const Id id : order_ | std::views::reverse) {
    const int64_t resident = own_[id].data + static_cast<int64_t>(own_[id].objects);
    everything += resident;
    total_[id] += resident + own_[id].untouched;  // a buffer made in advance is followed from then
    if (parent(id) != kNone) total_[parent(id)] += total_[id];
  }
  smallest_ = std::max(kSmallest, everything / kSmallestShare);
}

// -1 unless it is a collection. A dict of attributes is none.
int64_t Fold::items_of(Id id) {
  if (!object(id) || heap_.vertices[id].kind == Kind::kNamespace) return -1;
  PyObject* owner = parent(id) == kNone ? nullptr : object(parent(id));
  return owner && python::existing_dict(owner) == object(id) ? -1 : sizes_.items(object(id));
}

Id Fold::keep(Id id) {
  if (row_of_[id] != kNone && holders_[row_of_[id]] == id) return row_of_[id];
  if (parent(id) != kNone) keep(parent(id));
  holders_.push_back(id);
  rows_.push_back(
      {.items = items_of(id), .is_dataset = object(id) && sizes_.is_dataset(object(id))});
  return row_of_[id] = static_cast<Id>(rows_.size() - 1);
}

void Fold::choose_holders() {
  row_of_.assign(own_.size(), kNone);
  std::vector<int> depths;
  std::vector<int64_t> largest_items;
  for (const Id id : order_) {
    const Id above = parent(id), row = above == kNone ? kNone : row_of_[above];
    bool is_holder = total_[id] >= smallest_;
    if (above != kNone) {
      row_of_[id] = row;
      if (row == kNone || holders_[row] != above) continue;
      if (total_[id] > largest_items[row])
        largest_items[row] = total_[id], rows_[row].item_type = heap_.vertices[id].type;
      const int64_t items = rows_[row].items;
      const bool has_names =
          items < 0 || (items <= kMostNames && python::is_any_dict(object(above)));
      const Kind kind = heap_.vertices[above].kind;
      is_holder &= has_names || 2 * total_[id] > total_[above];
      is_holder &= depths[row] < kDeepest && kind != Kind::kTensor && kind != Kind::kArray;
      is_holder &= !own_[above].is_figure;
    }
    if (!is_holder) continue;
    keep(id);
    depths.push_back(row == kNone ? 0 : depths[row] + 1);
    largest_items.push_back(0);
  }
}

// Marks what a second holder refers to, and keeps that one where it has most of a holder's items.
std::vector<bool> Fold::find_sharers() {
  std::vector<bool> is_shared(own_.size());
  std::map<std::pair<Id, Id>, int64_t> bytes;
  for (const Edge& edge : heap_.edges) {
    const Id row = row_of_[edge.target];
    if (row == kNone || holders_[row] == edge.target || row_of_[edge.source] == row) continue;
    if (is_shared[edge.target]) continue;
    is_shared[edge.target] = true;
    if (!is_reached_[edge.source] || rows_[row].items < 0) continue;
    const Id above = parent(edge.source);
    const bool is_item = above != kNone && items_of(above) > kMostNames;
    bytes[{row, is_item ? above : edge.source}] += total_[edge.target];
  }
  for (const auto& [pair, size] : bytes) {
    int depth = 0;
    for (Id at = pair.second; at != kNone && depth < kDeepest; at = parent(at)) ++depth;
    if (2 * size > total_[holders_[pair.first]] && depth < kDeepest) {
      const Id sharer = keep(pair.second);
      rows_[pair.first].sharer = sharer;
    }
  }
  return is_shared;
}

void Fold::sum_up() {
  std::vector<bool> is_shared = find_sharers(), in_figure(own_.size());
  for (const Id id : order_) {
    const Id above = parent(id), row = row_of_[id];
    const bool is_holder = row != kNone && holders_[row] == id;
    is_shared[id] = !is_holder && (is_shared[id] || (above != kNone && is_shared[above]));
    in_figure[id] = own_[id].is_figure || (above != kNone && in_figure[above]);
    const Size& own = own_[id];
    HolderRow part{.untouched = own.untouched, .count = own.count};
    part.*kByCause[in_figure[id] ? kFigures : kObjects] += static_cast<int64_t>(own.objects);
    part.*kByCause[in_figure[id] && own.cause == kArrays ? kFigures : own.cause] += own.data;
    part.held_elsewhere = is_shared[id] ? own.data + static_cast<int64_t>(own.objects)
                                        : static_cast<int64_t>(own.shared);
    add(whole_, part);
    if (row != kNone) add(rows_[row], part);
  }
  for (size_t row = rows_.size(); row--;)
    if (const Id above = parent(holders_[row]); above != kNone)
      add(rows_[row_of_[above]], rows_[row]);
  for (Id row = 0; row < rows_.size(); ++row)
    if (const Id above = parent(holders_[row]); above != kNone)
      edges_.push_back({row_of_[above], row, 0, Link::kUnnamed, Sight::kSeen});
}

void Fold::mark(std::vector<bool>& named) const {
  for (const Id id : holders_) named[id] = true;
}

void Fold::extract() {
  for (const Id id : holders_) {
    Vertex& vertex = vertices_.emplace_back(heap_.vertices[id]);
    vertex.unseen = parent(id) == kNone && !(vertex.flags & kRoot);
    if (vertex.object) vertex.address = vertex.object;
    if (vertex.kind >= Kind::kTensor && vertex.kind != Kind::kArray) vertex.kind = Kind::kObject;
  }
  for (Edge& edge : edges_) {
    const Edge& named = heap_.edges[edge_to_[holders_[edge.target]]];
    edge.link = named.link;
    edge.label = named.label;
  }
  std::ranges::stable_sort(edges_, {}, &Edge::source);
}

void Fold::write(Wire& wire) const {
  write_rows(wire, "host_vertices", vertices_);
  write_rows(wire, "host_edges", edges_);
  // clang-format off
  const auto table = [&](const char* name, const std::vector<HolderRow>& rows) {
    wire.table(name, rows)("objects", &HolderRow::objects)("arrays", &HolderRow::arrays)
        ("figures", &HolderRow::figures)("mapped", &HolderRow::mapped)
        ("shared", &HolderRow::shared)("untouched", &HolderRow::untouched)
        ("held_elsewhere", &HolderRow::held_elsewhere)("count", &HolderRow::count)
        ("items", &HolderRow::items)("item_type", &HolderRow::item_type)
        ("sharer", &HolderRow::sharer)("is_dataset", &HolderRow::is_dataset);
  };
  // clang-format on
  table("host_sizes", rows_);
  table("host_whole", {whole_});
}

}  // namespace graphtrace::host
