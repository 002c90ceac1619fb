// Each device's live bytes, and the highest that they have been. All of it needs tracer_lock.
#pragma once

#include <algorithm>
#include <array>

#include "trace/sites.h"

namespace graphtrace::peaks {

struct Level {
  int64_t live = 0, highest = 0, reserved = 0;

  // When it was highest.
  Ref<Site> site;
  int64_t reserved_then = 0;
  int32_t step = 0;
  uint64_t newest_node = 0;
  bool was_backpropagated = false;  // a graph that was there then
};

inline auto& levels = *new std::array<Level, 129>;  // the CPU, then every DeviceIndex
inline uint64_t newest_node = 0, newest_awaiting_backward = 0;

inline Level& of(Device device) { return levels[device + 1]; }

inline void note(Level& level, Site* site, int32_t step) {
  level.highest = level.live;
  level.site = site;
  level.reserved_then = level.reserved;
  level.step = step;
  level.newest_node = newest_awaiting_backward = newest_node;
  level.was_backpropagated = false;
}

inline void on_running(uint64_t node) {
  if (node > newest_awaiting_backward) [[likely]]
    return;
  newest_awaiting_backward = 0;
  for (Level& level : levels) level.was_backpropagated |= node <= level.newest_node;
}

inline void restart() {
  for (Level& level : levels) {
    level.highest = level.live;
    level.site = {};
  }
}

}  // namespace graphtrace::peaks
