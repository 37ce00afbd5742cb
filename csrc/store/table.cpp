// Opening, locking, finding and pinning.
#include "store/table.h"

#include <fcntl.h>

#include <algorithm>
#include <random>
#include <thread>

namespace ucm {
namespace {

constexpr uint64_t kMagic = 0x5845444E494D4355;  // "UCMINDEX"
constexpr auto kRelaxed = std::memory_order_relaxed;

struct Offsets {
  explicit Offsets(const Geometry& geometry)
      : bucket_count(uint64_t{geometry.entries} * 3 / 2),
        departure_count(uint64_t{geometry.entries} * 2),
        tenant_columns(std::clamp(geometry.entries / 16, 64u, 1024u)),
        slabs(align_up(sizeof(Header), 64)),
        entries(slabs + align_up(geometry.slabs * sizeof(Slab), 64)),
        lives(entries + geometry.entries * sizeof(Entry)),
        buckets(lives + align_up(geometry.entries * sizeof(Life), 64)),
        departures(buckets + align_up(bucket_count * sizeof(uint32_t), 64)),
        tenants(departures + align_up(departure_count * sizeof(uint32_t), 64)),
        policy(tenants + align_up(2 * tenant_columns * sizeof(uint64_t), 64)),
        end(align_up(policy + Policy::bytes(geometry.entries))) {}
  uint64_t bucket_count, departure_count, tenant_columns;
  uint64_t slabs, entries, lives, buckets, departures, tenants, policy, end;
};

uint64_t header_checksum(const Header& header) {
  return hash64(&header, offsetof(Header, checksum), 0);
}

bool plausible(const Geometry& g) {
  return g.entries - 1 < 1u << 28 && g.slabs - 1 < 0xFFFF && g.folders <= kMaxFolders &&
         g.slab_bytes - 1 < 1ull << 46 && (g.folders > 0 || g.slabs_per_chunk - 1 < g.slabs);
}

Geometry require_geometry(int folder, const std::string& name) {
  const auto geometry = Table::peek(folder, name);
  if (!geometry) throw_errno(name + " is not a ucm index", EBADMSG);
  return *geometry;
}

}  // namespace

uint64_t Table::file_bytes(const Geometry& geometry) { return Offsets(geometry).end; }

void Table::create(int folder, const std::string& name, const Geometry& geometry) {
  if (!plausible(geometry)) throw_errno("impossible geometry for " + name, EINVAL);
  const Fd fd = open_or_throw(folder, name, O_RDWR | O_CREAT | O_EXCL);
  const auto header = std::make_unique<Header>();
  header->magic = kMagic;
  header->version = kIndexVersion;
  header->geometry = geometry;
  header->checksum = header_checksum(*header);
  header->tenant_seed = std::random_device()();
  header->capacity_bytes = geometry.capacity_bytes;
  header->data_bytes = geometry.data_bytes;
  header->slab_bytes = geometry.slab_bytes;
  if (::ftruncate(fd.get(), file_bytes(geometry)) == 0) {
    Workers no_helpers("ucm-reserve", 0);
    Mapping(fd.get(), file_bytes(geometry)).populate(0, file_bytes(geometry), no_helpers);
  }
  int error = reserve_space(fd.get(), file_bytes(geometry));
  if (error == 0) error = write_all(fd.get(), header.get(), sizeof(Header), 0);
  if (error != 0) throw_errno("cannot make " + name, error);
}

std::optional<Geometry> Table::peek(int folder, const std::string& name) {
  const Fd fd = open_in(folder, name, O_RDONLY);
  if (!fd && errno != ENOENT) throw_errno("cannot open " + name);
  const auto header = std::make_unique<Header>();
  const bool whole = fd && read_all(fd.get(), header.get(), sizeof(Header), 0) == 0 &&
                     header->magic == kMagic && header->version == kIndexVersion &&
                     header->checksum == header_checksum(*header) && plausible(header->geometry) &&
                     file_size(fd.get()) == file_bytes(header->geometry);
  return whole ? std::optional(header->geometry) : std::nullopt;
}

bool Table::in_use(int folder, const std::string& name) {
  if (::faccessat(folder, name.c_str(), F_OK, 0) != 0) return false;
  return LockFile(folder, name, false).held_by_others(kFirstOwnerByte, kMaxOwners + 1);
}

Table::Table(int folder, const std::string& name, Role role)
    : geometry_(require_geometry(folder, name)),
      locks_(folder, name, false),
      file_(open_or_throw(folder, name, O_RDWR).get(), file_bytes(geometry_)),
      pin_counts_memory_(-1, geometry_.entries * sizeof(uint32_t)) {
  const Offsets offsets(geometry_);
  file_.prefault();
  header_ = reinterpret_cast<Header*>(file_.data());
  slabs_ = reinterpret_cast<Slab*>(file_.data() + offsets.slabs);
  entries_ = reinterpret_cast<Entry*>(file_.data() + offsets.entries);
  buckets_ = reinterpret_cast<uint32_t*>(file_.data() + offsets.buckets);
  bucket_count_ = offsets.bucket_count;
  lives_ = reinterpret_cast<Life*>(file_.data() + offsets.lives);
  departures_ = reinterpret_cast<uint32_t*>(file_.data() + offsets.departures);
  departure_count_ = offsets.departure_count;
  tenant_bytes_ = reinterpret_cast<uint64_t*>(file_.data() + offsets.tenants);
  tenant_columns_ = offsets.tenant_columns;
  policy_ = std::make_unique<Policy>(file_.data() + offsets.policy, geometry_.entries);
  pin_counts_ = reinterpret_cast<uint32_t*>(pin_counts_memory_.data());

  for (const int64_t deadline = now_ns() + kPatient;; ::usleep(1000)) {
    {
      const Lock lock(*this, kPatient);
      if (!lock)
        throw_errno("another process keeps " + name + " locked; is it stopped?", ETIMEDOUT);
      if (take_place(role)) break;
      if (dead_owners() == 0 || now_ns() > deadline)
        throw_errno("64 processes already share " + name, EUSERS);
    }
    maintain(kPatient);
  }
  maintain(kPatient);
}

bool Table::take_place(Role role) {
  if (role == Role::kGuest) return locks_.try_lock(kGuestByte, true);
  for (uint32_t owner = 0; owner < kMaxOwners; ++owner) {
    if (header_->owners >> owner & 1 || !locks_.try_lock(kFirstOwnerByte + owner)) continue;
    owner_ = owner;
    load().pinned_pages = load().held_bytes = load().queued_pages = load().awaited = 0;
    header_->owners |= 1ull << owner_;
    return true;
  }
  return false;
}

Table::~Table() {
  // Every pin holds the table, so none is left, and nobody needs to sweep after this owner.
  if (!locks_.is_open() || owner_ == kNone) return;
  header_->owners &= ~(1ull << owner_);
}

Table::Lock::Lock(Table& table, Patience patience) : table_(table) {
  if (!table.locks_.is_open()) return;
  // Behind a stopped process, waiting in full again and again would stall the caller's server.
  const bool is_hurried = patience.ns < kPatient;
  const int64_t timeout_ns = is_hurried && table.timed_out_ ? kMillisecond / 10 : patience.ns;
  int64_t deadline = 0;
  for (int attempt = 0;; ++attempt) {
    if (table.mutex_.try_lock()) {
      if (table.locks_.try_lock(kTableByte)) break;
      table.mutex_.unlock();
    }
    if (!patience.lasts()) return;
    if (attempt == 0) deadline = now_ns() + timeout_ns;
    if (now_ns() > deadline) {
      table.timed_out_ = true;
      ++table.counters.errors;
      ++table.counters.lock_timeouts;
      return;
    }
    if (attempt > 32) ::usleep(is_hurried || attempt < 1000 ? 20 : 1000);
  }
  held_ = true;
  table.timed_out_.store(false, kRelaxed);
  const bool first = !std::exchange(table.was_locked_, true) &&
                     !table.locks_.held_by_others(kFirstOwnerByte, kMaxOwners + 1);
  if (table.header_->dirty.exchange(1) != 0 || first) table.rebuild();
  ++table.header_->clock;
}

Table::Lock::~Lock() {
  if (!held_) return;
  table_.header_->dirty.store(0, std::memory_order_release);
  table_.locks_.unlock(kTableByte);
  table_.mutex_.unlock();
}

Table::Duty::Duty(Table& table, uint32_t byte) : table_(table), byte_(byte) {
  // The file lock belongs to the whole process, so it does not exclude its other threads.
  std::atomic<bool>& on_duty = table.on_duty_[byte - kHandoverByte];
  if (on_duty.exchange(true)) return;
  held_ = table.locks_.try_lock(byte);
  if (!held_) on_duty = false;
}

Table::Duty::~Duty() {
  if (!held_) return;
  table_.locks_.unlock(byte_);
  table_.on_duty_[byte_ - kHandoverByte] = false;
}

void Table::in_steps(Patience patience, const std::function<bool()>& step) {
  constexpr int64_t kHoldNs = kMillisecond / 2;
  constexpr int kStepsUnwatched = 32;
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    const Lock lock(*this, patience);
    if (!lock) throw_errno("another process keeps an index locked; is it stopped?", ETIMEDOUT);
    for (const int64_t until = now_ns() + kHoldNs; now_ns() < until;) {
      for (int i = 0; i < kStepsUnwatched; ++i) {
        if (!step()) return;
      }
    }
  }
}

