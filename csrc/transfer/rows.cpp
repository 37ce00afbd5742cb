#include "transfer/rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ucm::transfer {
namespace {

// One part of one page. Several are copied side by side, a few lines of each in turn: that walks
// a pool of interleaved heads in address order, and gives the prefetcher more than one stream.
struct Lane {
  char* to;
  const char* from;
};

struct Rows {
  i64 count;
  i64 bytes;
  i64 to_stride;
  i64 from_stride;
};

constexpr i64 kLineBytes = 64;
constexpr size_t kMaxLanes = 16;

void copy_cached(std::span<const Lane> lanes, Rows rows) {
  for (i64 row = 0; row < rows.count; ++row) {
    for (const Lane& lane : lanes) {
      std::memcpy(lane.to + row * rows.to_stride, lane.from + row * rows.from_stride, rows.bytes);
    }
  }
}

#if defined(__x86_64__)

__attribute__((target("avx"))) inline void stream_line(char* to, const char* from) {
  const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + 1);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), low);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + 1, high);
}

__attribute__((target("avx"))) void stream_rows(std::span<const Lane> lanes, Rows rows) {
  constexpr i64 kTurnBytes = 4 * kLineBytes;
  for (i64 row = 0; row < rows.count; ++row) {
    for (i64 at = 0; at < rows.bytes; at += kTurnBytes) {
      const i64 bytes = std::min(kTurnBytes, rows.bytes - at);
      for (const Lane& lane : lanes) {
        char* to = lane.to + row * rows.to_stride + at;
        const char* from = lane.from + row * rows.from_stride + at;
        for (i64 i = 0; i < bytes; i += kLineBytes) stream_line(to + i, from + i);
      }
    }
  }
}

// Streaming stores pay only when they fill whole lines.
void copy_streaming(std::span<const Lane> lanes, Rows rows) {
  static const bool has_avx = __builtin_cpu_supports("avx");
  i64 bits = rows.bytes | rows.to_stride;
  for (const Lane& lane : lanes) bits |= reinterpret_cast<i64>(lane.to);
  (has_avx && bits % kLineBytes == 0 ? stream_rows : copy_cached)(lanes, rows);
}

void publish_streamed() { _mm_sfence(); }

#else

void copy_streaming(std::span<const Lane> lanes, Rows rows) { copy_cached(lanes, rows); }
void publish_streamed() {}

#endif

// From measurement: two sequential streams read faster than one, and more than eight slower.
size_t lane_count(size_t parts, bool to_pool) {
  return to_pool ? std::clamp<size_t>(parts, 2, 8) : std::min(2 * parts, kMaxLanes);
}

}  // namespace

void copy_pages(const Buffer& buffer, std::span<const i64> pages, std::span<const i64> offsets,
                i64 host_address, CopyMode mode) {
  const size_t parts = offsets.size() / pages.size();
  const size_t wanted = lane_count(parts, mode.to_pool);
  const auto copy = mode.streaming ? copy_streaming : copy_cached;
  Rows rows{buffer.rows, buffer.row_bytes, buffer.row_stride, buffer.row_bytes};
  if (!mode.to_pool) std::swap(rows.to_stride, rows.from_stride);

  std::array<Lane, kMaxLanes> lanes;
  size_t count = 0;
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (offsets[i] < 0) continue;
    char* host = reinterpret_cast<char*>(host_address + offsets[i] + buffer.start);
    char* pool = reinterpret_cast<char*>(buffer.address + pages[i / parts] * buffer.page_stride +
                                         static_cast<i64>(i % parts) * buffer.part_stride);
    lanes[count++] = mode.to_pool ? Lane{pool, host} : Lane{host, pool};
    if (count == wanted) {
      copy({lanes.data(), count}, rows);
      count = 0;
    }
  }
  if (count) copy({lanes.data(), count}, rows);
  if (mode.streaming) publish_streamed();
}

}  // namespace ucm::transfer
