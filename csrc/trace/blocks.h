// The table of live blocks, for the files that read it. All of it needs tracer_lock.
#pragma once

#include <bit>

#include "support/recency_map.h"
#include "trace/sites.h"

namespace graphtrace {

struct Block {
  Ref<Site> site;    // null if older than tracing
  int64_t size = 0;  // 0 for memory that another library lends to torch
  uint64_t node = 0;
  uint64_t clock = 0;
  int32_t step = -1;
  Device device = kCpu;
  uint16_t age_when_read = 0;  // on the clock, as the upper half of a float; 0 for never

  void set_read(uint64_t now) {
    age_when_read = std::bit_cast<uint32_t>(static_cast<float>(now - clock + 1)) >> 16;
  }
  uint64_t read() const {
    const auto age = std::bit_cast<float>(uint32_t{age_when_read} << 16);
    return age_when_read ? clock + static_cast<uint64_t>(age) : 0;
  }
};

inline auto& blocks = *new RecencyMap<Block>;

}  // namespace graphtrace
