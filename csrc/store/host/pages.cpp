#include "store/host/pages.h"

namespace ucm {

Pages Pages::slice(size_t begin, size_t end) const {
  return {shelf, {keys.begin() + begin, keys.begin() + end}, parent_of(begin), label, asked_us};
}

Pins::Pins(std::shared_ptr<HostTier> tier, Pages wanted)
    : host(std::move(tier)),
      pages(std::move(wanted)),
      ids(pages.keys.size(), kNone),
      origins(pages.keys.size(), Tier::kAbsent) {}

Pins Pins::lookup(std::shared_ptr<HostTier> host, Pages pages, bool leading) {
  Pins pins(std::move(host), std::move(pages));
  Table& table = pins.host->table;
  const Shelf& shelf = pins.pages.shelf;
  bool broken = false;
  const auto pin_ready = [&](size_t at, std::span<uint32_t> ids) {
    for (uint32_t& id : ids) {
      if (broken || id == kNone || !table.has_parts(id, shelf.parts())) {
        id = kNone;
        broken = leading;
      }
    }
    table.pin(ids);
    for (const uint32_t id : ids) {
      if (id != kNone) pins.origins[at] = table.entry(id).origin;
      pins.ids[at++] = id;
    }
  };
  Table::Lock(table).find_in_runs(shelf.kind, pins.pages.keys, pin_ready);
  return pins;
}

void Pins::mark_used(bool is_hit) {
  Table& table = host->table;
  Table::Lock lock(table);
  const uint64_t now_us = wall_us();
  for (size_t i = 0; i < ids.size() && lock.goes_on(); ++i) {
    const uint32_t id = ids[i];
    if (id == kNone || !table.is_live(id)) continue;
    table.retention.note_use(id, pages.label, now_us);
    if (!is_hit) continue;
    table.index.touch(id);
    table.entry(id).origin = Tier::kHost;
    if (!std::exchange(table.entry(id).counted, false)) table.policy.use(id);
  }
  // Pages that were read from the back entered before their parents. This order keeps it cheap.
  for (size_t i = ids.size(); pages.shelf.chained && i-- > 1 && lock.goes_on();) {
    if (ids[i] != kNone && ids[i - 1] != kNone) table.policy.adopt(ids[i], ids[i - 1]);
  }
}

void Pins::keep(size_t begin, size_t end) {
  if (ids.empty()) return;
  end = std::min(end, ids.size());
  for (const auto outside :
       {std::span(ids).first(std::min(begin, end)), std::span(ids).subspan(end)}) {
    host->table.unpin(outside);
    std::ranges::fill(outside, kNone);
  }
}

Reservation::Reservation(std::shared_ptr<HostTier> host, Pages pages, Tier origin, bool may_decline)
    : pins(std::move(host), std::move(pages)),
      claims(pins.ids.size()),
      origin_(origin),
      may_decline_(may_decline) {}

bool Reservation::extend() {
  if (held == claims.size()) return true;
  Table& table = pins.host->table;
  bool has_pinned = false;
  const auto attempt = [&](Room& room) {
    if (!std::exchange(has_pinned, true)) pin_present(room.lock());
    if (room.lock()) take_pages(room);
  };
  if (!Room::make(table, {}, attempt)) shortfall = Drop::kLocked;
  pins.keep(0, held);
  if (held < claims.size() && is_chained_offload() && !is_barred)
    table.index.refuse(pins.pages.keys.back(), shortfall);
  return held == claims.size();
}

// Otherwise making room for one page could evict a later one.
void Reservation::pin_present(Table::Lock& lock) {
  const auto rest = std::span(pins.pages.keys).subspan(held);
  lock.find_in_runs(pins.pages.shelf.kind, rest, [&](size_t at, std::span<uint32_t> ids) {
    pins.host->table.pin(ids);
    std::ranges::copy(ids, &pins.ids[held + at]);
  });
}

// Whether a clear forbids the first page that is not held. If so, that is the `shortfall`.
bool Reservation::meets_bar(uint64_t now_us) {
  const Pages& pages = pins.pages;
  const auto bars = [&](uint64_t tenant, uint64_t asked_us) {
    return pins.host->table.retention.is_barred(pages.shelf.kind.space, tenant, asked_us);
  };
  // What a lower tier still holds after a clear was not cleared, so any request may stage it.
  const bool is_dated = origin_ == Tier::kHost && pages.asked_us != 0;
  is_barred = inherited.empty() ? bars(pages.label.tenant, is_dated ? pages.asked_us : now_us)
                                : bars(inherited[held].label.tenant, inherited_us);
  if (is_barred) shortfall = Drop::kCleared;
  return is_barred;
}

void Reservation::keep_out_from(size_t page, Table::Lock& lock) {
  const Pages& pages = pins.pages;
  for (; page < pages.keys.size() && lock.goes_on(); ++page) {
    if (!pins.host->table.index.keep_out_after(pages.parent_of(page), pages.keys[page])) return;
  }
}

// Returns the entry for the first page that is not held, or else kNone with a `shortfall`.
uint32_t Reservation::insert_next(Room& room, uint32_t parent) {
  Table& table = pins.host->table;
  const Pages& pages = pins.pages;
  const Key key = pages.keys[held];
  shortfall = Drop::kDeclined;
  if (may_decline_ && table.index.was_declined_since(key, pages.asked_us)) return kNone;
  // A request waits for staged pages, so those find room whatever their tenant holds.
  const auto tenant = origin_ == Tier::kHost ? std::optional(pages.label.tenant) : std::nullopt;
  const auto [id, why] = room.insert({pages.shelf.kind, key, parent, 0, tenant, may_decline_});
  shortfall = why;
  if (id != kNone) table.entry(id).counted = origin_ != Tier::kHost && table.policy.uses(id) > 0;
  if (why == Drop::kDeclined && pages.shelf.chained) keep_out_from(held + 1, room.lock());
  return id;
}

void Reservation::take_pages(Room& room) {
  Table& table = pins.host->table;
  const Pages& pages = pins.pages;
  const Kind& kind = pages.shelf.kind;
  const uint64_t now_us = wall_us();
  if (meets_bar(now_us)) return;
  const Key before = pages.parent_of(held);
  const uint32_t anchor = before ? table.index.find(kind, before) : kNone;
  if (const auto why = table.index.was_refused(before);
      why && is_chained_offload() && anchor == kNone) {
    shortfall = *why;
    if (shortfall == Drop::kDeclined) keep_out_from(held, room.lock());
    return;
  }

  table.pin({&anchor, 1});
  for (uint32_t parent = anchor; held < claims.size(); ++held) {
    // While others had the lock, a clear may have begun, or the page may have been discarded.
    if (!room.lock().goes_on() || meets_bar(now_us)) break;
    uint32_t& id = pins.ids[held];
    if (id != kNone && !table.is_live(id)) {
      table.unpin({&id, 1});
      id = kNone;
    }
    bool is_new = false;
    if (id == kNone) {
      id = table.index.find(kind, pages.keys[held]);  // a key may repeat within a batch
      if ((is_new = id == kNone) && (id = insert_next(room, parent)) == kNone) break;
      table.pin({&id, 1});
    } else if (parent != kNone) {
      table.policy.adopt(id, parent);
    }
    if (inherited.empty()) table.retention.note_use(id, pages.label, now_us);
    if (!inherited.empty()) table.retention.inherit(id, inherited[held], is_new);
    claims[held] = table.claim(id, pages.shelf.parts());
    if (claims[held] != 0) table.entry(id).origin = origin_;
    if (pages.shelf.chained) parent = id;
  }
  table.unpin({&anchor, 1});
}

size_t Reservation::publish(bool verify) {
  const Shelf& shelf = pins.pages.shelf;
  const Kind& kind = shelf.kind;
  std::vector<std::pair<uint32_t, uint32_t>> work;
  for (size_t page = 0; page < held; ++page) {
    for (uint64_t parts = claims[page]; parts != 0; parts &= parts - 1) {
      work.emplace_back(page, std::countr_zero(parts));
    }
  }
  std::atomic<size_t> unsound{0};
  // Last written first: those bytes are the likeliest to be in the processor's cache.
  const auto finish_part = [&](size_t index) {
    const auto [page, part] = work[work.size() - 1 - index];
    std::byte* data = pins.host->slot(pins.ids[page]) + part * kind.shape.stride();
    const Key key = pins.pages.keys[page];
    if (!verify) {
      const uint64_t hash = hash64(data, kind.shape.part_bytes, 0);
      seal_part(data, kind.shape.part_bytes, key, kind.first_part + part, hash);
    }
    zero_padding(data, kind.shape.part_bytes);
    const bool sound =
        !verify || part_is_sound(data, kind.shape.part_bytes, key, kind.first_part + part);
    pins.host->table.settle(pins.ids[page], 1ull << part, uint64_t{sound} << part);
    unsound += !sound;
  };
  constexpr uint64_t kWorthThreadsBytes = 1 << 20;
  if (work.size() * kind.shape.part_bytes > kWorthThreadsBytes) {
    pins.host->hashers.for_each(work.size(), finish_part);
  } else {
    for (size_t index = 0; index < work.size(); ++index) finish_part(index);
  }
  std::ranges::fill(claims, 0);
  pins.host->table.counters.written_bytes += (work.size() - unsound) * kind.shape.part_bytes;
  if (unsound > 0) discard_empty(pins.host->table, pins.ids);
  return unsound;
}

void Reservation::abort() {
  bool gave_up = false;
  for (size_t page = 0; page < claims.size(); ++page) {
    if (claims[page] == 0) continue;
    pins.host->table.settle(pins.ids[page], std::exchange(claims[page], 0), 0);
    gave_up = true;
  }
  if (gave_up) discard_empty(pins.host->table, pins.ids);
  pins.release();
}

void discard_empty(Table& table, std::span<const uint32_t> ids) {
  const auto is_empty = [&](uint32_t id) {
    return id != kNone && table.entry(id).claimed == 0 && table.entry(id).ready == 0;
  };
  if (std::ranges::none_of(ids, is_empty)) return;
  Table::Lock lock(table);
  for (const uint32_t id : ids) {
    if (!lock.goes_on()) return;  // eviction will find them
    if (is_empty(id)) table.index.discard(id);
  }
}

}  // namespace ucm
