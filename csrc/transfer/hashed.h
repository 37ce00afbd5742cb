// An offload that hashes the bytes on their way, which saves reading them all a second time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "transfer/buffer.h"

namespace ucm::transfer {

constexpr i64 kStripeBytes = 64;
// XXH3 treats inputs of up to 240 bytes differently.
constexpr i64 kLeastHashedBytes = 4 * kStripeBytes;

// Copies every buffer's share of one page to its parts, skipping those at offset -1, and gives each
// part's XXH3-64. The buffers are in the order of their `start`. Only for x86-64 with AVX2, rows of
// whole stripes, and parts of at least kLeastHashedBytes that are aligned to a stripe.
void gather_hashed(const Buffer* buffers, size_t buffer_count, i64 page, const i64* offsets,
                   size_t parts, i64 host_address, uint64_t* hashes);

}  // namespace ucm::transfer