void Table::for_each_entry(Patience patience, const std::function<void(uint32_t)>& visit) {
  in_steps(patience, [&, id = 0u]() mutable {
    if (id >= header_->entries_touched) return false;
    visit(id++);
    return true;
  });
}

uint32_t Table::walk(uint32_t id, Key key, uint32_t size_class, uint32_t first_part) const {
  for (; id != kNone; id = entries_[id].next) {
    const Entry& e = entries_[id];
    if (e.key == key && e.size_class == size_class && e.first_part == first_part) break;
  }
  return id;
}

uint32_t Table::find(const Kind& kind, Key key) {
  const uint32_t id = walk(bucket(key), key, find_class(kind.shape), kind.first_part);
  if (id == kNone || !may_expire() || !has_expired(id, wall_us())) return id;
  hide(id, Departure::kExpired);
  return kNone;
}

void Table::find_all(const Kind& kind, std::span<const Key> keys, uint32_t* ids) {
  // In passes, so that the cache misses of a large table overlap instead of adding up.
  const uint32_t size_class = find_class(kind.shape);
  const bool has_ttl = may_expire();
  const auto fetch = [&](uint32_t id) {
    if (id == kNone) return;
    if (has_ttl) __builtin_prefetch(&lives_[id].label.ttl_s);
    __builtin_prefetch(&entries_[id], 1);
    __builtin_prefetch(&pin_counts_[id], 1);
  };
  for (size_t i = 0; i < keys.size(); ++i) ids[i] = bucket(keys[i]);
  for (size_t i = 0; i < keys.size(); ++i) fetch(ids[i]);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (ids[i] != kNone && entries_[ids[i]].key != keys[i]) fetch(ids[i] = entries_[ids[i]].next);
  }
  for (size_t i = 0; i < keys.size(); ++i)
    ids[i] = walk(ids[i], keys[i], size_class, kind.first_part);
  if (!has_ttl) return;
  const uint64_t now_us = wall_us();
  for (uint32_t& id : std::span(ids, keys.size())) {
    if (id != kNone && has_expired(id, now_us)) hide(std::exchange(id, kNone), Departure::kExpired);
  }
}

