#include "store/local_tiers.h"

#include <thread>

namespace ucm {
namespace {

void pause_briefly() { std::this_thread::sleep_for(std::chrono::microseconds(500)); }

// The length of the stored prefix after a page, along the newest branch wherever it forks.
uint32_t pages_after(Table& table, const Kind& kind, Key key) {
  uint32_t pages = 0, id = kNone;
  const uint64_t now_us = wall_us();
  try {
    table.in_steps({}, [&] {
      if (pages == 0) id = table.index.find(kind, key);
      // The page may have left while others had the lock.
      if (id == kNone || table.entry(id).key != key) return false;
      id = table.policy.newest_child(id);
      if (id == kNone || table.retention.has_expired(id, now_us)) return false;
      key = table.entry(id).key;
      return ++pages < table.geometry.entries;
    });
  } catch (const std::system_error&) {  // a stopped process has the lock
  }
  return pages;
}

}  // namespace

LocalTiers::LocalTiers(std::shared_ptr<HostTier> tier, size_t io_threads)
    : host(std::move(tier)), readers_(Staging::make_readers(io_threads)) {}

LocalTiers::Disk LocalTiers::disk() {
  std::lock_guard guard(disk_mutex_);
  return disk_;
}

void LocalTiers::set_disk(std::shared_ptr<DiskTier> tier) {
  if (const auto writes = disk().writes) writes->drop_queued(true);
  Disk next{tier, tier ? std::make_shared<WriteBehind>(host, tier) : nullptr};
  std::lock_guard guard(disk_mutex_);
  std::swap(disk_, next);
}

std::shared_ptr<Table> LocalTiers::readable_table(Tier tier) {
  if (tier == Tier::kHost) return {host, &host->table};
  const auto ssd = disk().tier;
  return ssd && ssd->reads_on ? std::shared_ptr<Table>(ssd, &ssd->table) : nullptr;
}

std::vector<Tier> LocalTiers::locate(const Pages& pages) {
  std::vector<Tier> tiers(pages.keys.size(), Tier::kAbsent);
  Table::Lock(host->table).find_each(pages.shelf.kind, pages.keys, [&](size_t i, uint32_t id) {
    if (host->table.has_parts(id, pages.shelf.parts())) tiers[i] = Tier::kHost;
  });
  const auto tier = disk().tier;
  if (tier && std::ranges::count(tiers, Tier::kAbsent) > 0) {
    tier->locate(pages.shelf.kind, pages.keys, tiers.data());
  }
  return tiers;
}

Reservation LocalTiers::reserve(Pages pages, Tier origin, int64_t wait_ns) {
  // All ranks must get one answer, and only the time of the request tells that they offer for one.
  const bool is_one_offer =
      pages.asked_us != 0 || pages.shelf.count == pages.shelf.kind.shape.parts;
  const bool may_decline =
      is_only_tier && origin == Tier::kHost && is_one_offer && pages.label.keep_until_s == 0;
  Reservation reservation(host, std::move(pages), origin, may_decline);
  const int64_t deadline = now_ns() + wait_ns;
  const auto writes = disk().writes;
  const uint64_t bytes =
      reservation.claims.size() * reservation.pins.pages.shelf.kind.shape.slot_bytes();
  while (writes && now_ns() < deadline && writes->worth_waiting_for(bytes)) pause_briefly();
  for (;; pause_briefly()) {
    const bool writes_hold_room = writes && writes->holds_pins();
    if (reservation.extend() || reservation.is_barred || now_ns() >= deadline) break;
    const Drop why = reservation.shortfall;
    if (why != Drop::kLocked && !(why == Drop::kNoRoom && writes_hold_room)) break;
  }
  if (origin == Tier::kHost && reservation.held < reservation.claims.size()) {
    host->table.count_dropped(reservation.shortfall, reservation.claims.size() - reservation.held);
  }
  return reservation;
}

void LocalTiers::write_behind(const Reservation& reservation) {
  const auto writes = disk().writes;
  if (!writes) return;
  Pins pins(host, reservation.pins.pages.slice(0, reservation.held));
  for (size_t i = 0; i < reservation.held; ++i) {
    if ((pins.ids[i] = reservation.pins.ids[i]) != kNone) host->table.pin_again(pins.ids[i]);
  }
  writes->push(std::move(pins), false);
}

void LocalTiers::mark_used(Pins& pins) {
  pins.mark_used();
  const auto writes = disk().writes;
  if (!writes) return;
  const auto ids = pins.ids.begin();
  const auto first = std::ranges::find_if(pins.ids, [](uint32_t id) { return id != kNone; });
  const auto last = std::find(first, pins.ids.end(), kNone);
  writes->push({host, pins.pages.slice(first - ids, last - ids)}, true);
}

void LocalTiers::relabel(Pages pages) {
  Pins::lookup(host, pages, false).mark_used(false);
  if (const auto writes = disk().writes) writes->push({host, std::move(pages)}, true);
}

uint32_t LocalTiers::kept_until_s(const Pages& pages) {
  std::vector<uint32_t> until_s(pages.keys.size());
  for (const Tier tier : {Tier::kHost, Tier::kDisk}) {
    const auto table = readable_table(tier);
    if (!table) continue;
    Table::Lock(*table).find_each(pages.shelf.kind, pages.keys, [&](size_t i, uint32_t id) {
      until_s[i] = std::max(until_s[i], table->label(id).keep_until_s);
    });
  }
  return until_s.empty() ? UINT32_MAX : std::ranges::min(until_s);
}

Gap LocalTiers::gap(const Pages& pages) {
  Gap gap;
  const Kind& kind = pages.shelf.kind;
  std::vector<Departure> known(pages.keys.size(), Departure::kDiscarded);
  uint32_t branches = 0;
  const auto tier = disk().tier;
  const auto tables = {&host->table, tier ? &tier->table : nullptr};
  for (Table* table : tables) {
    if (!table || known.empty()) continue;
    const Table::Lock lock(*table);
    if (!lock) continue;
    // Looking a page up notices that it has just expired.
    gap.is_indexed |= table->index.find(kind, pages.keys[0]) != kNone;
    for (size_t i = 0; i < known.size(); ++i) {
      if (i > 0 && table->retention.may_expire()) table->index.find(kind, pages.keys[i]);
      known[i] = std::max(known[i], table->index.departure(pages.keys[i]));
    }
    if (pages.parent)
      branches = std::max(branches, table->policy.children(table->index.find(kind, pages.parent)));
  }
  const auto first =
      std::ranges::find_if(known, [](Departure why) { return why != Departure::kDiscarded; });
  if (first != known.end()) gap.departure = *first;
  // Where several prefixes have parted already, as after a system prompt, none is abandoned.
  if (gap.is_indexed || first != known.end() || branches != 1) return gap;
  for (Table* table : tables) {
    if (table) gap.abandoned = std::max(gap.abandoned, pages_after(*table, kind, pages.parent));
  }
  return gap;
}

void LocalTiers::unkeep(const Pages& pages) {
  const auto tier = disk().tier;
  for (Table* table : {&host->table, tier ? &tier->table : nullptr}) {
    if (!table) continue;
    Table::Lock(*table).find_each(pages.shelf.kind, pages.keys, [&](size_t, uint32_t id) {
      Life life = table->life(id);
      if (life.label.tenant != pages.label.tenant) return;
      if (std::exchange(life.label.keep_until_s, 0) <= pages.label.keep_until_s)
        table->retention.set_life(id, life);
    });
  }
  if (tier) labeller_.submit([tier, pages] { tier->store_labels(pages.shelf.kind, pages.keys); });
}

bool LocalTiers::has_strangers(const Pages& pages) {
  const auto tier = disk().tier;
  for (Table* table : {&host->table, tier ? &tier->table : nullptr}) {
    if (!table) continue;
    Table::Lock lock(*table);
    bool has_any = false;
    lock.find_each(pages.shelf.kind, pages.keys, [&](size_t, uint32_t id) {
      has_any |= table->label(id).tenant != pages.label.tenant;
    });
    if (has_any || !lock) return true;
  }
  return false;
}

std::unique_ptr<Staging> LocalTiers::stage(Pages pages, bool from_back) {
  return std::make_unique<Staging>(host, disk().tier, readers_, std::move(pages), from_back);
}

bool LocalTiers::flush(int64_t timeout_ns) {
  const auto writes = disk().writes;
  const int64_t deadline = now_ns() + timeout_ns;
  for (; writes && writes->backlog() > 0; pause_briefly()) {
    if (now_ns() >= deadline) return false;
  }
  return true;
}

void LocalTiers::drop_queued_writes() {
  if (const auto writes = disk().writes) writes->drop_queued(false);
}

}  // namespace ucm
