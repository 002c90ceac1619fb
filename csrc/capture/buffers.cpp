#include "capture/buffers.h"

#include <algorithm>
#include <span>

namespace graphtrace {
namespace {

class Resolver {
 public:
  explicit Resolver(PythonObjects& python)
      : heap_(python.heap),
        ndarray_(python.types.classes.array),
        bearer_(heap_.vertices.size(), kNone) {}

  void run(const std::vector<tracer::OldBlock>& cuda_blocks) {
    load_blocks(cuda_blocks);
    for (const TensorRow& tensor : heap_.tensors) bearer_[tensor.vertex] = tensor.buffer;
    find_dlpack_exporters();
    bool any_shared = false;
    heap_.buffers.reserve(heap_.storages.size());
    for_each_prefetched(
        block_at_, heap_.storages, [&](const Span& span) { any_shared |= !claim(span); },
        [](const Span& span) { return span.address; });
    for (size_t at = 0; at < blocks_.size(); ++at)
      if (!claimed_[at] && blocks_[at].size) heap_.buffers.push_back(row(kNone, blocks_[at]));
    if (any_shared) merge_overlaps();

    for (BufferRow& buffer : heap_.buffers) {
      if (buffer.vertex == kNone) buffer.vertex = add_block(buffer.address, /*references=*/1);
    }
    for (TensorRow& tensor : heap_.tensors) tensor.buffer = bearer_of(tensor.buffer);
    count_array_views();
  }

 private:
  void load_blocks(const std::vector<tracer::OldBlock>& cuda_blocks) {
    blocks_ = heap_.tags.live_blocks();
    block_at_.reserve(blocks_.size());
    for_each_prefetched(
        block_at_, blocks_,
        [&](const BlockRow& row) { block_at_[row.address] = &row - &blocks_[0]; },
        [](const BlockRow& row) { return row.address; });
    for (const tracer::OldBlock& block : cuda_blocks) {
      if (!block_at_.find(block.address)) {
        block_at_[block.address] = blocks_.size();
        blocks_.push_back({.address = block.address, .size = block.size, .device = block.device});
      }
      blocks_[block_at_[block.address]].awaiting_stream = block.awaiting_stream;
    }
    claimed_.resize(blocks_.size());
  }

  BufferRow row(Id vertex, const BlockRow& block) {
    const int32_t device =
        block.device == kCpu ? cpu_ : heap_.text("cuda:" + std::to_string(block.device));
    return {vertex,        device,     block.site,  block.step, block.size,
            block.address, block.node, block.clock, block.read, block.awaiting_stream};
  }

  int64_t bytes_of(void* array) const { return integer_field(ndarray_, array, "nbytes"); }

  // DLPack hides its exporter. A NumPy array at the same address, with a reference that nothing
  // explains, is the one.
  void find_dlpack_exporters() {
    if (std::ranges::none_of(heap_.storages, &Span::from_dlpack)) return;
    HashMap<Id> array_at;
    for (Id id = 0; id < heap_.vertices.size(); ++id)
      if (const Vertex& vertex = heap_.vertices[id];
          vertex.kind == Kind::kArray && vertex.unseen > 0)
        if (const char* data = NumpyArray::of(vertex.object).data) array_at[address_of(data)] = id;
    for (Span& span : heap_.storages) {
      const Id* array = span.from_dlpack ? array_at.find(span.address) : nullptr;
      if (!array || heap_.vertices[*array].unseen <= 0) continue;
      heap_.connect(span.vertex, span.lender = *array, Link::kPart, heap_.text("array"));
      span.from_dlpack = false;
    }
  }

  // The lender's own span, and who lends that. `part` is what its borrower uses.
  Span span_of(Id lender, const Span& part) {
    auto* object = static_cast<PyObject*>(heap_.vertices[lender].object);
    if (heap_.vertices[lender].kind == Kind::kArray) {
      const NumpyArray& array = NumpyArray::of(object);
      const Id base = array.base && !array.owns_data() ? heap_.find(array.base) : kNone;
      return {lender, base, address_of(array.data), bytes_of(object), cpu_, array.owns_data()};
    }
    if (PyBytes_CheckExact(object))
      return {lender, kNone, address_of(PyBytes_AS_STRING(object)), Py_SIZE(object), cpu_, true};
    if (PyByteArray_CheckExact(object))
      return {lender,          kNone, address_of(PyByteArray_AS_STRING(object)),
              Py_SIZE(object), cpu_,  true};
    PyObject* viewed = PyMemoryView_Check(object) ? PyMemoryView_GET_BASE(object) : nullptr;
    return {lender, viewed ? heap_.find(viewed) : kNone, part.address, part.size, cpu_, false};
  }

  const BlockRow* lent_block(const Span& span) {
    constexpr uint64_t kSharedHeader = 64;  // of a mapping whose users are counted
    for (const uint64_t key : {span.context, span.address, span.address - kSharedHeader})
      if (const size_t* at = key ? block_at_.find(key) : nullptr; at && !blocks_[*at].size)
        return &blocks_[*at];
    return nullptr;
  }

