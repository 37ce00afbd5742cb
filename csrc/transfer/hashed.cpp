// Built with -mavx2 on x86-64. It uses no templates, whose AVX2 copies the linker might share.
#include "transfer/hashed.h"

#include <cstring>

#define XXH_INLINE_ALL
#include <xxhash.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ucm::transfer {
namespace {

constexpr i64 kLineBytes = 64;
constexpr i64 kBlockBytes = 4096;
constexpr i64 kAheadBytes = 4096;
constexpr size_t kMaxWriters = 8;

i64 least(i64 a, i64 b) { return a < b ? a : b; }

// Writes one part, through a block that stays in the nearest cache while it is hashed.
struct Writer {
  XXH3_state_t state;
  alignas(kLineBytes) char block[kBlockBytes];
  char* to;
  i64 filled;

  void open(char* part) {
    XXH3_64bits_reset(&state);
    to = part;
    filled = 0;
  }

  // `ahead` is what will be read soon after `from`.
  void append(const char* from, i64 bytes, const char* ahead) {
    while (bytes > 0) {
      const i64 step = least(bytes, kBlockBytes - filled);
      const i64 streamed = stream(from, step, ahead);
      if (streamed < step) {
        std::memcpy(block + filled + streamed, from + streamed, step - streamed);
        std::memcpy(to + filled + streamed, from + streamed, step - streamed);
      }
      from += step, ahead += step, bytes -= step;
      if ((filled += step) == kBlockBytes) flush();
    }
  }

  // Copies whole lines past the caches, if they are aligned. Returns the bytes done.
  i64 stream([[maybe_unused]] const char* from, [[maybe_unused]] i64 bytes,
             [[maybe_unused]] const char* ahead) {
    i64 at = 0;
#if defined(__x86_64__)
    if (reinterpret_cast<uintptr_t>(to + filled) % kLineBytes != 0) return 0;
    char* const kept = block + filled;
    char* const stored = to + filled;
    for (; at + kLineBytes <= bytes; at += kLineBytes) {
      __builtin_prefetch(ahead + at, 0, 2);
      for (i64 half = at; half < at + kLineBytes; half += sizeof(__m256i)) {
        const __m256i value = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + half));
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(kept + half), value);
        _mm256_stream_si256(reinterpret_cast<__m256i*>(stored + half), value);
      }
    }
#endif
    return at;
  }

  void flush() {
    XXH3_64bits_update(&state, block, filled);
    to += filled;
    filled = 0;
  }
};

const char* row_address(const Buffer& buffer, i64 page, i64 part, i64 row) {
  return reinterpret_cast<const char*>(buffer.address + page * buffer.page_stride +
                                       part * buffer.part_stride + row * buffer.row_stride);
}

}  // namespace

void gather_hashed(const Buffer* buffers, size_t buffer_count, i64 page, const i64* offsets,
                   size_t parts, i64 host_address, uint64_t* hashes) {
  Writer writers[kMaxWriters];
  for (size_t first = 0; first < parts; first += kMaxWriters) {
    const i64 count = least(kMaxWriters, parts - first);
    const i64* offset = offsets + first;
    for (i64 i = 0; i < count; ++i)
      writers[i].open(reinterpret_cast<char*>(host_address + offset[i]));
    for (size_t index = 0; index < buffer_count; ++index) {
      const Buffer& buffer = buffers[index];
      // The pool's pages are short runs far apart, which no hardware prefetcher follows.
      const Buffer& next = buffers[least(index + 1, buffer_count - 1)];
      const i64 rows_ahead = least(buffer.rows, kAheadBytes / (count * buffer.row_bytes) + 1);
      for (i64 row = 0; row < buffer.rows; ++row) {
        const i64 later = row + rows_ahead;
        for (i64 i = 0; i < count; ++i) {
          if (offset[i] < 0) continue;
          const char* ahead = later < buffer.rows
                                  ? row_address(buffer, page, first + i, later)
                                  : row_address(next, page, first + i, later - buffer.rows);
          writers[i].append(row_address(buffer, page, first + i, row), buffer.row_bytes, ahead);
        }
      }
    }
    for (i64 i = 0; i < count; ++i) {
      writers[i].flush();
      hashes[first + i] = XXH3_64bits_digest(&writers[i].state);
    }
  }
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace ucm::transfer
