// What is remembered of evicted pages: four bytes each, in a set-associative table.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>

#include "policy/model.h"

namespace ucm::eviction {

// Every bit pattern is a valid ghost; a tag of 0 marks a free one.
struct Ghost {
  uint32_t tag : 16, model : 3, group : 5, epoch : 8;

  uint32_t age(uint32_t now) const { return (now - epoch) & 0xFF; }
};

class History {
 public:
  static constexpr uint32_t kWays = 8;
  static constexpr uint32_t kGhostsPerId = 6;

  static size_t buckets_for(uint32_t entries) { return size_t{entries} * kGhostsPerId / kWays + 1; }

  History(Ghost* ghosts, size_t buckets, uint32_t epoch)
      : ghosts_(ghosts), buckets_(buckets), now_(epoch) {}

  void clear() { std::memset(ghosts_, 0, buckets_ * kWays * sizeof(Ghost)); }

  // Removes and returns the key's ghost. One key in 8,000 is mistaken for another.
  std::optional<Ghost> take(uint64_t key_hash, uint32_t model) {
    const auto [bucket, tag] = locate(key_hash);
    for (Ghost* ghost = bucket; ghost != bucket + kWays; ++ghost) {
      if (ghost->tag != tag || ghost->model != model) continue;
      const Ghost found = *ghost;
      *ghost = {};
      if (found.age(now_) < kHorizon) return found;
    }
    return std::nullopt;
  }

  // Returns the ghost that made room, if it was still within the horizon.
  std::optional<Ghost> put(uint64_t key_hash, uint32_t model, uint32_t group, uint32_t age) {
    const auto [bucket, tag] = locate(key_hash);
    uint32_t worst = 0;
    for (uint32_t way = 0; way < kWays; ++way) {
      // Expired ghosts go at once, before their epoch comes round again.
      if (bucket[way].age(now_) >= kHorizon) bucket[way] = {};
      const uint32_t rank = bucket[way].tag ? bucket[way].age(now_) : kHorizon;
      worst = std::max(worst, rank * kWays + way);
    }
    const Ghost lost = bucket[worst % kWays];
    bucket[worst % kWays] = {tag, model, group, (now_ - age) & 0xFF};
    return lost.tag ? std::optional(lost) : std::nullopt;
  }

 private:
  struct Address {
    Ghost* bucket;
    uint32_t tag;
  };

  // Mixes the hash again: the caller's may be as plain as a counter.
  Address locate(uint64_t hash) const {
    hash = (hash ^ (hash >> 32)) * 0x9E3779B97F4A7C15ull;
    hash = (hash ^ (hash >> 29)) * 0xBF58476D1CE4E5B9ull;
    const uint32_t tag = (hash >> 16) & 0xFFFF;
    return {ghosts_ + ((hash >> 32) * buckets_ >> 32) * kWays, tag ? tag : 1};
  }

  Ghost* ghosts_;
  size_t buckets_;
  uint32_t now_;
};

}  // namespace ucm::eviction