void Table::pin(std::span<const uint32_t> ids) {
  if (owner_ == kNone) return;
  std::lock_guard guard(pins_mutex_);
  uint64_t added = 0;
  for (const uint32_t id : ids) {
    if (id == kNone || pin_counts_[id]++ > 0) continue;
    if (entries_[id].pins.fetch_or(1ull << owner_) == 0) entries_[id].origin = Tier::kHost;
    ++added;
  }
  load().pinned_pages.fetch_add(added, kRelaxed);
}

void Table::pin_again(uint32_t id) {
  std::lock_guard guard(pins_mutex_);
  ++pin_counts_[id];
}

void Table::unpin(std::span<const uint32_t> ids) {
  // A forked child must not drop its parent's pins.
  if (!locks_.is_open() || owner_ == kNone) return;
  std::lock_guard guard(pins_mutex_);
  uint64_t removed = 0;
  for (const uint32_t id : ids) {
    if (id == kNone || --pin_counts_[id] > 0) continue;
    entries_[id].pins &= ~(1ull << owner_);
    ++removed;
  }
  load().pinned_pages.fetch_sub(removed, kRelaxed);
}

uint64_t Table::total(std::atomic<uint64_t> Load::* field) const {
  uint64_t sum = 0;
  for (uint64_t owners = header_->owners; owners != 0; owners &= owners - 1) {
    sum += header_->loads[std::countr_zero(owners)].*field;
  }
  return sum;
}

void Table::count_dropped(Drop why, uint64_t pages) {
  counters.dropped_writes += pages;
  header_->dropped[static_cast<uint32_t>(why)] += pages;
  header_->unreported[static_cast<uint32_t>(why)] += pages;
}

uint64_t Table::claim(uint32_t id, uint64_t parts) {
  // `settle` sets ready before it clears claimed, so read them the other way round.
  parts &= ~entries_[id].claimed;
  parts &= ~entries_[id].ready;
  if (parts != 0) entries_[id].claimed |= parts;
  return parts;
}

