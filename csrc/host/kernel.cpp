#include "host/kernel.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <unordered_set>

#include "support/hash_map.h"

namespace graphtrace::kernel {
namespace {

constexpr uint64_t kSmallestMeasuredFile = 4 << 20;

// Not through stdio, whose lock a thread that the copy lacks may hold.
std::string contents(const std::string& path) {
  std::string text;
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return text;
  char chunk[1 << 14];
  for (ssize_t size; (size = read(file, chunk, sizeof chunk)) > 0;) text.append(chunk, size);
  close(file);
  return text;
}

int64_t figure(const std::string& text, std::string_view name, size_t from = 0) {
  const size_t at = text.find(name, from);
  return at == text.npos ? 0 : std::atoll(text.c_str() + at + name.size()) << 10;
}

bool is_shared_memory(std::string_view path) {
  const auto prefixes = {"/dev/shm/", "/dev/zero", "/memfd:", "/SYSV"};
  return std::ranges::any_of(prefixes, [&](const char* each) { return path.starts_with(each); });
}

// Reads maps or smaps. Only the second has resident sizes.
std::vector<Mapping> parse(const std::string& text, bool has_sizes) {
  std::vector<std::pair<std::string_view, Mapping>> found;
  std::unordered_set<std::string_view> code;
  for (size_t start = 0, end; (end = text.find('\n', start)) != text.npos; start = end + 1) {
    const std::string_view line(&text[start], end - start);
    const size_t slash = line.find(" /");
    if (slash == line.npos) continue;
    const std::string_view path = line.substr(slash + 1);
    char* rest;
    Mapping mapping{std::strtoull(line.data(), &rest, 16), 0, 0, is_shared_memory(path)};
    mapping.end = std::strtoull(rest + 1, &rest, 16);
    if (rest[3] == 'x') code.insert(path);
    if (has_sizes)
      mapping.resident = figure(text, "\nRss:", end) - figure(text, "\nAnonymous:", end);
    if (mapping.is_shared_memory || !path.starts_with("/dev/")) found.emplace_back(path, mapping);
  }
  std::vector<Mapping> files;
  for (const auto& [path, mapping] : found)
    if (!code.contains(path)) files.push_back(mapping);
  return files;
}

}  // namespace

Resident resident() {
  const std::string status = contents("/proc/self/status");
  return {figure(status, "\nRssAnon:"), figure(status, "\nRssFile:"),
          figure(status, "\nRssShmem:")};
}

void write(Wire& wire, const Resident& resident) {
  wire.number("resident.anonymous", resident.anonymous).number("resident.file", resident.file);
  wire.number("resident.shared", resident.shared);
}

int64_t resident_bytes(const void* address, int64_t size) {
  const auto page = static_cast<uint64_t>(getpagesize());
  const uint64_t end = address_of(address) + size;
  unsigned char states[1 << 14];
  uint64_t pages = 0;
  for (uint64_t at = address_of(address) & -page; at < end; at += sizeof states * page) {
    const uint64_t count = std::min<uint64_t>((end - at + page - 1) / page, sizeof states);
    if (mincore(reinterpret_cast<void*>(at), count * page, states)) return size;
    pages += std::count_if(states, states + count, [](unsigned char state) { return state & 1; });
  }
  return std::min(size, static_cast<int64_t>(pages * page));
}

std::vector<Mapping> mapped_files(pid_t pid) {
  const std::string folder = "/proc/" + std::to_string(pid);
  const std::vector<Mapping> files = parse(contents(folder + "/maps"), false);
  const auto is_large = [](const Mapping& each) {
    return !each.is_shared_memory && each.end - each.start >= kSmallestMeasuredFile;
  };
  return std::ranges::any_of(files, is_large) ? parse(contents(folder + "/smaps"), true) : files;
}

int64_t trim_malloc() {
  const int64_t before = resident().anonymous;
  malloc_trim(0);
  return std::max<int64_t>(before - resident().anonymous, 0);
}

}  // namespace graphtrace::kernel
