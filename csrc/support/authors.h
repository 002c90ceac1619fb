#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace graphtrace {

// Whose code a file is. Mirrored by graphtrace.snapshots.schema.Author.
enum class Author : uint8_t { kUser, kLibrary, kRuntime, kOurselves };

// File name prefixes, the most specific first. Set once, before any hook is installed.
inline auto& author_rules = *new std::vector<std::pair<std::string, Author>>;

inline Author author_of(std::string_view file) {
  if (file.find("/torchinductor_") != file.npos) return Author::kRuntime;
  for (const auto& [prefix, author] : author_rules)
    if (file.starts_with(prefix)) return author;
  return Author::kUser;
}

}  // namespace graphtrace
