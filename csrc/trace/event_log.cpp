#include "trace/event_log.h"

#include <stdexcept>

#include "trace/blocks.h"
#include "trace/peaks.h"

namespace graphtrace::event_log {
namespace {

constexpr size_t kFull = 1 << 15, kMostEvents = 5'000'000, kMostLargeSavers = 1 << 12;
constexpr size_t kFullWithoutOps = 1 << 10;  // its reader may want to stop the program soon
constexpr int64_t kShareOfLarge = 64;

struct Event {
  Kind kind;
  Device device = kCpu;
  int32_t site = -1;
  int32_t lines = -1;  // the first site that had the same lines of the user's on its stack
  int32_t shape = 0, dtype = 0;
  uint64_t address = 0;
  int64_t size = 0;
  uint64_t node = 0;
};

struct SiteFacts {
  int32_t site = -1, lines = -1;
  bool is_printing = false;
};

struct Log {
  Tags tags;
  std::vector<Event> events;
  HashMap<SiteFacts> sites;  // by serial
  HashMap<int32_t> sites_by_lines;
  HashMap<bool> gradients, large_savers;
  bool overflowed = false, has_large_release = false;
};

Log* log = nullptr;

void add(const Event& event) {
  if (log->events.size() == kMostEvents) {
    log->overflowed = true;
    return;
  }
  log->events.push_back(event);
  if (!(log->events.size() % (follows_ops ? kFull : kFullWithoutOps)) && on_full) on_full();
}

SiteFacts facts_of(const Site* site) {
  if (!site) return {};
  if (const SiteFacts* known = log->sites.find(site->serial)) return *known;
  SiteFacts facts{log->tags.row_of(site)};
  uint64_t hash = 1;
  for (const auto& [code, line] : site->stack->frames) {
    facts.is_printing |= code->file.ends_with("/torch/_tensor_str.py");
    if (code->author == Author::kUser)
      hash = mix(hash + line, std::hash<std::string>()(code->file));
  }
  if (!log->sites_by_lines.find(hash | 1)) log->sites_by_lines[hash | 1] = facts.site;
  facts.lines = log->sites_by_lines[hash | 1];
  return log->sites[site->serial] = facts;
}

SiteFacts facts_of_node(uint64_t node) {
  const NodeRecord* record = node ? find_record(node) : nullptr;
  return facts_of(record ? record->site.get() : nullptr);
}

}  // namespace

void start(bool with_ops) {
  Locked locked(tracer_lock);
  if (log) throw std::runtime_error("another graphtrace.profile() is running");
  log = new Log;
  on = true;
  follows_ops = with_ops;
}

void stop() {
  Locked locked(tracer_lock);
  on = follows_ops = false;
  delete std::exchange(log, nullptr);
}

std::string drain() {
  std::unique_lock lock(tracer_lock);
  if (!log || log->events.empty()) return "";
  const std::vector<Event> events = std::exchange(log->events, {});
  const bool overflowed = log->overflowed;
  lock.unlock();
  Wire wire;
  // clang-format off
  wire.table("events", events)("kind", &Event::kind)("device", &Event::device)
      ("site", &Event::site)("lines", &Event::lines)("shape", &Event::shape)
      ("dtype", &Event::dtype)("address", &Event::address)("size", &Event::size)
      ("node", &Event::node);
  // clang-format on
  return wire.number("overflowed", overflowed).end();
}

std::string names() {
  Locked locked(tracer_lock);
  if (!log) throw std::runtime_error("no event log is running");
  Wire wire;
  log->tags.write(wire);
  return wire.end();
}

void allocated(uint64_t address, const Block& block) {
  const auto [site, lines, is_printing] = facts_of(block.site.get());
  if (is_printing) add({.kind = Kind::kPrinted, .lines = lines});
  add({Kind::kAllocated, block.device, site, lines, 0, 0, address, block.size, block.node});
}

void freed(uint64_t address, const Block& block) {
  if (log->gradients.find(address)) log->gradients.erase(address);
  add({.kind = Kind::kFreed, .device = block.device, .address = address, .size = block.size});
}

void was_read(uint64_t address) {
  if (address && log->gradients.find(address))
    add({.kind = Kind::kGradientRead, .address = address});
}

void stepped() { add({.kind = Kind::kStep}); }

void saved(const void* address, int64_t used_bytes, uint64_t node, std::string_view shape,
           std::string_view dtype) {
  Locked locked(tracer_lock);
  if (!log) return;
  const SiteFacts saver = facts_of_node(node);
  Strings& strings = log->tags.strings;
  add({Kind::kSaved, kCpu, saver.site, saver.lines, strings.id(shape), strings.id(dtype),
       address_of(address), used_bytes, node});
  const Block* block = address ? blocks.find(address_of(address)) : nullptr;
  if (!block || !block->node || kShareOfLarge * block->size < peaks::of(block->device).live) return;
  if (log->large_savers.size() > kMostLargeSavers) log->large_savers = {};
  log->large_savers[node];
}

void op(std::string_view name) {
  Locked locked(tracer_lock);
  if (log) add({.kind = Kind::kOp, .shape = log->tags.strings.id(name)});
}

void input(const void* address, int64_t used_bytes, std::string_view shape,
           std::string_view dtype) {
  Locked locked(tracer_lock);
  if (!log) return;
  Strings& strings = log->tags.strings;
  add({.kind = Kind::kInput,
       .shape = strings.id(shape),
       .dtype = strings.id(dtype),
       .address = address_of(address),
       .size = used_bytes});
}

void note(Kind kind, const void* address, uint64_t node) {
  Locked locked(tracer_lock);
  if (!log) return;
  if (kind == Kind::kGradient && address) log->gradients[address_of(address)];
  log->has_large_release |= node && log->large_savers.find(node);
  add({.kind = kind,
       .lines = facts_of_node(node).lines,
       .address = address_of(address),
       .node = node});
}

bool take_large_release() {
  Locked locked(tracer_lock);
  return log && std::exchange(log->has_large_release, false);
}

}  // namespace graphtrace::event_log
