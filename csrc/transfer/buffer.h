// Shared by the CPU copy and the CUDA kernels. NVRTC has no standard headers, so include none.
#pragma once

namespace ucm::transfer {

using i64 = long long;

// One row of PoolLayout.table(). Row r of part p of page n is `row_bytes` bytes at
//   address + n * page_stride + p * part_stride + r * row_stride   in the pool, and at
//   start + r * row_bytes                                          in the stored part.
struct Buffer {
  i64 address;
  i64 page_stride;
  i64 part_stride;
  i64 row_stride;
  i64 rows;
  i64 row_bytes;
  i64 start;
  i64 layer;
};

}  // namespace ucm::transfer
