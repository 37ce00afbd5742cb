// Pages are sorted into groups by what is known of them at their last use. The groups only say
// what may matter: how long each is worth keeping is learned.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace ucm::eviction {

// A run is a chain of pages that have not returned yet.
enum Group : uint32_t {
  kRunStart,
  kRunMiddle,
  kRunDepths,            // further into its run than the average page
  kSequel,               // the start of a run that continues a conversation
  kTip,                  // plus one of the above: the page has a parent and never had a child
  kReturned = 2 * kTip,  // plus 0 to 4, for 1, 2, up to 4, up to 8 and more returns
  kGroups = kReturned + 5,
};

constexpr bool is_tip(uint32_t group) { return group >= kTip && group < kReturned; }

constexpr uint32_t group_of_uses(uint32_t uses) {
  return kReturned + std::min<uint32_t>(std::bit_width(uses - 1), 4);
}

constexpr uint32_t uses_of_group(uint32_t group) {
  constexpr uint32_t kUses[] = {1, 2, 4, 7, 9};
  return group >= kReturned && group < kGroups ? kUses[group - kReturned] : 0;
}

// The group that holds a page's ancestors in its run, or the group itself. A page keeps its
// ancestors resident, so it cannot be planned to outlast them.
constexpr uint32_t group_above(uint32_t group) {
  if (is_tip(group)) return group - kTip;
  return group == kRunMiddle || group == kRunDepths ? group - 1 : group;
}

}  // namespace ucm::eviction
