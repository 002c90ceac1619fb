// Copies of the tracer's tables, as plain rows.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "support/authors.h"
#include "support/large_vector.h"
#include "support/strings.h"
#include "support/wire.h"
#include "trace/tracer.h"

namespace graphtrace {

struct Site;

// The columns are described in graphtrace/snapshots/schema.py.
struct FrameRow {
  int32_t file, function, line;
  Author author;
  double first_seen;  // when its code first allocated
};

struct SiteRow {
  int32_t first_frame, depth, op, landmark, module_class, forward;
  uint64_t module, module_type, serial, shrank, backpropagated, used;
  int64_t live_bytes;
  Device device;
  Phase phase;
};

struct BlockRow {
  uint64_t address = 0;
  int64_t size = 0;
  uint64_t node = 0, clock = 0, read = 0;
  int32_t site = -1, step = -1;
  Device device = kCpu;
  bool awaiting_stream = false;
};

struct NodeRow {
  uint64_t key;
  uint32_t vertex;
  int32_t site = -1, step = -1, backwards = -1;
  uint64_t clock = 0;
  bool ran = false;
};

// Gathers the sites that the rows it hands out refer to. Each method takes tracer_lock itself.
class Tags {
 public:
  LargeVector<BlockRow> live_blocks();
  std::optional<BlockRow> block_at(const void* address);
  void tag_nodes(LargeVector<NodeRow>& nodes);
  void add_live_sites();
  void write_peaks(Wire& wire);

  // The strings, frames and sites. Add no string after this.
  void write(Wire& wire) const;

  // Needs tracer_lock.
  int32_t row_of(const Site* site);

  Strings strings;
  std::vector<SiteRow> sites;
  std::vector<FrameRow> frames;

 private:
  // By serial number: a site's address may be reused once the lock is released.
  std::unordered_map<uint64_t, int32_t> site_rows_, first_frames_;
};

}  // namespace graphtrace
