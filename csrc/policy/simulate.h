// Replays requests through the eviction policy, calling it as the store does, and through LRU.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace ucm {

// Requests as paths in a prefix tree: a block is the same only after the same blocks.
class Trace {
 public:
  void add(std::span<const uint64_t> block_ids);

  size_t requests() const { return ends_.size(); }
  size_t blocks() const { return blocks_.size(); }
  size_t distinct_blocks() const { return numbers_.size(); }

  // Blocks in each request's cached leading run, from a cold start. The policy is given
  // `capacity + spare_ids` ids; a store has spare ones when its pages are not the smallest size.
  uint64_t hits(uint32_t capacity, uint32_t spare_ids) const;

  // The same for LRU at its best: a request's tail leaves before its head.
  uint64_t lru_hits(uint32_t capacity) const;

 private:
  std::span<const uint32_t> request(size_t index) const;

  using Edge = std::pair<uint32_t, uint64_t>;  // the parent's number and a block id
  struct EdgeHash {
    size_t operator()(const Edge& edge) const noexcept {
      return edge.first * 0x9E3779B97F4A7C15ull + edge.second;
    }
  };

  std::unordered_map<Edge, uint32_t, EdgeHash> numbers_;
  std::vector<uint32_t> blocks_;
  std::vector<size_t> ends_;
};

}  // namespace ucm
