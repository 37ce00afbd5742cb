// Learns, for each group of pages, how long after a use the next one comes, and from that how long
// the group is worth keeping. A page "waits" from one use to the next, resident or remembered.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace ucm::eviction {

// Pages that have not returned yet are grouped by where they joined the tree, the rest by uses.
enum Group : uint32_t {
  kFresh,       // starts a prefix, or descends from a page that does
  kBranch,      // branches off a prefix that others continue differently
  kSequel,      // continues a prefix that has returned once
  kLateSequel,  // continues a prefix that has returned more often
  kTip,         // has a parent and never had a child
  kReturned,    // and upwards
  kGroups = kReturned + 5,
};

inline uint32_t group_of_uses(uint32_t uses) {
  return kReturned + (uses <= 2 ? uses - 1 : uses <= 4 ? 2 : uses <= 8 ? 3 : 4);
}

inline uint32_t uses_of_group(uint32_t group) {
  constexpr uint32_t kUses[] = {1, 2, 4, 7, 9};
  return group >= kReturned && group < kGroups ? kUses[group - kReturned] : 0;
}

// Waits are followed for this many epochs.
constexpr uint32_t kHorizon = 128;

// Ages below 8 epochs have a bin each; then there are four bins to a doubling.
constexpr uint32_t kBins = 24;
constexpr uint32_t bin_of(uint32_t age) {
  if (age < 8) return age;
  const uint32_t shift = std::bit_width(age) - 3;
  return 4 * shift + (age >> shift);
}
constexpr uint32_t bin_start(uint32_t bin) { return bin < 8 ? bin : (4 + bin % 4) << (bin / 4 - 1); }
static_assert(bin_start(kBins) == kHorizon && bin_of(kHorizon - 1) == kBins - 1);

// Ages are in epochs. Zeroed memory is a model that asks for LRU.
class Model {
 public:
  void began(uint32_t group, uint32_t age = 0) {
    if (age < kHorizon) ++waiting(group, age);
  }

  // The page is lost from sight, which says nothing on whether it will return.
  void lost(uint32_t group, uint32_t age) {
    if (age < kHorizon && group < kGroups && waiting(group, age)) --waiting(group, age);
  }

  void returned(uint32_t group, uint32_t age, bool hit) {
    if (age >= kHorizon || group >= kGroups || !waiting(group, age)) return;
    --waiting(group, age);
    ++new_returns_[group][bin_of(age)];
    (void)hit;
  }

  // Of two pages, the one with the greater age times haste leaves first.
  float haste(uint32_t group) const { return 1 + extra_haste_[group]; }

  void end_epoch(uint32_t residents);

 private:
  uint32_t& waiting(uint32_t group, uint32_t age) {
    return waiting_[group][(now_ - age) % kHorizon];
  }

  uint32_t now_;
  float extra_haste_[kGroups];
  uint32_t waiting_[kGroups][kHorizon];  // by the epoch in which the wait began
  uint32_t new_returns_[kGroups][kBins];
};

}  // namespace ucm::eviction
