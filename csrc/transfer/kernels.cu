// Copies pages between a paged pool and registered host memory.
//
// `resolve` turns a batch's slot indices into one Entry per part. Then one launch of `scatter` or
// `gather` moves a run of buffers for all entries. Every parameter is 64 bits wide.
//
// Threads share nothing and never synchronise, which lets the tests run this file on a CPU.
#include "buffer.h"

namespace ucm::transfer {

constexpr unsigned kThreads = 512;  // THREADS in ucm/transfer/cuda/gpu.py
constexpr unsigned kWarpThreads = 32;
// A PCIe read takes 1 to 2 microseconds, so 50 GB/s needs about 100 KB in flight. With this many
// 16-byte loads from each thread, one block has 64 KiB in flight.
constexpr unsigned kLoads = 8;
// What one warp moves at a time.
constexpr unsigned kTileBytes = kWarpThreads * kLoads * 16;

struct alignas(16) Entry {
  i64 host;  // the stored part's device address, or 0 to skip it
  int page;
  int part;
};

// Bytes `begin` to `end` of one buffer's share of one part.
struct Tile {
  i64 host;
  i64 pool;
  i64 row_stride;
  unsigned row_bytes;
  unsigned begin;
  unsigned end;

  template <bool kInPool, typename Word>
  __device__ __forceinline__ Word* word(unsigned at) const {
    return reinterpret_cast<Word*>(kInPool ? pool + at / row_bytes * row_stride + at % row_bytes
                                           : host + at);
  }
};

// Neighbouring threads take neighbouring words. The accesses are marked as streaming, so that they
// are the first to leave the caches that the forward pass is using.
template <bool kToPool, typename Word>
__device__ __forceinline__ void copy_words(const Tile& tile, unsigned in_warp) {
  constexpr unsigned kWordBytes = sizeof(Word);
  constexpr unsigned kStep = kWarpThreads * kWordBytes;
#pragma unroll 1
  for (unsigned first = tile.begin + in_warp * kWordBytes; first < tile.end;
       first += kLoads * kStep) {
    Word words[kLoads] = {};
#pragma unroll
    for (unsigned i = 0; i < kLoads; ++i) {
      const unsigned at = first + i * kStep;
      if (at < tile.end) words[i] = __ldcs(tile.word<!kToPool, Word>(at));
    }
#pragma unroll
    for (unsigned i = 0; i < kLoads; ++i) {
      const unsigned at = first + i * kStep;
      if (at < tile.end) __stcs(tile.word<kToPool, Word>(at), words[i]);
    }
  }
}

template <bool kToPool>
__device__ __forceinline__ void copy_tile(const Tile& tile, unsigned in_warp) {
  const i64 bits = tile.host | tile.pool | tile.row_stride | tile.row_bytes;
  if ((bits & 15) == 0) {
    copy_words<kToPool, uint4>(tile, in_warp);
  } else if ((bits & 3) == 0) {
    copy_words<kToPool, unsigned>(tile, in_warp);
  } else {
    copy_words<kToPool, unsigned char>(tile, in_warp);
  }
}

// The launcher guarantees that a buffer has fewer than 2^31 tiles over all entries.
template <bool kToPool>
__device__ __forceinline__ void copy_buffers(const Buffer* __restrict__ buffers, i64 buffer_count,
                                             const Entry* __restrict__ entries, i64 entry_count) {
  const unsigned warps = gridDim.x * (kThreads / kWarpThreads);
  // Tiles are dealt to the warps in turn, and the deal carries on from one buffer to the next.
  unsigned next = (blockIdx.x * kThreads + threadIdx.x) / kWarpThreads;
  for (i64 b = 0; b < buffer_count; ++b) {
    const Buffer buffer = buffers[b];
    const unsigned row_bytes = static_cast<unsigned>(buffer.row_bytes);
    const unsigned bytes = static_cast<unsigned>(buffer.rows) * row_bytes;
    const unsigned tiles_per_entry = (bytes + kTileBytes - 1) / kTileBytes;
    const unsigned tiles = static_cast<unsigned>(entry_count) * tiles_per_entry;
    for (; next < tiles; next += warps) {
      const Entry entry = entries[next / tiles_per_entry];
      if (entry.host == 0) continue;
      const unsigned begin = next % tiles_per_entry * kTileBytes;
      const Tile tile = {
          entry.host + buffer.start,
          buffer.address + entry.page * buffer.page_stride + entry.part * buffer.part_stride,
          buffer.row_stride,
          row_bytes,
          begin,
          bytes - begin < kTileBytes ? bytes : begin + kTileBytes,
      };
      copy_tile<kToPool>(tile, threadIdx.x % kWarpThreads);
    }
    next -= tiles;
  }
}

struct Indices {
  const void* data;
  i64 item_bytes;
  i64 stride;

  __device__ __forceinline__ i64 operator[](i64 i) const {
    return item_bytes == 8 ? static_cast<const i64*>(data)[i * stride]
                           : static_cast<const int*>(data)[i * stride];
  }
};

// The page that `page_size` indices from `at` name, or -1 if they are not a whole page of the pool.
__device__ __forceinline__ i64 page_at(const Indices& indices, i64 at, i64 page_size, i64 pages) {
  const i64 first = indices[at];
  if (first < 0 || first % page_size != 0 || first / page_size >= pages) return -1;
  bool whole = true;
  for (i64 i = 1; i < page_size; ++i) whole &= indices[at + i] == first + i;
  return whole ? first / page_size : -1;
}

// The host cannot read the indices without waiting for the device, and an illegal address would
// kill the context. So they are checked here: a bad page is skipped and sets `fault`.
extern "C" __global__ void __launch_bounds__(kThreads)
    resolve(const void* indices, i64 index_bytes, i64 index_stride, i64 page_size, i64 pool_pages,
            i64 parts, const i64* addresses, Entry* entries, i64 entry_count, i64* fault) {
  const i64 i = static_cast<i64>(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= entry_count) return;
  const i64 page =
      page_at({indices, index_bytes, index_stride}, i / parts * page_size, page_size, pool_pages);
  if (page < 0) *fault = 1;
  entries[i] = {page < 0 ? 0 : addresses[i], static_cast<int>(page), static_cast<int>(i % parts)};
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    scatter(const Buffer* buffers, i64 buffer_count, const Entry* entries, i64 entry_count) {
  copy_buffers<true>(buffers, buffer_count, entries, entry_count);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    gather(const Buffer* buffers, i64 buffer_count, const Entry* entries, i64 entry_count) {
  copy_buffers<false>(buffers, buffer_count, entries, entry_count);
}

}  // namespace ucm::transfer
