#include "transfer/rows.h"

#include <cstring>

namespace ucm::transfer {
void copy_pages(const Buffer& buffer, std::span<const i64> pages, std::span<const i64> offsets,
                i64 host_address, CopyMode mode) {
  const size_t parts = offsets.size() / pages.size();
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (offsets[i] < 0) continue;
    for (i64 row = 0; row < buffer.rows; ++row) {
      char* host = reinterpret_cast<char*>(host_address + offsets[i] + buffer.start + row * buffer.row_bytes);
      char* pool = reinterpret_cast<char*>(buffer.address + pages[i / parts] * buffer.page_stride + i % parts * buffer.part_stride + row * buffer.row_stride);
      std::memcpy(mode.to_pool ? pool : host, mode.to_pool ? host : pool, buffer.row_bytes);
    }
  }
}
}
