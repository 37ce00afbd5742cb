// The checks of ucm/transfer/bounds.py for pools in CPU memory, where the scheduler thread would
// otherwise spend more on them than on the rest of a load.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "transfer/buffer.h"

namespace ucm::transfer {

// The ranges of the host tier that no part spans, in rising order.
struct Chunks {
  std::vector<i64> starts, ends;

  bool hold(std::span<const i64> offsets, i64 part_bytes) const {
    return std::ranges::all_of(offsets, [&](i64 offset) {
      const size_t after = std::ranges::upper_bound(starts, offset) - starts.begin();
      return offset == -1 || (after > 0 && offset <= ends[after - 1] - part_bytes);
    });
  }
};

// The page of each run of slots, unless one is not a whole page of the pool.
template <typename Slot>
std::optional<std::vector<i64>> page_numbers(const Slot* slots, i64 stride, size_t count,
                                             i64 page_size, i64 pool_pages) {
  std::vector<i64> pages(count);
  for (i64& page : pages) {
    page = slots[0] / page_size;
    if (page < 0 || page >= pool_pages) return std::nullopt;
    i64 wrong = 0;
    for (i64 i = 0; i < page_size; ++i) wrong |= slots[i * stride] ^ (page * page_size + i);
    if (wrong != 0) return std::nullopt;
    slots += page_size * stride;
  }
  return pages;
}

}  // namespace ucm::transfer
