// XXH3, with the widest vector code that the processor has. Every variant gives the same value.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ucm {

struct Key {
  uint64_t low = 0;
  uint64_t high = 0;
  bool operator==(const Key&) const = default;
  Key operator^(const Key& other) const { return {low ^ other.low, high ^ other.high}; }
  explicit operator bool() const { return (low | high) != 0; }
};

uint64_t hash64(const void* data, size_t size, uint64_t seed);
Key hash128(const void* data, size_t size);

}  // namespace ucm
