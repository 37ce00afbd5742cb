// An offload that hashes the bytes on their way, which saves reading them all a second time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "transfer/buffer.h"

namespace ucm::transfer {

// Copies every buffer's share of one page to its parts, skipping those at offset -1, and gives each
// part's XXH3-64. The buffers are in the order of their `start`. On x86-64 it needs AVX2.
void gather_hashed(const Buffer* buffers, size_t buffer_count, i64 page, const i64* offsets,
                   size_t parts, i64 host_address, uint64_t* hashes);

}  // namespace ucm::transfer
