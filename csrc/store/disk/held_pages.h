// Counts the room that one process's queued writes keep eviction from using.
#pragma once

#include "store/index/table.h"

namespace ucm {

// Eviction takes a prefix from its tail, so a pinned page also holds every page before it. Those
// count too, and each only once, however many queued pages follow it. The caller serialises calls.
class HeldPages {
 public:
  explicit HeldPages(Table& table);

  // Both tests go by the total of all processes, which is limited to half of the tier.
  bool has_room_for(uint64_t bytes) const;
  // Counts as many of the first pages as there is room for, and returns how many. They are pinned
  // pages of one size. If the table's lock stays taken, the pages before them go uncounted.
  size_t hold(std::span<const uint32_t> ids);
  void release(uint32_t id);

 private:
  struct Node {
    uint32_t holds;   // queued writes of it, and held pages that follow it
    uint32_t parent;  // as it was at the first hold
    uint32_t blocks;  // its size, in units of kAlignment
    uint32_t walk;    // the one towards the prefix's head that first held it
  };

  Table& table_;
  Mapping memory_;
  Node* nodes_;  // by entry id
  uint32_t walk_ = 0;
};

}  // namespace ucm
