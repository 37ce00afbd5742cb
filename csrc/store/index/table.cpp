#include "store/index/table.h"

#include <fcntl.h>

#include <random>
#include <thread>

namespace ucm {
namespace {

constexpr uint64_t kMagic = 0x5845444E494D4355;  // "UCMINDEX"
// The bytes of the file that serve as locks.
constexpr uint32_t kTableByte = 0, kFirstOwnerByte = 2, kGuestByte = kFirstOwnerByte + kMaxOwners;
constexpr uint32_t kDutyBytes[] = {1, kGuestByte + 1, kGuestByte + 2};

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

IndexFile::IndexFile(int folder, const std::string& name)
    : offsets(require_geometry(folder, name)),
      mapping(open_or_throw(folder, name, O_RDWR).get(), offsets.end) {
  mapping.prefault();
}

Table::Table(int folder, const std::string& name, Role role)
    : IndexFile(folder, name), IndexView(mapping.data(), offsets), locks_(folder, name, false) {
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
    if (header.owners >> owner & 1 || !locks_.try_lock(kFirstOwnerByte + owner)) continue;
    owner_ = owner;
    load().pinned_pages = load().held_bytes = load().queued_pages = load().awaited = 0;
    header.owners |= 1ull << owner_;
    return true;
  }
  return false;
}

Table::~Table() {
  // Every pin holds the table, so none is left, and nobody needs to sweep after this owner.
  if (is_owner()) header.owners &= ~(1ull << owner_);
}

void Table::Lock::take() {
  if (!table_.locks_.is_open()) return;
  // Behind a stopped process, waiting in full again and again would stall the caller's server.
  const bool is_hurried = patience_.ns < kPatient;
  const int64_t timeout_ns = is_hurried && table_.timed_out_ ? kMillisecond / 10 : patience_.ns;
  int64_t deadline = 0;
  for (int attempt = 0;; ++attempt) {
    if (table_.mutex_.try_lock()) {
      if (table_.locks_.try_lock(kTableByte)) break;
      table_.mutex_.unlock();
    }
    if (!patience_.lasts()) return;
    if (attempt == 0) deadline = now_ns() + timeout_ns;
    if (now_ns() > deadline) {
      table_.timed_out_ = true;
      ++table_.counters.errors;
      ++table_.counters.lock_timeouts;
      return;
    }
    if (attempt > 32) ::usleep(is_hurried || attempt < 1000 ? 20 : 1000);
  }
  held_ = true;
  table_.timed_out_.store(false, std::memory_order_relaxed);
  const bool first = !std::exchange(table_.was_locked_, true) &&
                     !table_.locks_.held_by_others(kFirstOwnerByte, kMaxOwners + 1);
  if (table_.header.dirty.exchange(1) != 0 || first) table_.rebuild();
  ++table_.header.clock;
}

void Table::Lock::let_go() {
  if (!std::exchange(held_, false)) return;
  table_.header.dirty.store(0, std::memory_order_release);
  table_.locks_.unlock(kTableByte);
  table_.mutex_.unlock();
}

void Table::Lock::let_others_in() {
  constexpr int64_t kHoldNs = kMillisecond / 2;
  steps_ = 0;
  if (until_ns_ != 0) {
    if (now_ns() < until_ns_) return;
    let_go();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    take();
  }
  until_ns_ = now_ns() + kHoldNs;
}

Table::Duty::Duty(Table& table, Job job) : table_(table), job_(job) {
  // The file lock belongs to the whole process, so it does not exclude its other threads.
  if (table.on_duty_[job].exchange(true)) return;
  held_ = table.locks_.try_lock(kDutyBytes[job]);
  if (!held_) table.on_duty_[job] = false;
}

void Table::Duty::end() {
  if (!std::exchange(held_, false)) return;
  table_.locks_.unlock(kDutyBytes[job_]);
  table_.on_duty_[job_] = false;
}

void Table::in_steps(Patience patience, const std::function<bool()>& step) {
  for (Lock lock(*this, patience); lock.goes_on();) {
    if (!step()) return;
  }
  throw_errno("another process keeps an index locked; is it stopped?", ETIMEDOUT);
}

void Table::locked(Patience patience, const std::function<void()>& work) {
  in_steps(patience, [&] { return work(), false; });
}

void Table::for_each_entry(Patience patience, const std::function<void(uint32_t)>& visit) {
  in_steps(patience, [&, id = 0u]() mutable {
    if (id >= header.entries_touched) return false;
    visit(id++);
    return true;
  });
}

void Table::pin(std::span<const uint32_t> ids) {
  if (owner_ == kNone) return;
  std::lock_guard guard(pins_mutex_);
  uint64_t added = 0;
  for (const uint32_t id : ids) {
    if (id == kNone || pin_counts_[id]++ > 0) continue;
    if (entry(id).pins.fetch_or(1ull << owner_) == 0) entry(id).origin = Tier::kHost;
    ++added;
  }
  load().pinned_pages.fetch_add(added, std::memory_order_relaxed);
}

void Table::pin_again(uint32_t id) {
  std::lock_guard guard(pins_mutex_);
  ++pin_counts_[id];
}

void Table::unpin(std::span<const uint32_t> ids) {
  // A forked child must not drop its parent's pins.
  if (!is_owner()) return;
  std::lock_guard guard(pins_mutex_);
  uint64_t removed = 0;
  for (const uint32_t id : ids) {
    if (id == kNone || --pin_counts_[id] > 0) continue;
    entry(id).pins &= ~(1ull << owner_);
    ++removed;
  }
  load().pinned_pages.fetch_sub(removed, std::memory_order_relaxed);
}

uint64_t Table::total(std::atomic<uint64_t> Load::* field) const {
  uint64_t sum = 0;
  for (uint64_t owners = header.owners; owners != 0; owners &= owners - 1) {
    sum += header.loads[std::countr_zero(owners)].*field;
  }
  return sum;
}

void Table::count_dropped(Drop why, uint64_t pages) {
  counters.dropped_writes += pages;
  header.dropped[static_cast<uint32_t>(why)] += pages;
  header.unreported[static_cast<uint32_t>(why)] += pages;
}

uint64_t Table::unfilled(uint32_t id, uint64_t parts) const {
  // `settle` sets ready before it clears claimed, so read them the other way round.
  parts &= ~entry(id).claimed;
  return parts & ~entry(id).ready;
}

uint64_t Table::claim(uint32_t id, uint64_t parts) {
  parts = unfilled(id, parts);
  if (parts != 0) entry(id).claimed |= parts;
  return parts;
}

void Table::settle(uint32_t id, uint64_t parts, uint64_t sound) {
  if (!locks_.is_open()) return;
  entry(id).ready |= sound;
  entry(id).claimed &= ~parts;
}

int Table::share_ownership() { return locks_.share(kFirstOwnerByte + owner_); }

void Table::maintain(Patience patience) {
  if (dead_owners() != 0) bury_owners(patience);
  in_steps(patience,
           [&, passed = kNone]() mutable { return slabs.free_next_doomed(passed, uptime_ns()); });
}

// Exact with the lock, and otherwise a hint.
uint64_t Table::dead_owners() const {
  uint64_t dead = 0;
  for (uint64_t owners = header.owners; owners != 0; owners &= owners - 1) {
    const uint32_t owner = std::countr_zero(owners);
    if (owner != owner_ && !locks_.held_by_others(kFirstOwnerByte + owner)) dead |= 1ull << owner;
  }
  return dead & header.owners;  // one that has just left cleared its bit before it let go
}

// A dead owner keeps its bit until the last step, so that nobody takes its place too early.
void Table::bury_owners(Patience patience) {
  const Duty duty(*this, Duty::kBurial);
  if (!duty) return;
  uint64_t dead = 0;
  locked(patience, [&] { dead = dead_owners(); });
  for_each_entry(patience, [&](uint32_t id) {
    Entry& e = entry(id);
    if (!(e.pins & dead)) return;
    // Claims do not name their owner, so any unfinished part may belong to a dead process.
    const uint64_t claimed = e.claimed;
    const uint64_t ready = e.ready;
    const bool unfinished = (claimed & ~ready) != 0;
    if (e.holds_slot() && unfinished) index.doom(id, Entry::kRestNs);
    e.pins &= ~dead;
    if (ready == 0 && e.pins == 0) index.discard(id);
  });
  for (uint64_t left = dead; left != 0; left &= left - 1) {
    count_dropped(Drop::kKilled, header.loads[std::countr_zero(left)].queued_pages.exchange(0));
  }
  header.sick_owners &= ~dead;
  header.owners &= ~dead;
}

void Table::rebuild() {
  header.entries_touched = std::min(header.entries_touched, geometry.entries);
  if (!locks_.held_by_others(kDutyBytes[Duty::kErasing]) && !on_duty_[Duty::kErasing])
    header.scrubbed_slab = kNone;
  slabs.rebuild();
  index.rebuild();
  retention.rebuild();
}

}  // namespace ucm
