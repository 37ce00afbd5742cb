// Built with -mavx2 on x86-64. It uses no templates, whose AVX2 copies the linker might share.
//
// This is XXH3-64's loop for long inputs, fed from the registers of the copy, so that its
// arithmetic runs while the next loads wait for memory. The library's streaming interface can only
// alternate with the copy, which is a third slower.
#include "transfer/hashed.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include <cstring>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ucm::transfer {
namespace {

constexpr i64 kAheadBytes = 4096;
constexpr size_t kMaxWriters = 8;

// Constants of the XXH3 specification.
constexpr i64 kSecretBytes = 192;
constexpr i64 kBlockStripes = 16;
constexpr i64 kScrambleAt = kSecretBytes - kStripeBytes, kLastStripeAt = kScrambleAt - 7;
constexpr i64 kMergeAt = 11;
constexpr uint64_t kPrimes32[] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D};
constexpr uint64_t kPrimes64[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                                  0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5};
constexpr uint64_t kAvalanchePrime = 0x165667919E3779F9;

i64 least(i64 a, i64 b) { return a < b ? a : b; }

__m256i load(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

// Copies half a stripe past the caches, and adds it to four of the sums.
__m256i absorb(__m256i sums, char* to, const char* from, const char* secret) {
  const __m256i data = load(from);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), data);
  const __m256i keyed = data ^ load(secret);
  const __m256i product = _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32));
  const __m256i neighbours = _mm256_shuffle_epi32(data, _MM_SHUFFLE(1, 0, 3, 2));
  return _mm256_add_epi64(sums, _mm256_add_epi64(product, neighbours));
}

__m256i scramble(__m256i sums, const char* secret) {
  const __m256i mixed = sums ^ _mm256_srli_epi64(sums, 47) ^ load(secret);
  const __m256i prime = _mm256_set1_epi64x(kPrimes32[0]);
  const __m256i upper = _mm256_mul_epu32(_mm256_srli_epi64(mixed, 32), prime);
  return _mm256_add_epi64(_mm256_mul_epu32(mixed, prime), _mm256_slli_epi64(upper, 32));
}

// Writes one part.
struct Writer {
  __m256i sums[2];
  char* part;
  i64 stripes_done;

  void open(char* address) {
    const uint64_t first[] = {kPrimes32[2], kPrimes64[0], kPrimes64[1], kPrimes64[2],
                              kPrimes64[3], kPrimes32[1], kPrimes64[4], kPrimes32[0]};
    std::memcpy(sums, first, sizeof sums);
    part = address;
    stripes_done = 0;
  }

  // `ahead` is what will be read soon after `from`.
  void append(const char* from, i64 bytes, const char* ahead, i64 last_stripe, const char* secret) {
    __m256i low = sums[0], high = sums[1];
    i64 stripe = stripes_done;
    char* const to = part + stripe * kStripeBytes;
    for (i64 at = 0; at < bytes; at += kStripeBytes, ++stripe) {
      __builtin_prefetch(ahead + at, 0, 2);
      const i64 place = stripe & (kBlockStripes - 1);
      const char* key = secret + (stripe == last_stripe ? kLastStripeAt : 8 * place);
      low = absorb(low, to + at, from + at, key);
      high = absorb(high, to + at + 32, from + at + 32, key + 32);
      if (place == kBlockStripes - 1 && stripe != last_stripe) {
        low = scramble(low, secret + kScrambleAt);
        high = scramble(high, secret + kScrambleAt + 32);
      }
    }
    sums[0] = low, sums[1] = high;
    stripes_done = stripe;
  }

  uint64_t digest(const char* secret) const {
    const __m256i keyed[] = {sums[0] ^ load(secret + kMergeAt),
                             sums[1] ^ load(secret + kMergeAt + 32)};
    uint64_t words[8];
    std::memcpy(words, keyed, sizeof words);
    uint64_t hash = stripes_done * kStripeBytes * kPrimes64[0];
    for (int i = 0; i < 8; i += 2) {
      const __uint128_t product = static_cast<__uint128_t>(words[i]) * words[i + 1];
      hash += static_cast<uint64_t>(product ^ product >> 64);
    }
    hash = (hash ^ hash >> 37) * kAvalanchePrime;
    return hash ^ hash >> 32;
  }
};

const char* row_address(const Buffer& buffer, i64 page, i64 part, i64 row) {
  return reinterpret_cast<const char*>(buffer.address + page * buffer.page_stride +
                                       part * buffer.part_stride + row * buffer.row_stride);
}

}  // namespace

void gather_hashed(const Buffer* buffers, size_t buffer_count, i64 page, const i64* offsets,
                   size_t parts, i64 host_address, uint64_t* hashes) {
  char secret[kSecretBytes];
  XXH3_generateSecret_fromSeed(secret, 0);
  const Buffer& last = buffers[buffer_count - 1];
  const i64 last_stripe = (last.start + last.rows * last.row_bytes) / kStripeBytes - 1;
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
          writers[i].append(row_address(buffer, page, first + i, row), buffer.row_bytes, ahead,
                            last_stripe, secret);
        }
      }
    }
    for (i64 i = 0; i < count; ++i) hashes[first + i] = writers[i].digest(secret);
  }
  _mm_sfence();
}

}  // namespace ucm::transfer

#endif
