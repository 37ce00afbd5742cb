// The queues and the prefix tree. Each group of pages (groups.h) is a queue in order of last use,
// and the victim is the childless page of the least worth (model.h). A page whose turn comes while
// it is pinned or has children is parked, so each operation takes constant amortised time.
//
// The policy's limits:
// - It misses a page's return after 8 to 16 times the cache's size in new pages. It remembers six
//   evicted pages for each id, and one pace for every four.
// - A pace counts from a conversation's ninth turn, of those that missed the GPU cache.
// - It forgets the return rates at a rebuild, and when a tier that has been full doubles or halves.
//   Pages keep their uses and paces, but a reboot loses the paces.
// - Only a RAM tier with no tier below it declines newcomers, since pages pass through the others.
//   Those store a newcomer and evict it next, which costs the room of about one prompt.

#include "policy/policy.h"

#include <algorithm>

#include "policy/state.h"

namespace ucm {

using namespace eviction;

namespace {

// `adopt` declines a link rather than look further than this for a cycle.
constexpr uint32_t kMaxAncestors = 4096;

size_t in_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

size_t paces_offset(uint32_t entries) { return sizeof(State) + in_lines(sizeof(Node) * entries); }

size_t ghosts_offset(uint32_t entries) {
  const size_t records = PaceRecords::buckets_for(entries) * PaceRecords::kWays;
  return paces_offset(entries) + in_lines(records * sizeof(PaceRecord));
}

}  // namespace

size_t Policy::bytes(uint32_t entries) {
  const size_t ghosts = History::buckets_for(entries) * History::kWays;
  return ghosts_offset(entries) + in_lines(ghosts * sizeof(Ghost));
}

Policy::Policy(void* memory, uint32_t entries, uint32_t* child_hints)
    : state_(static_cast<State*>(memory)),
      nodes_(reinterpret_cast<Node*>(state_ + 1)),
      child_hints_(child_hints),
      entries_(entries) {}

void Policy::admit(uint32_t id, const Offer& offer) {
  Arrival arrival = receive(offer);
  if (arrival.ghost) state_->last_returned = id;
  arrival.node.generation = nodes_[id].generation;
  nodes_[id] = arrival.node;
  if (resident(offer.parent)) link_parent(id, offer.parent);
  ++state_->residents[offer.size_class % kModels];
  begin_wait(id, arrival.node.group);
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
  Model& learned = model(node.size_class);
  const bool follows = node.parent != kNone && node.parent == state_->last_returned;
  learned.returned(node.group, epochs_since(node.stamp), follows);
  state_->last_returned = id;
  node.uses += node.uses < kMaxUses;
  node.pace.add_turn(++state_->ticks);
  learned.paces.note(node.is_shared() ? Pace{} : node.pace, follows);
  unlink(id);
  begin_wait(id, learned.group_of_returned(node.uses, node.pace));
}

void Policy::remove(uint32_t id, uint64_t key_hash, bool remember) {
  if (!resident(id)) return;
  Node& node = nodes_[id];
  if (remember) {
    leave_ghost(key_hash, node);
    leave_pace(key_hash, id);
  } else {
    model(node.size_class).lost(node.group, epochs_since(node.stamp));
  }
  unlink(id);
  if (const uint32_t above = parent(id); above != kNone) {
    if (--nodes_[above].children == 0 && nodes_[above].place == Place::kParked) requeue(above);
  }
  node.place = Place::kAbsent;
  --state_->residents[node.size_class % kModels];
  if (node.children) disown_children(id);
}

// Each turn of a loop moves a page out of the way until its next use, or returns.
uint32_t Policy::victim(uint32_t size_class, const std::function<bool(uint32_t)>& evictable,
                        uint32_t most_steps) {
  if (const uint32_t id = retry_refused(size_class, evictable); id != kNone) return id;
  for (uint32_t id; (id = lowest_ranked(size_class, most_steps)) != kNone;) {
    if (id == kUnfinished || evictable(id)) return id;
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

uint32_t Policy::children(uint32_t id) const { return resident(id) ? nodes_[id].children : 0; }

uint32_t Policy::newest_child(uint32_t id) const {
  return child_hints_ && resident(id) && parent(child_hints_[id]) == id ? child_hints_[id] : kNone;
}

bool Policy::resident(uint32_t id) const {
  return id < entries_ && nodes_[id].place != Place::kAbsent;
}

Model& Policy::model(uint32_t size_class) const { return state_->models[size_class % kModels]; }

// Uses only as much of the table as the horizon can fill, however many ids there are.
History Policy::history() {
  auto* ghosts =
      reinterpret_cast<Ghost*>(reinterpret_cast<char*>(state_) + ghosts_offset(entries_));
  const size_t needed = (size_t{kHorizon} << state_->epoch_bits()) / History::kWays;
  const size_t buckets = std::min(needed, History::buckets_for(entries_));
  return {ghosts, buckets, state_->clean_buckets, state_->epoch()};
}

PaceRecords Policy::paces() {
  char* records = reinterpret_cast<char*>(state_) + paces_offset(entries_);
  return {reinterpret_cast<PaceRecord*>(records), PaceRecords::buckets_for(entries_)};
}

float Policy::rank(uint32_t id) const {
  const Node& node = nodes_[id];
  return model(node.size_class).rank(node.group, epochs_since(node.stamp));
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

// A page was at one end of its queue when it was parked, and goes back to the one nearer in age.
void Policy::requeue(uint32_t id) {
  Node& node = nodes_[id];
  node.place = Place::kQueued;
  const List& queue = list(node);
  const auto age = [&](uint32_t of) { return uint64_t{state_->clock - nodes_[of].stamp}; };
  const bool is_young =
      queue.oldest != kNone && 2 * age(id) < age(queue.oldest) + age(queue.newest);
  is_young ? push_newest(id) : push_oldest(id);
}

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
  model(node.size_class).began(group);
}

void Policy::link_parent(uint32_t id, uint32_t parent) {
  Node& above = nodes_[parent];
  nodes_[id].parent = parent;
  nodes_[id].parent_generation = above.generation;
  ++above.children;
  if (child_hints_) child_hints_[parent] = id;
  end_tip(parent);
}

void Policy::end_tip(uint32_t id) {
  Node& node = nodes_[id];
  if (!is_tip(node.group)) return;
  model(node.size_class).lost(node.group, epochs_since(node.stamp));
  unlink(id);
  begin_wait(id, without_tip(node.group));
}

// A new generation voids the children's links. Before generations repeat, the links are erased.
void Policy::disown_children(uint32_t id) {
  nodes_[id].children = 0;
  if (++nodes_[id].generation != 0) return;
  for (Node* node = nodes_; node != nodes_ + entries_; ++node) {
    if (node->parent == id) node->parent = kNone;
  }
}

// The childless page of the lowest rank, and the oldest of those. A rank may rise with age before
// it falls, so that page is at one end of a queue. Pages with children that rank lower get parked.
uint32_t Policy::lowest_ranked(uint32_t size_class, uint32_t& steps_left) {
  const Model& learned = model(size_class);
  const List* queues = state_->classes[size_class].queues;
  constexpr uint64_t kNoPage = ~0ull;
  // Ranks are not negative, so their bits are in the same order as they are.
  const auto order = [&](uint32_t id) {
    if (id == kNone) return kNoPage;
    return uint64_t{std::bit_cast<uint32_t>(rank(id))} << 32 | ~(state_->clock - nodes_[id].stamp);
  };
  for (;;) {
    const Link* first = nullptr;
    uint64_t least = kNoPage, second_least = kNoPage;
    const auto consider = [&](const Link& end) {
      const uint64_t place = order(end);
      second_least = std::min(second_least, std::max(least, place));
      if (place < least) least = place, first = &end;
    };
    for (uint32_t group = 0; group < kGroups; ++group) {
      if (queues[group].oldest == kNone) continue;
      consider(queues[group].oldest);
      if (learned.rises(group)) consider(queues[group].newest);
    }
    if (!first) return kNone;
    do {
      if (steps_left-- == 0) return kUnfinished;
      const uint32_t id = *first;
      if (!nodes_[id].children) return id;
      unlink(id);
    } while (order(*first) < second_least);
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
