// The ownership graph while it is being built. The enums are mirrored, and explained, by
// graphtrace/snapshots/schema.py.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "support/authors.h"
#include "support/hash_map.h"
#include "trace/tags.h"

namespace graphtrace {

using Id = uint32_t;
inline constexpr Id kNone = UINT32_MAX;

enum class Kind : uint8_t {
  kObject,
  kNamespace,
  kFrame,
  kCell,
  kTensor,
  kNode,
  kStorage,
  kArray,
  kBlock,
  kScriptValue,
  kBackwardQueue,
};

enum Flag : uint8_t {
  kRoot = 1,
  kFrozen = 2,
  kModule = 4,
  kParameter = 8,
  kOptimizer = 16,
  kResettable = 32,
  kMapping = 64,
  kThreadLocal = 128,
};

enum class Link : uint8_t {
  kAttribute,
  kIndex,
  kKey,
  kItem,
  kDictKey,
  kInner,
  kClosure,
  kContent,
  kGradFn,
  kNext,
  kSaved,
  kData,
  kPart,
  kUnnamed,  // never leaves the capture
};

enum class Sight : uint8_t { kSeen, kHidden, kSeenIfSoleOwner, kSeenIfSourceUnowned };

struct Vertex {
  const void* address;
  void* object;    // the PyObject, where there is one
  int32_t unseen;  // the reference count, less the edges found so far
  int32_t type = 0, name = 0;
  Kind kind;
  uint8_t flags = 0;
  Author author = Author::kRuntime;
};

struct Edge {
  Id source, target;
  int32_t label;
  Link link;
  Sight sight;
};

struct TensorRow {
  Id vertex;
  Id buffer;  // its storage, until buffers are resolved
  int32_t shape, dtype;
  int64_t used;
};

// Memory that a storage or a NumPy array points at. It need not be the owner.
struct Span {
  Id vertex;
  Id lender = kNone;  // the vertex that it has the memory from
  uint64_t address;
  int64_t size;
  int32_t device;
  bool exclusive;  // straight from an allocator, so no other exclusive span overlaps it
  bool from_dlpack = false;
  uint64_t context = 0;  // under which lent memory is traced
};

struct BufferRow {
  Id vertex;
  int32_t device, site, step;
  int64_t size;
  uint64_t address, node, clock, read;
  bool awaiting_stream;
};

struct Heap {
  Id add(Kind kind, const void* address, int64_t references, void* object = nullptr) {
    const auto unseen = static_cast<int32_t>(std::min<int64_t>(references, INT32_MAX));
    vertices.push_back({.address = address, .object = object, .unseen = unseen, .kind = kind});
    return static_cast<Id>(vertices.size() - 1);
  }

  Id add_once(Kind kind, const void* address, int64_t references, void* object = nullptr) {
    const Id id = add(kind, address, references, object);
    ids[address_of(object ? object : address)] = id;
    return id;
  }

  // By the Python object's address, where the vertex has one.
  Id find(const void* address) {
    const Id* id = ids.find(address_of(address));
    return id ? *id : kNone;
  }

  void connect(Id source, Id target, Link link, int32_t label = 0, Sight sight = Sight::kHidden) {
    // A root lives whatever points at it, and an edge into one would keep the whole heap relevant.
    if (target == kNone || vertices[target].flags & kRoot) return;
    --vertices[target].unseen;
    edges.push_back({source, target, label, link, sight});
  }

  int32_t text(std::string_view string) { return tags.strings.id(string); }

  LargeVector<Vertex> vertices;
  LargeVector<Edge> edges;
  LargeVector<TensorRow> tensors;
  LargeVector<NodeRow> nodes;
  LargeVector<Span> storages;
  LargeVector<BufferRow> buffers;
  HashMap<Id> ids;
  Tags tags;
};

// clang-format off
inline void write_rows(Wire& wire, std::string_view name, std::span<const Vertex> vertices) {
  wire.table(name, vertices)("kind", &Vertex::kind)("flags", &Vertex::flags)
      ("type", &Vertex::type)("name", &Vertex::name)("author", &Vertex::author)
      ("address", &Vertex::address)("unseen", &Vertex::unseen);
}

inline void write_rows(Wire& wire, std::string_view name, std::span<const Edge> edges) {
  wire.table(name, edges)("source", &Edge::source)("target", &Edge::target)
      ("link", &Edge::link)("label", &Edge::label)("sight", &Edge::sight);
}
// clang-format on

}  // namespace graphtrace