void Table::settle(uint32_t id, uint64_t parts, uint64_t sound) {
  if (!locks_.is_open()) return;
  entries_[id].ready |= sound;
  entries_[id].claimed &= ~parts;
}

void Table::touch(uint32_t id) {
  average(header_->classes[entries_[id].size_class].hit_age, age(entries_[id].stamp), id);
  slabs_[entries_[id].slab].stamp = entries_[id].stamp = header_->clock;
}

uint32_t Table::insert(const Kind& kind, Key key, uint32_t parent, uint32_t uses,
                       std::optional<uint64_t> tenant, bool may_decline) {
  why_not_ = Drop::kNoRoom;
  const uint32_t size_class = make_class(kind.shape);
  const Policy::Offer offer{size_class, key.high, parent, uses};
  const uint32_t id = size_class == kNone ? kNone : allocate(offer, tenant, may_decline);
  if (id == kNone && may_decline && why_not_ == Drop::kDeclined) keep_out(offer, key);
  if (id == kNone) return kNone;
  enter(id, kind, key, parent, uses);
  note_admission(id);
  if (was_refused(key)) refusal(key) = 0;
  return id;
}

void Table::enter(uint32_t id, const Kind& kind, Key key, uint32_t parent, uint32_t uses) {
  Entry& e = entries_[id];
  e.key = key;
  e.ready.store(0, kRelaxed);
  e.claimed.store(0, kRelaxed);
  e.space = kind.space;
  e.first_part = kind.first_part;
  e.origin = Tier::kHost;
  e.counted = false;
  lives_[id] = {{}, 1};
  count_life(id, 1);
  note_departure(key, Departure::kDiscarded);
  slabs_[e.slab].stamp = e.stamp = header_->clock;
  e.state.store(EntryState::kLive, std::memory_order_release);
  push(bucket(key), id);
  ++slabs_[e.slab].taken;
  header_->pages.store(header_->pages.load(kRelaxed) + 1, kRelaxed);
  header_->used_bytes.store(header_->used_bytes.load(kRelaxed) + kind.shape.slot_bytes(), kRelaxed);
  policy_->admit(id, {e.size_class, key.high, parent, uses});
}

void Table::leave(uint32_t id, EntryState next, Departure why) {
  Entry& e = entries_[id];
  e.state = next;
  uint32_t* link = &bucket(e.key);
  while (*link != id) link = &entries_[*link].next;
  *link = e.next;
  if (next == EntryState::kFree) --slabs_[e.slab].taken;
  --header_->pages;
  header_->used_bytes -= slabs_[e.slab].file.shape.slot_bytes();
  count_life(id, -1);
  note_departure(e.key, why);
  header_->leavers[header_->leaver_count++ % kLeavers] = id;
  policy_->remove(id, e.key.high, why == Departure::kEvicted);
}

void Table::evict(uint32_t id) {
  leave(id, EntryState::kFree, Departure::kEvicted);
  ++counters.evictions;
}

void Table::hide(uint32_t id, Departure why) {
  Entry& e = entries_[id];
  if (e.state != EntryState::kLive) return;
  leave(id, EntryState::kErasing, why);
  e.key.low = 0;
  ++slabs_[e.slab].erasing;
  ++header_->erasing;
}

void Table::await_erasing(uint32_t id) {
  Entry& e = entries_[id];
  e.key.low = 0;
  e.state = EntryState::kErasing;
  ++slabs_[e.slab].taken;
  ++slabs_[e.slab].erasing;
  ++header_->erasing;
}

void Table::make_free(uint32_t id) {
  Entry& e = entries_[id];
  if (slabs_[e.slab].is_retiring) return await_erasing(id);
  e.state = EntryState::kFree;
  push(header_->classes[e.size_class].free_head, id);
}

void Table::discard(uint32_t id) {
  Entry& e = entries_[id];
  if (e.state != EntryState::kLive) return;
  if (e.pins != 0) return doom(id, 0);
  leave(id, EntryState::kFree, Departure::kDiscarded);
  make_free(id);
}

void Table::push(uint32_t& head, uint32_t id) {
  entries_[id].next = head;
  head = id;
}

Kind Table::kind_of(uint32_t id) const {
  const Entry& e = entries_[id];
  return {slabs_[e.slab].file.shape, e.first_part, e.space};
}

std::vector<uint32_t> Table::live_entries() const {
  std::vector<uint32_t> ids;
  ids.reserve(header_->pages);
  for (uint32_t id = 0; id < header_->entries_touched; ++id) {
    if (entries_[id].state == EntryState::kLive) ids.push_back(id);
  }
  return ids;
}

}  // namespace ucm
