// Samples of the live bytes, merged in pairs so that there are never more than a page can show.
#pragma once

#include <algorithm>
#include <vector>

#include "trace/tracer.h"

namespace graphtrace {

class Timeline {
 public:
  using Sample = tracer::Sample;

  Timeline() { points_.reserve(kMostPoints); }  // or the watcher would see it grow

  const std::vector<Sample>& points() const { return points_; }

  void add(const Sample& sample) {
    if (samples_in_last_point_++ % samples_per_point_) {
      points_.back() = merge(points_.back(), sample);
      return;
    }
    if (points_.size() == kMostPoints) {
      for (size_t at = 0; at < kMostPoints / 2; ++at)
        points_[at] = merge(points_[2 * at], points_[2 * at + 1]);
      points_.resize(kMostPoints / 2);
      samples_per_point_ *= 2;
      samples_in_last_point_ = 1;
    }
    points_.push_back(sample);
  }

 private:
  static constexpr size_t kMostPoints = 1024;

  static Sample merge(const Sample& a, const Sample& b) {
    return {b.time, b.step, b.live, std::min(a.floor, b.floor), std::max(a.peak, b.peak)};
  }

  std::vector<Sample> points_;
  size_t samples_per_point_ = 1, samples_in_last_point_ = 0;
};

}  // namespace graphtrace
