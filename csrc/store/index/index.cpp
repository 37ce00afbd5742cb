#include "store/index/index.h"

namespace ucm {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr uint32_t kDepartureBits = 3;

uint32_t departure_mark(Key key) { return key.high >> 32 & ~kDepartureBits; }

}  // namespace

uint32_t Index::walk(uint32_t id, Key key, uint32_t size_class, uint32_t first_part) const {
  for (; id != kNone; id = entry(id).next) {
    const Entry& e = entry(id);
    if (e.key == key && e.size_class == size_class && e.first_part == first_part) break;
  }
  return id;
}

uint32_t Index::find(const Kind& kind, Key key) {
  const uint32_t id = walk(bucket(key), key, slabs_.find_class(kind.shape), kind.first_part);
  if (id == kNone || !retention_.may_expire() || !retention_.has_expired(id, wall_us())) return id;
  hide(id, Departure::kExpired);
  return kNone;
}

void Index::find_all(const Kind& kind, std::span<const Key> keys, uint32_t* ids) {
  // In passes, so that the cache misses of a large table overlap instead of adding up.
  const uint32_t size_class = slabs_.find_class(kind.shape);
  const bool has_ttl = retention_.may_expire();
  const auto fetch = [&](uint32_t id) {
    if (id == kNone) return;
    if (has_ttl) __builtin_prefetch(&label(id).ttl_s);
    __builtin_prefetch(&entry(id), 1);
    __builtin_prefetch(&pin_counts_[id], 1);
  };
  for (size_t i = 0; i < keys.size(); ++i) ids[i] = bucket(keys[i]);
  for (size_t i = 0; i < keys.size(); ++i) fetch(ids[i]);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (ids[i] != kNone && entry(ids[i]).key != keys[i]) fetch(ids[i] = entry(ids[i]).next);
  }
  for (size_t i = 0; i < keys.size(); ++i)
    ids[i] = walk(ids[i], keys[i], size_class, kind.first_part);
  if (!has_ttl) return;
  const uint64_t now_us = wall_us();
  for (uint32_t& id : std::span(ids, keys.size())) {
    if (id != kNone && retention_.has_expired(id, now_us))
      hide(std::exchange(id, kNone), Departure::kExpired);
  }
}

std::vector<uint32_t> Index::live_entries() const {
  std::vector<uint32_t> ids;
  for (uint32_t id = 0; id < header.entries_touched; ++id) {
    if (is_live(id)) ids.push_back(id);
  }
  return ids;
}

void Index::enter(uint32_t id, const Kind& kind, Key key, uint32_t parent, uint32_t uses) {
  Entry& e = entry(id);
  e.key = key;
  e.ready.store(0, kRelaxed);
  e.claimed.store(0, kRelaxed);
  e.space = kind.space;
  e.first_part = kind.first_part;
  e.origin = Tier::kHost;
  e.counted = false;
  lives_[id] = {{}, 1};
  retention_.count(id, 1);
  note_departure(key, Departure::kDiscarded);
  if (was_refused(key)) refusal(key) = 0;
  slab_of(id).stamp = e.stamp = header.clock;
  e.state.store(EntryState::kLive, std::memory_order_release);
  push(bucket(key), id);
  ++slab_of(id).taken;
  header.pages.store(header.pages.load(kRelaxed) + 1, kRelaxed);
  header.used_bytes.store(header.used_bytes.load(kRelaxed) + kind.shape.slot_bytes(), kRelaxed);
  policy.admit(id, {e.size_class, key.high, parent, uses});
}

uint32_t Index::restore(uint32_t slab, uint32_t slot, const Record& record, Life life) {
  const Kind kind{all_slabs[slab].file.shape, record.first_part, record.space};
  const uint32_t twin =
      walk(bucket(record.key), record.key, all_slabs[slab].size_class, kind.first_part);
  if (twin != kNone) hide(twin, Departure::kDiscarded);
  const uint32_t id = slabs_.new_entry(slab, slot);
  if (id == kNone) return kNone;
  ++header.clock;
  enter(id, kind, record.key, kNone, record.uses);
  life.used_us = std::max<uint64_t>(life.used_us, 1);
  retention_.set_life(id, life);
  entry(id).ready.store(kind.shape.all_parts(), kRelaxed);
  return id;
}

