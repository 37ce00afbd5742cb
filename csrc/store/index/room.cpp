#include "store/index/room.h"

#include <thread>
#include <tuple>

namespace ucm {

// The search for a victim may have to pass over a whole prefix, to reach its tail.
constexpr uint32_t kMostSteps = 4096;

bool Room::make(Table& table, Patience patience, const std::function<void(Room&)>& attempt) {
  const int64_t deadline = now_ns() + patience.ns;
  for (Room room(table);;) {
    room.lock_.emplace(table, patience);
    while (room.lock().goes_on(room.is_unfinished_ ? kMostSteps : 0)) {
      room.is_unfinished_ = false;
      attempt(room);
      if (!room.is_unfinished_) break;
    }
    if (!room.lock()) return false;
    room.lock_.reset();
    const auto request = std::exchange(room.request_, std::nullopt);
    if (!request) return true;
    if (const Table::Duty duty(table, Table::Duty::kHandover); duty && !request->offers.empty()) {
      room.may_ask_ = room.hand_over(patience, *request) || request->reviewer != kNone;
    } else {
      // The slab that somebody else is emptying may serve this insert too.
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      room.may_ask_ = now_ns() < deadline && patience.lasts();
    }
  }
}

InsertResult Room::insert(const Newcomer& page) {
  const uint32_t size_class = table_.slabs.make_class(page.kind.shape);
  if (size_class == kNone) ask_among(kNone, true, [](const Slab&) { return Offer::kIdle; });
  if (size_class == kNone || !table_.slabs.can_ever_fit(page.kind.shape)) return {};
  const Policy::Offer offer{size_class, page.key.high, page.parent, page.uses};
  // The slots of a retiring slab are given back instead of used, a few in each hold of the lock.
  for (int left = 64; left > 0; --left) {
    const InsertResult found = find_slot(page, offer);
    if (found.why == Drop::kDeclined && page.may_decline) table_.index.keep_out(offer, page.key);
    if (found.id == kNone) return found;
    if (!table_.slab_of(found.id).is_retiring) {
      table_.index.enter(found.id, page.kind, page.key, page.parent, page.uses);
      note_admission(found.id);
      return found;
    }
    table_.slabs.shed(found.id);
  }
  if (may_ask_) request_ = Request{};
  return {};
}

InsertResult Room::find_slot(const Newcomer& page, const Policy::Offer& offer) {
  if (const uint32_t id = table_.slabs.take_slot(offer.size_class); id != kNone) return {id};
  if (header_.dead_slabs > 0) return {};
  Policy& policy = table_.policy;
  uint32_t victim = policy.victim(
      offer.size_class, [&](uint32_t id) { return is_evictable(id) && !awaits_parts(id); },
      kMostSteps);
  if ((is_unfinished_ = victim == Policy::kUnfinished)) return {};
  if (victim == kNone)
    victim = policy.victim(offer.size_class, [&](uint32_t id) { return is_evictable(id); });
  if (ask_for_slab(offer.size_class, victim) || victim == kNone) return {};

  bool has_right_to_room = false;
  if (const Retention& retention = table_.retention; retention.rules.tenant_share < 1) {
    const uint32_t greedy = retention.is_over_share(table_.label(victim).tenant)
                                ? victim
                                : victim_over_share(offer.size_class);
    const bool is_over = page.tenant && retention.is_over_share(*page.tenant);
    if (greedy == kNone && is_over) return {kNone, Drop::kDeclined};
    if (greedy != kNone) victim = greedy;
    has_right_to_room = greedy != kNone && page.tenant && !is_over;
  }
  if (page.may_decline && !has_right_to_room && policy.declines(offer, victim))
    return {kNone, Drop::kDeclined};
  table_.index.evict(victim, false);
  ++table_.counters.evictions;
  return {victim};
}

bool Room::is_evictable(uint32_t id) const {
  return table_.entry(id).pins == 0 && !table_.retention.is_kept(id);
}

// Another rank may be about to add its parts, which it could not do once the first ones were gone.
// A page may also stay partial for good, when the other ranks are on other hosts.
bool Room::awaits_parts(uint32_t id) const {
  return !table_.has_parts(id, table_.shape_of(id).all_parts()) &&
         wall_us() - table_.life(id).used_us < kSecondUs;
}

uint32_t Room::victim_over_share(uint32_t size_class) {
  const Retention& retention = table_.retention;
  if (!retention.is_any_over_share()) return kNone;
  // The policy sets refused pages aside, so the next search goes on where this one gives up.
  int patience = 2048;
  const uint32_t victim = table_.policy.victim(size_class, [&](uint32_t id) {
    return --patience < 0 || (is_evictable(id) && retention.is_over_share(table_.label(id).tenant));
  });
  return patience < 0 ? kNone : victim;
}

void Room::note_admission(uint32_t id) {
  SizeClass& own = table_.class_of(id);
  const uint64_t bytes = own.shape.slot_bytes();
  own.admitted_bytes += bytes;
  if (table_.policy.uses(id) > 0) own.regretted_bytes += bytes;
  // All classes forget at one pace. Otherwise one that has stopped missing would keep its regret.
  if ((header_.admitted_bytes += bytes) < header_.data_bytes / 2) return;
  header_.admitted_bytes = 0;
  for (SizeClass& each : header_.classes) {
    each.admitted_bytes /= 2;
    each.regretted_bytes /= 2;
  }
}

// Asks for a slab if that is better than evicting `victim`.
bool Room::ask_for_slab(uint32_t size_class, uint32_t victim) {
  if (!may_ask_) return false;
  SizeClass& own = header_.classes[size_class];
  if (victim == kNone) {
    // Kept pages give way only to a model that would otherwise have no room at all.
    return ask_among(kNone, own.slabs == 0, [&](const Slab& slab) {
      return slab.size_class != size_class ? Offer::kIdle : Offer::kNothing;
    });
  }
  if (own.evictions_to_review > 0) return --own.evictions_to_review, false;
  own.evictions_to_review = table_.slab_of(victim).slots * std::max(own.slabs / 2, 1u);
  // The policy often evicts young pages, so one victim's age says too little by itself.
  const double keeps_for = std::max<double>(
      {own.eviction_age, own.hit_age, 1.0 * table_.age(table_.entry(victim).stamp)});
  // Among busy classes, room goes to the one in which a slab would save the most misses.
  constexpr double kNoise = 0.02;
  const double own_regret = (own.regretted_bytes - kNoise * own.admitted_bytes) / own.slabs;
  return ask_among(size_class, false, [&](const Slab& slab) {
    const bool is_idle = slab.size_class != size_class && table_.age(slab.stamp) > keeps_for;
    if (is_idle || slab.folder == header_.crowded_folder) return Offer::kIdle;
    const SizeClass& other = header_.classes[slab.size_class];
    const bool has_enough =
        other.slabs > 1 && own_regret > 2.0 * other.regretted_bytes / other.slabs;
    return has_enough ? Offer::kLessNeeded : Offer::kNothing;
  });
}

bool Room::ask_among(uint32_t reviewer, bool even_kept,
                     const std::function<Offer(const Slab&)>& offer) {
  Request request{{}, reviewer, even_kept};
  for (uint32_t index = 0; may_ask_ && index < table_.geometry.slabs; ++index) {
    if (!table_.slabs.can_retire(index)) continue;
    if (const Offer made = offer(table_.all_slabs[index]); made != Offer::kNothing)
      request.offers.emplace_back(index, made);
  }
  if (request.offers.empty()) return false;
  request_ = std::move(request);
  return true;
}

// Returns whether it released a slab. One that it leaves half emptied, because a page was pinned
// meanwhile or this process died, is still marked as retiring, and so an Eraser finishes it.
bool Room::hand_over(Patience patience, const Request& request) try {
  const uint32_t index = retire_coldest(patience, request);
  if (index == kNone) return false;
  Slab& slab = table_.all_slabs[index];
  table_.in_steps(patience, [&, passed = kNone]() mutable {
    return table_.slabs.shed_next_free(index, passed);
  });
  table_.for_each_entry(patience, [&](uint32_t id) {
    const Entry& e = table_.entry(id);
    if (!table_.is_live(id) || e.slab != index || !slab.is_retiring || e.pins != 0) return;
    table_.index.evict(id, true);
    table_.slabs.shed(id);
    ++table_.counters.evictions;
  });
  const Table::Lock lock(table_, patience);
  if (lock && slab.is_leaving()) slab.has_residue = true;
  return lock && table_.slabs.release({&slab, 1});
} catch (const std::system_error&) {
  return false;  // a stopped process has the lock
}

uint32_t Room::retire_coldest(Patience patience, const Request& request) {
  std::vector<bool> is_held(table_.geometry.slabs), has_kept(table_.geometry.slabs);
  table_.for_each_entry(patience, [&](uint32_t id) {
    const Entry& e = table_.entry(id);
    if (e.state < EntryState::kLive) return;
    if (e.state != EntryState::kLive || e.pins != 0) is_held[e.slab] = true;
    if (table_.retention.is_kept(id)) has_kept[e.slab] = true;
  });
  const Table::Lock lock(table_, patience);
  if (!lock) return kNone;
  auto offers = request.offers;
  std::erase_if(offers, [&](const auto& offer) {
    const uint32_t index = offer.first;
    return !table_.slabs.can_retire(index) || is_held[index] ||
           (has_kept[index] && !request.even_kept);
  });
  if (offers.empty()) return kNone;
  const auto [index, offer] = std::ranges::max(offers, {}, [&](const auto& each) {
    return std::tuple(!has_kept[each.first], each.second,
                      table_.age(table_.all_slabs[each.first].stamp));
  });
  if (offer == Offer::kIdle && request.reviewer != kNone)
    header_.classes[request.reviewer].evictions_to_review = 0;  // there may be more like it
  table_.all_slabs[index].is_retiring = true;
  return index;
}

}  // namespace ucm
