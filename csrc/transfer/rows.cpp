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

constexpr size_t kMaxLanes = 16;

void copy_cached(std::span<const Lane> lanes, Rows rows) {
  for (i64 row = 0; row < rows.count; ++row) {
    for (const Lane& lane : lanes) {
      std::memcpy(lane.to + row * rows.to_stride, lane.from + row * rows.from_stride, rows.bytes);
    }
  }
}

#if defined(__x86_64__)

constexpr i64 kLineBytes = 64;
constexpr i64 kTurnBytes = 4 * kLineBytes;

// A load stalls behind a recent store to the same address modulo 4096. So a turn loads everything
// before it stores, and the lanes of long rows work this far apart.
constexpr i64 kLaneGapBytes = 5 * kTurnBytes;

template <i64 kBytes>
__attribute__((target("avx"))) inline void stream(char* to, const char* from) {
  constexpr i64 kVectors = kBytes / sizeof(__m256i);
  __m256i vectors[kVectors];
  for (i64 i = 0; i < kVectors; ++i) {
    vectors[i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + i);
  }
  for (i64 i = 0; i < kVectors; ++i) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + i, vectors[i]);
  }
}

__attribute__((target("avx"))) void stream_rows(std::span<const Lane> lanes, Rows rows) {
  const i64 turns_end = rows.bytes / kTurnBytes * kTurnBytes;
  const i64 gap = turns_end > kLaneGapBytes ? kLaneGapBytes : 0;
  for (i64 row = 0; row < rows.count; ++row) {
    const i64 to = row * rows.to_stride, from = row * rows.from_stride;
    for (i64 turn = 0; turn < turns_end; turn += kTurnBytes) {
      i64 at = turn;
      for (const Lane& lane : lanes) {
        stream<kTurnBytes>(lane.to + to + at, lane.from + from + at);
        at += at + gap < turns_end ? gap : gap - turns_end;
      }
    }
    if (turns_end == rows.bytes) continue;
    for (const Lane& lane : lanes) {
      for (i64 at = turns_end; at < rows.bytes; at += kLineBytes) {
        stream<kLineBytes>(lane.to + to + at, lane.from + from + at);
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
