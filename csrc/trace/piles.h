// Notices a site whose allocations pile up. This works in every phase of a job, with or without
// steps. All of it needs tracer_lock.
#pragma once

#include <algorithm>

#include "trace/sites.h"

namespace graphtrace::piles {

// A scalar may carry a graph, and lent memory has no size, so each block also counts for this much.
inline constexpr int64_t kBytesPerBlock = 1024;
inline constexpr int64_t kLarge = 16 << 20;

// The site that rang last, until the watcher takes it.
inline auto& rung = *new Ref<Site>;

inline int64_t weight(const Site& site) {
  return site.live_bytes + kBytesPerBlock * site.live_blocks;
}

inline int64_t next_alarm(int64_t weight) { return weight * (weight < kLarge ? 4 : 2); }

// Sixteen allocations, or as few as three large ones.
inline int64_t first_alarm(int64_t size) {
  const int64_t one = size + kBytesPerBlock;
  return std::min(16 * one, std::max(3 * one, 2 * kLarge));
}

inline bool has_piled_up(Site& site, int64_t size) {
  if (weight(site) < site.alarm_weight) [[likely]]
    return false;
  if (!site.alarm_weight) {
    site.alarm_weight = site.uncaptured_alarm_weight = first_alarm(size);
    return false;
  }
  site.alarm_weight = next_alarm(weight(site));
  if (site.stack->builds_module || site.phase == Phase::kOptimizer) return false;
  rung = &site;
  return true;
}

// A capture has seen every pile at its present height.
inline void captured() {
  for (Site* site = Site::all; site; site = site->next) {
    if (!site->alarm_weight || weight(*site) < site->uncaptured_alarm_weight) continue;
    site->alarm_weight = site->uncaptured_alarm_weight = next_alarm(weight(*site));
    site->was_captured = true;
  }
}

// Piles that rang when no capture was allowed will ring again.
inline void rearm() {
  for (Site* site = Site::all; site; site = site->next)
    site->alarm_weight = site->uncaptured_alarm_weight;
}

}  // namespace graphtrace::piles
