#include "policy/simulate.h"

#include <algorithm>
#include <list>
#include <stdexcept>

#include "policy/policy.h"

namespace ucm {
namespace {

constexpr uint32_t kNone = Policy::kNone;

class Cache {
 public:
  Cache(uint32_t capacity, uint32_t entries, size_t distinct_blocks)
      : memory_(Policy::bytes(entries) / sizeof(Line) + 1),
        policy_(memory_.data(), entries),
        capacity_(capacity),
        id_of_(distinct_blocks, kNone) {}

  uint32_t serve(std::span<const uint32_t> request) {
    uint32_t hits = 0, last = kNone;
    for (; hits < request.size() && id_of_[request[hits]] != kNone; ++hits) {
      policy_.use(last = id_of_[request[hits]]);
    }
    // Of the request's own pages, which are pinned, only the last has no child.
    const std::function<bool(uint32_t)> evictable = [&last](uint32_t id) { return id != last; };
    for (const uint32_t block : request.subspan(hits)) {
      const uint32_t id = make_room(evictable);
      if (id == kNone) break;
      policy_.admit(id, 0, block, last, 0);
      block_of_[id] = block;
      last = id_of_[block] = id;
    }
    return hits;
  }

 private:
  uint32_t make_room(const std::function<bool(uint32_t)>& evictable) {
    if (block_of_.size() < capacity_) {
      block_of_.push_back(kNone);
      return block_of_.size() - 1;
    }
    const uint32_t id = policy_.victim(0, evictable);
    if (id == kNone) return kNone;
    policy_.remove(id, block_of_[id], true);
    id_of_[block_of_[id]] = kNone;
    return id;
  }

  struct alignas(64) Line {
    char bytes[64];
  };

  std::vector<Line> memory_;
  Policy policy_;
  uint32_t capacity_;
  std::vector<uint32_t> id_of_, block_of_;
};

}  // namespace

void Trace::add(std::span<const uint64_t> block_ids) {
  if (numbers_.size() + block_ids.size() >= kNone) throw std::length_error("too many blocks");
  uint32_t number = kNone;
  for (const uint64_t block_id : block_ids) {
    number = numbers_.try_emplace({number, block_id}, numbers_.size()).first->second;
    blocks_.push_back(number);
  }
  ends_.push_back(blocks_.size());
}

std::span<const uint32_t> Trace::request(size_t index) const {
  return {blocks_.data() + (index ? ends_[index - 1] : 0), blocks_.data() + ends_[index]};
}

uint64_t Trace::hits(uint32_t capacity, uint32_t spare_ids) const {
  capacity = std::min<size_t>(capacity, distinct_blocks());
  Cache cache(capacity, capacity + std::min(spare_ids, kNone - capacity), distinct_blocks());
  uint64_t total = 0;
  for (size_t index = 0; index < requests(); ++index) total += cache.serve(request(index));
  return total;
}

uint64_t Trace::lru_hits(uint32_t capacity) const {
  std::list<uint32_t> order;
  std::vector<std::list<uint32_t>::iterator> place(distinct_blocks(), order.end());
  uint64_t total = 0;
  for (size_t index = 0; index < requests(); ++index) {
    const auto blocks = request(index);
    for (auto block = blocks.rbegin(); block != blocks.rend(); ++block) {
      if (place[*block] == order.end()) {
        place[*block] = order.insert(order.begin(), *block);
      } else {
        order.splice(order.begin(), order, place[*block]);
        ++total;  // a resident block's ancestors are resident, so it is in the leading run
      }
    }
    for (; order.size() > capacity; order.pop_back()) place[order.back()] = order.end();
  }
  return total;
}

}  // namespace ucm
