#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <unordered_map>

namespace graphtrace {

// The string table that columns refer to. Id 0 is the empty string.
class Strings {
 public:
  Strings() { id(""); }
  Strings(const Strings&) = delete;

  int32_t id(std::string_view text) {
    if (auto found = ids_.find(text); found != ids_.end()) return found->second;
    const auto next = static_cast<int32_t>(all_.size());
    ids_.emplace(all_.emplace_back(text), next);
    return next;
  }

  const std::deque<std::string>& all() const { return all_; }

 private:
  std::deque<std::string> all_;
  std::unordered_map<std::string_view, int32_t> ids_;
};

}  // namespace graphtrace
