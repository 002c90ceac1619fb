#include "trace/tags.h"

#include "trace/blocks.h"
#include "trace/peaks.h"

namespace graphtrace {
namespace {

BlockRow copy(uint64_t address, const Block& block, Tags& tags) {
  return {address,     block.size,   block.node,
          block.clock, block.read(), tags.row_of(block.site.get()),
          block.step,  block.device};
}

}  // namespace

int32_t Tags::row_of(const Site* site) {
  if (!site) return -1;
  if (auto known = site_rows_.find(site->serial); known != site_rows_.end()) return known->second;
  const auto [first_frame, is_new] = first_frames_.emplace(site->stack->serial, frames.size());
  if (is_new)
    for (const auto& [code, line] : site->stack->frames)
      frames.push_back({strings.id(code->file), strings.id(code->function), line, code->author,
                        code->first_seen});
  const char* unwound_op = site->native ? site->native->op : "";
  const SiteRow row{first_frame->second,
                    static_cast<int32_t>(site->stack->frames.size()),
                    strings.id(site->dispatched_op.empty() ? unwound_op : site->dispatched_op),
                    strings.id(site->native ? site->native->landmark : ""),
                    strings.id(site->module_class),
                    row_of(site->forward.get()),
                    site->module,
                    site->module_type,
                    site->serial,
                    site->shrank,
                    site->backpropagated,
                    site->used,
                    site->live_bytes,
                    site->device,
                    site->phase};
  sites.push_back(row);
  return site_rows_[site->serial] = static_cast<int32_t>(sites.size() - 1);
}

LargeVector<BlockRow> Tags::live_blocks() {
  Locked locked(tracer_lock);
  LargeVector<BlockRow> rows;
  rows.reserve(blocks.size());
  blocks.for_each(
      [&](uint64_t address, Block& block) { rows.push_back(copy(address, block, *this)); });
  return rows;
}

std::optional<BlockRow> Tags::block_at(const void* address) {
  Locked locked(tracer_lock);
  const Block* block = address ? blocks.find(address_of(address)) : nullptr;
  if (!block) return std::nullopt;
  return copy(address_of(address), *block, *this);
}

void Tags::tag_nodes(LargeVector<NodeRow>& nodes) {
  Locked locked(tracer_lock);
  for (NodeRow& node : nodes) {
    if (const NodeRecord* record = find_record(node.key)) {
      node.site = row_of(record->site.get());
      node.step = record->step;
      node.backwards = static_cast<int32_t>(record->backwards);
      node.clock = record->clock;
      node.ran = record->ran;
    }
  }
}

void Tags::write(Wire& wire) const {
  wire.texts("strings", strings.all());
  // clang-format off
  wire.table("frames", frames)("file", &FrameRow::file)("function", &FrameRow::function)
      ("line", &FrameRow::line)("author", &FrameRow::author)("first_seen", &FrameRow::first_seen);
  wire.table("sites", sites)("first_frame", &SiteRow::first_frame)("depth", &SiteRow::depth)
      ("op", &SiteRow::op)("landmark", &SiteRow::landmark)("module_class", &SiteRow::module_class)
      ("module_address", &SiteRow::module)("module_type", &SiteRow::module_type)
      ("forward", &SiteRow::forward)("serial", &SiteRow::serial)("shrank", &SiteRow::shrank)
      ("backpropagated", &SiteRow::backpropagated)("used", &SiteRow::used)
      ("live_bytes", &SiteRow::live_bytes)("device", &SiteRow::device)("phase", &SiteRow::phase);
  // clang-format on
}

void Tags::write_peaks(Wire& wire) {
  struct Row {
    int32_t site, step;
    int64_t bytes, reserved;
    bool was_backpropagated;
  };
  std::vector<Row> rows;
  Locked locked(tracer_lock);
  for (const peaks::Level& level : peaks::levels)
    if (level.site)
      rows.push_back({row_of(level.site.get()), level.step, level.highest, level.reserved_then,
                      level.was_backpropagated});
  wire.table("peaks", rows)("site", &Row::site)("step", &Row::step)("bytes", &Row::bytes)(
      "reserved", &Row::reserved)("was_backpropagated", &Row::was_backpropagated);
}

void Tags::add_live_sites() {
  Locked locked(tracer_lock);
  for (const Site* site = Site::all; site; site = site->next)
    if (site->live_blocks) row_of(site);
}

}  // namespace graphtrace
