#include "store/disk/held_pages.h"

namespace ucm {

HeldPages::HeldPages(Table& table)
    : table_(table),
      memory_(-1, table.geometry.entries * sizeof(Node)),
      nodes_(reinterpret_cast<Node*>(memory_.data())) {}

bool HeldPages::has_room_for(uint64_t bytes) const {
  return table_.total(&Load::held_bytes) + bytes <= table_.header.data_bytes / 2;
}

size_t HeldPages::hold(std::span<const uint32_t> ids, bool is_locked) {
  const uint64_t half = table_.header.data_bytes / 2;
  const uint64_t room = half - std::min(half, table_.total(&Load::held_bytes));
  const auto parent_of = [&](uint32_t id) { return is_locked ? table_.policy.parent(id) : kNone; };
  uint64_t taken = 0;
  size_t count = 0;
  for (; count < ids.size() && ids[count] != kNone; ++count) {
    const uint64_t slot_bytes = table_.shape_of(ids[count]).slot_bytes();
    uint64_t bytes = 0;
    for (uint32_t id = ids[count]; id != kNone && nodes_[id].holds == 0 && taken + bytes <= room;
         id = parent_of(id)) {
      bytes += slot_bytes;
    }
    if (taken + bytes > room) break;
    taken += bytes;
    for (uint32_t id = ids[count]; id != kNone && nodes_[id].holds++ == 0; id = nodes_[id].parent) {
      nodes_[id].parent = parent_of(id);
      nodes_[id].blocks = slot_bytes / kAlignment;
    }
  }
  table_.load().held_bytes += taken;
  return count;
}

void HeldPages::release(uint32_t id) {
  uint64_t blocks = 0;
  for (; id != kNone && --nodes_[id].holds == 0; id = nodes_[id].parent)
    blocks += nodes_[id].blocks;
  table_.load().held_bytes -= blocks * kAlignment;
}

}  // namespace ucm