// Adds the page's age to a moving average, over about half as many pages as its size class holds.
void Index::average(double& mean, uint32_t id) const {
  const double pages = double(class_of(id).slabs) * slab_of(id).slots;
  mean += (age(entry(id).stamp) - mean) / (1 + pages / 2);
}

void Index::touch(uint32_t id) {
  average(class_of(id).hit_age, id);
  slab_of(id).stamp = entry(id).stamp = header.clock;
}

void Index::leave(uint32_t id, EntryState next, Departure why) {
  Entry& e = entry(id);
  e.state = next;
  uint32_t* link = &bucket(e.key);
  while (*link != id) link = &entry(*link).next;
  *link = e.next;
  if (next == EntryState::kFree) --slab_of(id).taken;
  --header.pages;
  header.used_bytes -= shape_of(id).slot_bytes();
  retention_.count(id, -1);
  note_departure(e.key, why);
  header.leavers[header.leaver_count++ % kLeavers] = id;
  policy.remove(id, e.key.high, why == Departure::kEvicted);
}

void Index::evict(uint32_t id, bool is_handed_over) {
  // Pages that leave with their whole slab say nothing about how long their class keeps others.
  if (!is_handed_over) average(class_of(id).eviction_age, id);
  leave(id, EntryState::kFree, Departure::kEvicted);
}

void Index::hide(uint32_t id, Departure why) {
  if (!is_live(id)) return;
  leave(id, EntryState::kErasing, why);
  entry(id).rest_until(0);
  slabs_.count_erasing(id, 1);
}

void Index::discard(uint32_t id) {
  if (!is_live(id)) return;
  if (entry(id).pins != 0) return doom(id, 0);
  leave(id, EntryState::kFree, Departure::kDiscarded);
  slabs_.make_free(id);
}

void Index::doom(uint32_t id, int64_t rest_ns) {
  if (is_live(id)) {
    leave(id, EntryState::kDoomed, Departure::kDiscarded);
    push(header.doomed_head, id);
  }
  entry(id).rest_until(uptime_ns() + rest_ns);
}

void Index::note_departure(Key key, Departure why) {
  uint32_t& noted = departures_[key.low % departures_.size()];
  if (why == Departure::kEvicted || why == Departure::kExpired) {
    noted = departure_mark(key) | static_cast<uint32_t>(why);
  } else if (departure(key) != Departure::kDiscarded) {
    noted = 0;
  }
}

Departure Index::departure(Key key) const {
  const uint32_t noted = departures_[key.low % departures_.size()] ^ departure_mark(key);
  return noted <= kDepartureBits ? static_cast<Departure>(noted) : Departure::kDiscarded;
}

void Index::keep_out(const Policy::Offer& offer, Key key) {
  policy.keep_out(offer);
  note_departure(key, Departure::kEvicted);
  header.declines[key.low % std::size(header.declines)] = {key.high, wall_us()};
}

bool Index::keep_out_after(Key parent, Key key) {
  if (!policy.keep_out_after(parent.high, key.high)) return false;
  note_departure(key, Departure::kEvicted);
  return true;
}

bool Index::was_declined_since(Key key, uint64_t asked_us) const {
  const Decline& decline = header.declines[key.low % std::size(header.declines)];
  return asked_us != 0 && decline.key_hash == key.high && asked_us <= decline.at_us;
}

void Index::rebuild() {
  header.leaver_count += kLeavers + 1;  // Pages may have been dropped without entering the ring.
  std::ranges::fill(buckets, kNone);
  uint64_t pages = 0, used_bytes = 0;
  for (uint32_t id = 0; id < header.entries_touched; ++id) {
    Entry& e = entry(id);
    if (e.pins & ~header.owners) e.pins &= header.owners;
    if (!is_live(id)) continue;
    e.origin = Tier::kHost;
    e.counted = false;
    push(bucket(e.key), id);
    ++pages;
    used_bytes += shape_of(id).slot_bytes();
  }
  header.pages = pages;
  header.used_bytes = used_bytes;
  policy.rebuild([&](uint32_t id) {
    return id < header.entries_touched && is_live(id) ? entry(id).size_class : kNone;
  });
}

}  // namespace ucm