  // Returns whether the memory is sure to be no other storage's.
  bool claim(Span span) {
    const BlockRow* lent = span.exclusive ? nullptr : lent_block(span);
    if (span.from_dlpack) {  // its exporter is unknown, and may have other names
      span.lender = add_block(span.address, /*references=*/2);
      heap_.connect(span.vertex, span.lender, Link::kPart, heap_.text("block"));
      bearer_[span.vertex] = span.lender;
      span.vertex = std::exchange(span.lender, kNone);
    }
    while (span.lender != kNone) {
      const Kind kind = heap_.vertices[span.lender].kind;
      bearer_[span.vertex] = span.lender;
      if (bearer_[span.lender] != kNone || (kind != Kind::kArray && kind != Kind::kObject))
        return true;
      span = span_of(span.lender, span);
    }
    bearer_[span.vertex] = span.vertex;
    const size_t* block = span.exclusive ? block_at_.find(span.address) : nullptr;
    if (block && blocks_[*block].size) {
      claimed_[*block] = true;
      heap_.buffers.push_back(row(span.vertex, blocks_[*block]));
    } else {
      BufferRow& buffer = heap_.buffers.emplace_back(row(span.vertex, lent ? *lent : BlockRow{}));
      std::tie(buffer.device, buffer.size, buffer.address) =
          std::tie(span.device, span.size, span.address);
    }
    return span.exclusive;
  }

  // DLPack and lazy clones alias memory through references that we cannot see.
  void merge_overlaps() {
    LargeVector<BufferRow> rows = std::exchange(heap_.buffers, {});
    std::ranges::sort(rows, {}, &BufferRow::address);
    for (size_t first = 0, end; first < rows.size(); first = end) {
      uint64_t limit = rows[first].address + rows[first].size;
      for (end = first + 1; end < rows.size() && rows[end].address < limit; ++end)
        limit = std::max(limit, rows[end].address + rows[end].size);
      const std::span group(&rows[first], end - first);
      BufferRow whole = *std::ranges::max_element(group, {}, &BufferRow::site);
      if (group.size() > 1) {
        whole.address = rows[first].address;
        whole.size = static_cast<int64_t>(limit - whole.address);
        whole.vertex = add_block(whole.address, 0);
        for (const BufferRow& alias : group) {
          if (alias.vertex == kNone) continue;
          heap_.connect(alias.vertex, whole.vertex, Link::kPart, heap_.text("block"));
          bearer_[alias.vertex] = whole.vertex;
        }
      }
      heap_.buffers.push_back(whole);
    }
  }

  // After tensor.numpy()[:, 0], only the slice keeps the whole array, and only that the tensor.
  void count_array_views() {
    struct Views {
      int64_t count = 0, bytes = 0;
    };
    HashMap<Views> of_array;
    HashMap<int64_t> used_of_tensor;
    for (const Vertex& vertex : heap_.vertices) {
      PyObject* whole = vertex.kind == Kind::kArray ? NumpyArray::of(vertex.object).base : nullptr;
      if (!whole || !PyObject_TypeCheck(whole, ndarray_)) continue;
      Views& views = of_array[address_of(whole)];
      views.bytes += bytes_of(vertex.object);
      PyObject* owner = NumpyArray::of(whole).base;
      if (++views.count == Py_REFCNT(whole) && owner && Py_REFCNT(owner) == 1)
        used_of_tensor[address_of(owner)] = views.bytes;
    }
    if (!used_of_tensor.size()) return;
    for (TensorRow& tensor : heap_.tensors)
      if (const int64_t* used =
              used_of_tensor.find(address_of(heap_.vertices[tensor.vertex].object)))
        tensor.used = *used;
  }

  Id add_block(uint64_t address, int references) {
    const Id id = heap_.add(Kind::kBlock, reinterpret_cast<const void*>(address), references);
    heap_.vertices[id].type = heap_.text("block");
    bearer_.push_back(id);
    return id;
  }

  Id bearer_of(Id id) const {
    // Bounded, because set_() can point a tensor at an array made from itself.
    for (int hops = 0; id != kNone && hops < 1000; id = bearer_[id], ++hops)
      if (bearer_[id] == id) return id;
    return kNone;
  }

  Heap& heap_;
  PyTypeObject* ndarray_;
  std::vector<Id> bearer_;  // the next vertex on the way to the one that has the bytes
  LargeVector<BlockRow> blocks_;
  std::vector<bool> claimed_;
  HashMap<size_t> block_at_;
  const int32_t cpu_ = heap_.text("cpu");
};

}  // namespace

void resolve_buffers(PythonObjects& python, const std::vector<tracer::OldBlock>& cuda_blocks) {
  Resolver(python).run(cuda_blocks);
}

}  // namespace graphtrace
