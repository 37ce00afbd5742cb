#include "store/disk/held_pages.h"

#include <sys/mman.h>

namespace ucm {

HeldPages::HeldPages(Table& table)
    : table_(table),
      memory_(-1, table.geometry.entries * sizeof(Node)),
      nodes_(reinterpret_cast<Node*>(memory_.data())) {
  // It is first touched with the index's lock, and a huge page can take milliseconds to get.
  ::madvise(memory_.data(), memory_.size(), MADV_NOHUGEPAGE);
}

bool HeldPages::has_room_for(uint64_t bytes) const {
  return table_.total(&Load::held_bytes) + bytes <= table_.header.data_bytes / 2;
}

size_t HeldPages::hold(std::span<const uint32_t> ids) {
  const uint64_t half = table_.header.data_bytes / 2;
  const uint64_t room = half - std::min(half, table_.total(&Load::held_bytes));
  uint64_t taken = 0;
  size_t count = 0;
  for (Table::Lock lock(table_); taken <= room && count < ids.size() && ids[count] != kNone;) {
    const uint32_t blocks = table_.shape_of(ids[count]).slot_bytes() / kAlignment;
    ++walk_;
    for (uint32_t id = ids[count++]; id != kNone && nodes_[id].holds++ == 0;) {
      taken += blocks * kAlignment;
      uint32_t parent = taken <= room && lock.goes_on() ? table_.policy.parent(id) : kNone;
      // Entries may have been reused while others had the lock, and must not make a circle.
      if (parent != kNone && nodes_[parent].walk == walk_) parent = kNone;
      nodes_[id] = {1, parent, blocks, walk_};
      id = parent;
    }
  }
  table_.load().held_bytes += taken;
  if (taken > room) release(ids[--count]);
  return count;
}

void HeldPages::release(uint32_t id) {
  uint64_t blocks = 0;
  for (; id != kNone && --nodes_[id].holds == 0; id = nodes_[id].parent)
    blocks += nodes_[id].blocks;
  table_.load().held_bytes -= blocks * kAlignment;
}

}  // namespace ucm
