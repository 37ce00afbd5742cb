// Repair after a crash. Nothing in memory is trusted. Uses, recency, paces and parents are kept
// where they are plausible, and the return rates that were learned are dropped.
#include <algorithm>
#include <cstring>
#include <vector>

#include "policy/policy.h"
#include "policy/state.h"

namespace ucm {

using namespace eviction;

void Policy::rebuild(const std::function<uint32_t(uint32_t)>& size_class_of) {
  const uint32_t clock = state_->clock, ticks = state_->ticks, has_paces = state_->has_paces;
  std::memset(static_cast<void*>(state_), 0, sizeof(State));
  state_->clock = clock;
  state_->ticks = ticks;
  state_->has_paces = has_paces;
  for (uint32_t id = 0; id < entries_; ++id) {
    Node& node = nodes_[id];
    const uint32_t size_class = size_class_of(id);
    if (size_class == kNone) {
      if (node.place != Place::kAbsent || node.children) node = {};
      continue;
    }
    if (node.place == Place::kAbsent) node = {}, node.stamp = clock, node.pace.seen = ticks;
    node.place = Place::kParked;
    node.size_class = size_class;
    node.children = 0;
    node.older = kNone;
    node.group = node.uses ? group_of_uses(node.uses) : node.group % kTip;
    ++state_->residents[size_class % kModels];
  }
  rebuild_links();
  rebuild_lists();
}

// Walks up from every page, marking the way in `older`, and cuts a link that closes a cycle.
void Policy::rebuild_links() {
  for (uint32_t start = 0; start < entries_; ++start) {
    for (uint32_t id = start; resident(id) && nodes_[id].older == kNone;) {
      nodes_[id].older = start;
      uint32_t above = parent(id);
      if (above != kNone && nodes_[above].older == start) above = kNone;
      if (above != kNone) ++nodes_[above].children;
      nodes_[id].parent = above;
      if (above != kNone && child_hints_ && newest_child(above) == kNone) child_hints_[above] = id;
      id = above;
    }
  }
}

void Policy::rebuild_lists() {
  std::vector<uint64_t> by_age;
  for (uint32_t id = 0; id < entries_; ++id) {
    if (resident(id)) by_age.push_back(uint64_t{state_->clock - nodes_[id].stamp} << 32 | id);
  }
  std::sort(by_age.begin(), by_age.end());
  for (const uint64_t entry : by_age) push_oldest(static_cast<uint32_t>(entry));
}

}  // namespace ucm
