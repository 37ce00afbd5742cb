// The inner loops of the CPU copy.
#pragma once

#include <span>

#include "transfer/buffer.h"

namespace ucm::transfer {

struct CopyMode {
  bool to_pool;
  // Write past the caches. That saves reading the destination first, but it is a loss when the
  // bytes would have stayed in cache for whoever reads them next.
  bool streaming;
};

// Copies one buffer's share of some pages. `offsets` is [pages, parts], -1 for a part to skip.
// The bytes are visible to other threads after any later release operation.
void copy_pages(const Buffer& buffer, std::span<const i64> pages, std::span<const i64> offsets,
                i64 host_address, CopyMode mode);

}  // namespace ucm::transfer
