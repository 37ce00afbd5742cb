#include "policy/policy.h"

#include <algorithm>

#include "policy/history.h"
#include "policy/state.h"

namespace ucm {

using namespace eviction;

namespace {

constexpr uint32_t kMaxUses = 255;
constexpr uint32_t kMaxDepth = 2047;
// A prefix that has returned this often is shared, rather than one conversation's.
constexpr uint32_t kSharedUses = 8;
// `adopt` declines a link rather than look further than this for a cycle.
constexpr uint32_t kMaxAncestors = 4096;

size_t nodes_bytes(uint32_t entries) { return (sizeof(Node) * entries + 63) / 64 * 64; }

}  // namespace

size_t Policy::bytes(uint32_t entries) {
  const size_t ghosts_bytes = History::buckets_for(entries) * History::kWays * sizeof(Ghost);
  return sizeof(State) + nodes_bytes(entries) + (ghosts_bytes + 63) / 64 * 64;
}

Policy::Policy(void* memory, uint32_t entries)
    : state_(static_cast<State*>(memory)),
      nodes_(reinterpret_cast<Node*>(state_ + 1)),
      entries_(entries) {}

void Policy::admit(uint32_t id, uint32_t size_class, uint64_t key_hash, uint32_t parent,
                   uint32_t uses) {
  advance_clock();
  Node& node = nodes_[id];
  node.size_class = size_class;
  node.parent = kNone;
  node.depth = 0;
  node.uses = std::min(std::min(uses, kMaxUses) + recall(id, key_hash, parent), kMaxUses);
  uint32_t group = node.uses ? group_of_uses(node.uses) : kRunStart;
  if (resident(parent)) {
    if (!node.uses) group = kTip + group_under(node, nodes_[parent]);
    link_parent(id, parent);
  }
  ++state_->residents[size_class % kModels];
  begin_wait(id, group);
}

void Policy::adopt(uint32_t id, uint32_t parent) {
  if (!resident(id) || !resident(parent) || id == parent || this->parent(id) != kNone) return;
  if (nodes_[id].children) {
    uint32_t steps = 0;
    for (uint32_t above = parent; above != kNone; above = this->parent(above)) {
      if (above == id || ++steps > kMaxAncestors) return;
    }
  }
  link_parent(id, parent);
}

void Policy::use(uint32_t id) {
  if (!resident(id)) return;
  Node& node = nodes_[id];
  note_return(id, node.parent, node.group, epochs_since(node.stamp));
  node.uses += node.uses < kMaxUses;
  unlink(id);
  begin_wait(id, group_of_uses(node.uses));
}

void Policy::remove(uint32_t id, uint64_t key_hash, bool remember) {
  if (!resident(id)) return;
  Node& node = nodes_[id];
  const uint32_t age = epochs_since(node.stamp);
  if (remember && age < kHorizon) {
    state_->has_history = true;
    if (const auto lost = history().put(key_hash, node.size_class % kModels, node.group, age)) {
      state_->models[lost->model].lost(lost->group, lost->age(state_->epoch()));
    }
  } else {
    model(node).lost(node.group, age);
  }
  unlink(id);
  if (const uint32_t above = parent(id); above != kNone) {
    if (--nodes_[above].children == 0 && nodes_[above].place == Place::kParked) push_oldest(above);
  }
  node.place = Place::kAbsent;
  --state_->residents[node.size_class % kModels];
  if (node.children) disown_children(id);
}

// Each turn of a loop moves a page out of the way until its next use, or returns.
uint32_t Policy::victim(uint32_t size_class, const std::function<bool(uint32_t)>& evictable) {
  if (const uint32_t id = retry_refused(size_class, evictable); id != kNone) return id;
  for (uint32_t id; (id = most_overdue(size_class)) != kNone;) {
    if (evictable(id)) return id;
    unlink(id);
    nodes_[id].place = Place::kRefused;
    push_newest(id);
  }
  const List& refused = state_->classes[size_class].refused;
  for (const uint32_t last = refused.newest; refused.oldest != kNone;) {
    const bool is_last = refused.oldest == last;
    const uint32_t id = retry_refused(size_class, evictable);
    if (id != kNone || is_last) return id;
  }
  return kNone;
}

uint32_t Policy::uses(uint32_t id) const { return resident(id) ? nodes_[id].uses : 0; }

uint32_t Policy::parent(uint32_t id) const {
  if (!resident(id)) return kNone;
  const Node& node = nodes_[id];
  const bool linked =
      resident(node.parent) && nodes_[node.parent].generation == node.parent_generation;
  return linked ? uint32_t{node.parent} : kNone;
}

bool Policy::resident(uint32_t id) const {
  return id < entries_ && nodes_[id].place != Place::kAbsent;
}

Model& Policy::model(const Node& node) { return state_->models[node.size_class % kModels]; }

// Uses only as much of the table as the horizon can fill, however many ids there are.
History Policy::history() {
  auto* ghosts = reinterpret_cast<Ghost*>(reinterpret_cast<char*>(nodes_) + nodes_bytes(entries_));
  const size_t needed = (size_t{kHorizon} << state_->epoch_bits()) / History::kWays;
  return {ghosts, std::min(needed, History::buckets_for(entries_)), state_->epoch()};
}

uint32_t Policy::epochs_since(uint32_t stamp) const {
  const uint32_t bits = state_->epoch_bits();
  return (state_->clock - (stamp >> bits << bits)) >> bits;
}

List& Policy::list(const Node& node) {
  SizeClass& lists = state_->classes[node.size_class];
  return node.place == Place::kRefused ? lists.refused : lists.queues[node.group];
}

void Policy::push_newest(uint32_t id) {
  Node& node = nodes_[id];
  List& into = list(node);
  node.older = into.newest;
  node.newer = kNone;
  (into.newest == kNone ? into.oldest : nodes_[into.newest].newer) = id;
  into.newest = id;
}

// A page was the oldest of its queue when it was parked, so this is where it belongs.
void Policy::push_oldest(uint32_t id) {
  Node& node = nodes_[id];
  node.place = Place::kQueued;
  List& into = list(node);
  node.newer = into.oldest;
  node.older = kNone;
  (into.oldest == kNone ? into.newest : nodes_[into.oldest].older) = id;
  into.oldest = id;
}

void Policy::unlink(uint32_t id) {
  Node& node = nodes_[id];
  if (node.place == Place::kParked) return;
  List& from = list(node);
  (node.older == kNone ? from.oldest : nodes_[node.older].newer) = node.newer;
  (node.newer == kNone ? from.newest : nodes_[node.newer].older) = node.older;
  node.place = Place::kParked;
}

void Policy::begin_wait(uint32_t id, uint32_t group) {
  Node& node = nodes_[id];
  node.group = group;
  node.stamp = state_->clock;
  node.place = Place::kQueued;
  push_newest(id);
  model(node).began(group);
}

// The returns that the history credits an entering page with, this one included.
uint32_t Policy::recall(uint32_t id, uint64_t key_hash, uint32_t parent) {
  if (!state_->has_history) return 0;
  const auto ghost = history().take(key_hash, nodes_[id].size_class % kModels);
  if (!ghost) return 0;
  note_return(id, parent, ghost->group, ghost->age(state_->epoch()));
  return uses_of_group(ghost->group) + 1;
}

uint32_t Policy::group_under(Node& node, const Node& parent) {
  if (!parent.uses) node.depth = std::min<uint32_t>(parent.depth + 1, kMaxDepth);
  const uint32_t group = model(node).group_in_run(node.depth);
  const bool is_sequel = parent.uses ? parent.uses < kSharedUses && parent.children <= 1
                                     : parent.group % kTip == kSequel;
  return is_sequel && group == kRunStart ? kSequel : group;
}

void Policy::note_return(uint32_t id, uint32_t parent, uint32_t group, uint32_t age) {
  model(nodes_[id]).returned(group, age, parent != kNone && parent == state_->last_returned);
  state_->last_returned = id;
}

void Policy::link_parent(uint32_t id, uint32_t parent) {
  Node& above = nodes_[parent];
  nodes_[id].parent = parent;
  nodes_[id].parent_generation = above.generation;
  ++above.children;
  if (!is_tip(above.group)) return;
  model(above).lost(above.group, epochs_since(above.stamp));
  unlink(parent);
  begin_wait(parent, above.group - kTip);
}

// A new generation voids the children's links. Before generations repeat, the links are erased.
void Policy::disown_children(uint32_t id) {
  nodes_[id].children = 0;
  if (++nodes_[id].generation != 0) return;
  for (Node* node = nodes_; node != nodes_ + entries_; ++node) {
    if (node->parent == id) node->parent = kNone;
  }
}

// The childless page that is furthest beyond the time that its group is worth. Pages with children
// that are further still get parked.
uint32_t Policy::most_overdue(uint32_t size_class) {
  const Model& learned = state_->models[size_class % kModels];
  const List* queues = state_->classes[size_class].queues;
  const auto overdue = [&](uint32_t group) {
    const uint32_t id = queues[group].oldest;
    return id == kNone ? -1 : float(state_->clock - nodes_[id].stamp) * learned.haste(group);
  };
  for (;;) {
    uint32_t first = 0;
    float most = -1, second_most = 0;
    for (uint32_t group = 0; group < kGroups; ++group) {
      const float amount = overdue(group);
      second_most = std::max(second_most, std::min(most, amount));
      if (amount > most) most = amount, first = group;
    }
    if (most < 0) return kNone;
    do {
      const uint32_t id = queues[first].oldest;
      if (!nodes_[id].children) return id;
      unlink(id);
    } while (overdue(first) >= second_most);
  }
}

// Asks again about one page that was pinned when its turn came.
uint32_t Policy::retry_refused(uint32_t size_class,
                               const std::function<bool(uint32_t)>& evictable) {
  const uint32_t id = state_->classes[size_class].refused.oldest;
  if (id == kNone) return kNone;
  if (!nodes_[id].children && evictable(id)) return id;
  unlink(id);
  if (nodes_[id].children) return kNone;
  nodes_[id].place = Place::kRefused;
  push_newest(id);
  return kNone;
}

}  // namespace ucm
