#include "trace/event_log.h"

#include <stdexcept>

#include "trace/blocks.h"

namespace graphtrace::event_log {
namespace {

constexpr size_t kMostEvents = 5'000'000;

Log* log = nullptr;

void add(const Event& event) {
  if (log->events.size() < kMostEvents)
    log->events.push_back(event);
  else
    log->overflowed = true;
}

}  // namespace

void start() {
  Locked locked(tracer_lock);
  if (log) throw std::runtime_error("another graphtrace.profile() is running");
  log = new Log;
  on = true;
}

size_t position() {
  Locked locked(tracer_lock);
  return log ? log->events.size() : 0;
}

std::unique_ptr<Log> stop() {
  Locked locked(tracer_lock);
  on = false;
  return std::unique_ptr<Log>(std::exchange(log, nullptr));
}

void allocated(uint64_t address, const Block& block) {
  const int32_t site = log->tags.row_of(block.site.get());
  add({Kind::kAllocated, block.device, site, 0, 0, address, block.size, block.node});
}

void freed(uint64_t address, const Block& block) {
  add({Kind::kFreed, block.device, -1, 0, 0, address, block.size, block.node});
}

void saved(const void* address, int64_t used_bytes, uint64_t node, std::string_view shape,
           std::string_view dtype) {
  Locked locked(tracer_lock);
  if (!log) return;
  const NodeRecord* record = find_record(node);
  Tags& tags = log->tags;
  add({Kind::kSaved, kCpu, tags.row_of(record ? record->site.get() : nullptr),
       tags.strings.id(shape), tags.strings.id(dtype), address_of(address), used_bytes, node});
}

void note(Kind kind, const void* address, uint64_t node) {
  Locked locked(tracer_lock);
  if (log) add({kind, kCpu, -1, 0, 0, address_of(address), 0, node});
}

}  // namespace graphtrace::event_log
