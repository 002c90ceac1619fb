// The table of live blocks, for the files that read it. All of it needs tracer_lock.
#pragma once

#include "support/hash_map.h"
#include "trace/sites.h"

namespace graphtrace {

struct Block {
  Ref<Site> site;  // null if older than tracing
  int64_t size = 0;
  uint64_t node = 0;
  uint64_t clock = 0;
  int32_t step = -1;
  Device device = kCpu;
};

inline auto& blocks = *new HashMap<Block>;

}  // namespace graphtrace
