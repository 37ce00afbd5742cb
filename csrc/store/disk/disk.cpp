// Reading and writing pages on SSD.
#include "store/disk/disk.h"

#include <fcntl.h>

#include <cstring>

#include "store/index/room.h"

namespace ucm {

// Each piece is timed by itself, so that a huge page on a busy disk is not taken for a stall.
constexpr uint64_t kPieceBytes = 9 << 20;

// Marks I/O as under way, so that a stall can be seen from another thread.
class DiskTier::Watched {
 public:
  explicit Watched(DiskTier& disk) : disk_(disk) {
    std::lock_guard guard(disk_.io_mutex_);
    mark_ = disk_.io_started_ns_.insert(now_ns());
  }
  ~Watched() {
    std::lock_guard guard(disk_.io_mutex_);
    disk_.io_started_ns_.erase(mark_);
  }

  template <class Io, class Byte>
  int in_pieces(Io io, int fd, Byte* data, uint64_t bytes, uint64_t offset) {
    for (uint64_t done = 0; done < bytes; done += kPieceBytes) {
      if (const int error = io(fd, data + done, std::min(kPieceBytes, bytes - done), offset + done))
        return error;
      std::lock_guard guard(disk_.io_mutex_);
      disk_.io_started_ns_.erase(std::exchange(mark_, disk_.io_started_ns_.insert(now_ns())));
    }
    return 0;
  }

 private:
  DiskTier& disk_;
  std::multiset<int64_t>::iterator mark_;
};

int write_record(int folder, const SlabFile& file, uint32_t slot, const Record* record) {
  Record stored = record ? *record : Record{};
  if (record) stored.seal(file.generation, slot);
  const Fd fd = open_in(folder, file.records_name(), O_WRONLY);
  return fd ? write_all(fd.get(), &stored, sizeof stored, slot * sizeof(Record)) : errno;
}

int delete_slab(int folder, const SlabFile& file) {
  for (const std::string& name : {file.records_name(), file.slots_name(), file.labels_name()}) {
    if (::unlinkat(folder, name.c_str(), 0) != 0 && errno != ENOENT) return errno;
  }
  return 0;
}

DiskTier::DiskTier(int index_folder, const std::string& index_name, const std::vector<int>& folders,
                   bool direct, Role role)
    : IndexedTier(index_folder, index_name, role), direct_(direct) {
  if (folders.size() != table.geometry.folders) throw_errno("wrong number of SSD folders", EINVAL);
  for (const int folder : folders)
    folders_.push_back(open_or_throw(folder, ".", O_RDONLY | O_DIRECTORY));
}

// Runs `io` on the file opened with O_DIRECT, and falls back to buffered I/O if only that works.
template <class Io>
int DiskTier::with_data_file(int folder, const std::string& name, int flags, Io io) {
  const auto attempt = [&](int extra_flags) {
    const Fd fd = open_in(folder, name, flags | extra_flags);
    return fd ? io(fd.get()) : errno;
  };
  if (!direct_) return attempt(0);
  int error = attempt(O_DIRECT);
  if (error == EINVAL && (error = attempt(0)) == 0) direct_ = false;
  return error;
}

// Calls `visit` with the lock, and with the page's position and entry.
template <class Visit>
void DiskTier::for_each_readable(const Kind& kind, std::span<const Key> keys, Visit visit) {
  Table::Lock(table).find_each(kind, keys, [&](size_t i, uint32_t id) {
    if (table.entry(id).ready != 0) visit(i, id);
  });
}

void DiskTier::locate(const Kind& kind, std::span<const Key> keys, Tier* tiers) {
  if (!reads_on) return;
  for_each_readable(kind, keys, [&](size_t i, uint32_t) {
    if (tiers[i] == Tier::kAbsent) tiers[i] = Tier::kDisk;
  });
}

std::vector<Life> DiskTier::lives(const Kind& kind, std::span<const Key> keys) {
  std::vector<Life> found(keys.size());
  for_each_readable(kind, keys, [&](size_t i, uint32_t id) { found[i] = table.life(id); });
  return found;
}

DiskTier::Slot DiskTier::pin(uint32_t id) {
  table.pin({&id, 1});
  return {{&table, {id}}, id};
}

std::optional<Outcome> DiskTier::start_read(Read& read, ReadQueue* queue, const Read* earlier) {
  if (!reads_on) return Outcome::kIoError;
  for_each_readable(read.kind, {&read.key, 1}, [&](size_t, uint32_t id) { read.slot = pin(id); });
  if (!read.slot) return Outcome::kEvicted;
  const Slab& slab = table.slab_of(read.slot.id);
  const Shape shape = read.kind.shape;
  read.offset = table.entry(read.slot.id).slot * shape.slot_bytes();
  table.header.last_read_ns = now_ns();
  if (!queue || !direct_) return finish_read(read);
  if (earlier && earlier->slot.pin.get() == &table && &table.slab_of(earlier->slot.id) == &slab) {
    read.file = earlier->file;
  } else {
    const Watched watched(*this);
    read.file = std::make_shared<Fd>(
        open_in(folders_[slab.folder].get(), slab.file.slots_name(), O_RDONLY | O_DIRECT));
  }
  return queue_next_piece(read, *queue) ? std::nullopt : std::optional(finish_read(read));
}

bool DiskTier::queue_next_piece(Read& read, ReadQueue& queue) {
  const auto [at, bytes] = read.rest();
  if (bytes == 0) return false;
  read.watched = std::make_shared<Watched>(*this);
  return queue.start(read, read.file->get(), read.to + at, std::min(bytes, kPieceBytes),
                     read.offset + at);
}

// What the queue did not bring, for whatever reason, is read here, so errors take only this path.
Outcome DiskTier::finish_read(Read& read) {
  const Slot slot = std::move(read.slot);
  const Slab& slab = table.slab_of(slot.id);
  const Shape shape = read.kind.shape;
  const uint64_t stride = shape.stride();
  read.watched.reset();
  int error = 0;
  if (const auto rest = read.rest(); rest.second > 0) {
    Watched watched(*this);
    error =
        with_data_file(folders_[slab.folder].get(), slab.file.slots_name(), O_RDONLY, [&](int fd) {
          const auto [at, bytes] = rest;
          return watched.in_pieces(read_all, fd, read.to + at, bytes, read.offset + at);
        });
  }
  table.header.last_read_ns = now_ns();
  bool sound = error == 0;
  for (uint32_t part = read.first; sound && part < read.first + read.count; ++part) {
    const uint32_t number = read.kind.first_part + part;
    sound = part_is_sound(read.to + part * stride, shape.part_bytes, read.key, number);
  }
  if (sound) {
    read_errors_in_a_row_ = 0;
    table.counters.read_bytes += uint64_t{read.count} * shape.part_bytes;
    return Outcome::kWhole;
  }
  ++table.counters.errors;
  if (error == 0 || error == ENOENT || error == ENODATA) {
    ++table.counters.corrupt;
    forget(slot);
    return Outcome::kCorrupt;
  }
  // A single error drops its page. Several in a row point to the disk, so the pages are kept.
  constexpr int kSickAfter = 3;
  if (++read_errors_in_a_row_ >= kSickAfter) {
    switch_off(error, true);
  } else if (error == EIO) {
    forget(slot);
  }
  return Outcome::kIoError;
}

// Keeps the writes of any 24 hours within the budget, and spreads them: what has been written since
// the start of each of those hours may be only a few hours ahead of an even pace. Pages that were
// never hit get half of that, since most never will be. The rest is for pages that have been hit.
bool DiskTier::spend_budget(uint64_t bytes, uint32_t uses) {
  constexpr double kHoursAhead = 5;
  constexpr uint64_t kHourUs = 3600 * kSecondUs;
  const uint64_t budget = table.geometry.daily_write_bytes;
  if (budget == 0) return true;
  Header& header = table.header;
  const uint64_t now_us = wall_us(), hour = now_us / kHourUs;
  if (std::exchange(header.budget_hour[hour % kBudgetHours], hour) != hour) {
    header.budget_spent[hour % kBudgetHours] = 0;
  }
  const double pace = (uses == 0 ? 0.5 : 1) * budget / (kBudgetHours + kHoursAhead);
  double allowed = pace * (kHoursAhead + double(now_us % kHourUs) / kHourUs) - bytes;
  for (uint64_t past = hour; past + kBudgetHours > hour; --past, allowed += pace) {
    const uint32_t i = past % kBudgetHours;
    if (header.budget_hour[i] >= past) allowed -= header.budget_spent[i];
    if (allowed < 0) return false;
  }
  header.budget_spent[hour % kBudgetHours] += bytes;
  return true;
}

DiskTier::Slot DiskTier::claim(const Kind& kind, Record& record, const Label& wished, bool used,
                               bool may_write) {
  Slot slot;
  Drop why = Drop::kTierOff;
  bool paid = false, is_blocked = false;
  const auto insert = [&](Room& room, uint32_t parent) {
    const auto head_dropped =
        parent == kNone ? table.index.was_refused(record.parent) : std::nullopt;
    const bool is_wanted = record.uses > 0 || wished.keep_until_s != 0;
    uint32_t id = kNone;
    if (head_dropped) {
      why = *head_dropped;
    } else if (!paid && !(paid = spend_budget(kind.shape.slot_bytes(), is_wanted))) {
      why = Drop::kBudget;
    } else {
      table.pin({&parent, 1});
      const InsertResult result =
          room.insert({kind, record.key, parent, record.uses, wished.tenant});
      table.unpin({&parent, 1});
      id = result.id, why = result.why;
      is_blocked = id == kNone && table.header.dead_slabs > 0;
    }
    if (id == kNone) table.index.refuse(record.key, why);
    return id;
  };
  const auto attempt = [&](Room& room) {
    is_blocked = false;
    const uint32_t parent = record.parent ? table.index.find(kind, record.parent) : kNone;
    uint32_t id = table.index.find(kind, record.key);
    if (id == kNone) {
      if (!may_write || (id = insert(room, parent)) == kNone) return;
    } else {
      if (parent != kNone) table.policy.adopt(id, parent);
      if (used) {
        table.policy.use(id);
        table.index.touch(id);
      }
    }
    const uint32_t linked = table.policy.parent(id);
    if (linked != kNone) record.parent = table.entry(linked).key;
    record.uses = std::min(table.policy.uses(id), 255u);
    const Life before = table.life(id);
    table.retention.note_use(id, wished, record.used_us);
    slot = pin(id);
    slot.claimed = may_write && table.claim(id, kind.shape.all_parts()) != 0;
    slot.label = table.label(id);
    slot.has_new_label = slot.label != before.label;
    slot.is_stale = slot.has_new_label || record.used_us > before.used_us + kSecondUs;
  };
  const Patience patience(writes_on);
  while (Room::make(table, patience, attempt) && is_blocked && delete_dead_slabs(patience)) {
  }
  if (!slot) table.count_dropped(writes_on ? why : Drop::kTierOff, may_write);
  return slot;
}

void DiskTier::give_up(Key last, uint64_t pages, Drop why) {
  table.count_dropped(why, pages);
  table.index.refuse(last, why);
}

int DiskTier::put_record(uint32_t id, const Record* record) {
  const Slab& slab = table.slab_of(id);
  const Watched watched(*this);
  return write_record(folders_[slab.folder].get(), slab.file, table.entry(id).slot, record);
}

int DiskTier::put_label(uint32_t id, Key key, const Label& label) {
  const Slab& slab = table.slab_of(id);
  const StoredLabel stored(label, key);
  const Watched watched(*this);
  const Fd fd = open_in(folders_[slab.folder].get(), slab.file.labels_name(), O_WRONLY | O_CREAT);
  return fd ? write_all(fd.get(), &stored, sizeof stored, table.entry(id).slot * sizeof stored)
            : errno;
}

// Another thread may have changed the label meanwhile, and have written it earlier or not at all.
void DiskTier::catch_up_label(uint32_t id, Key key, Label written) {
  do {
    const Table::Lock lock(table);
    if (!lock || std::exchange(written, table.label(id)) == table.label(id)) return;
  } while (put_label(id, key, written) == 0);
}

int DiskTier::write_slot(const Slot& claimed, const Record& record, const std::byte* data,
                         Watched& watched) {
  const uint32_t id = claimed.id;
  const uint32_t slot = table.entry(id).slot;
  const Slab& slab = table.slab_of(id);
  const uint64_t slot_bytes = slab.file.shape.slot_bytes();
  const int folder = folders_[slab.folder].get();
  // Whoever writes first makes the files; doing so twice is harmless.
  const auto grow = [](int fd, uint64_t bytes) {
    return file_size(fd) < bytes ? reserve_space(fd, bytes) : 0;
  };
  const Fd records = open_in(folder, slab.file.records_name(), O_WRONLY | O_CREAT);
  int error = records ? grow(records.get(), slab.slots * sizeof(Record)) : errno;
  if (error == 0) error = write_record(folder, slab.file, slot, nullptr);
  if (error != 0) return error;
  error = with_data_file(folder, slab.file.slots_name(), O_WRONLY | O_CREAT, [&](int fd) {
    const int failed = grow(fd, slab.slots * slot_bytes);
    return failed != 0 ? failed
                       : watched.in_pieces(write_all, fd, data, slot_bytes, slot * slot_bytes);
  });
  if (error == 0) error = put_label(id, record.key, claimed.label);
  return error != 0 ? error : write_record(folder, slab.file, slot, &record);
}

void DiskTier::write(const Slot& slot, Record record, const std::byte* data) {
  const Shape shape = table.shape_of(slot.id);
  int error;
  {
    Watched watched(*this);
    if ((error = write_slot(slot, record, data, watched)) != 0) switch_off(error, false);
  }
  table.settle(slot.id, shape.all_parts(), error == 0 ? shape.all_parts() : 0);
  if (error == 0) {
    table.counters.written_bytes += uint64_t{shape.part_bytes} * shape.parts;
    return catch_up_label(slot.id, record.key, slot.label);
  }
  ++table.counters.errors;
  table.count_dropped(Drop::kTierOff, 1);
  discard(slot);
}

int DiskTier::copy_slot(uint32_t slab, uint32_t slot, const Label& label, uint32_t to) {
  const SlabFile file = table.all_slabs[slab].file;
  const int folder = folders_[table.all_slabs[slab].folder].get();
  const uint64_t bytes = table.shape_of(to).slot_bytes();
  const Mapping data(-1, bytes);
  Watched watched(*this);
  Record record;
  const Fd records = open_in(folder, file.records_name(), O_RDONLY);
  int error =
      records ? read_all(records.get(), &record, sizeof record, slot * sizeof record) : errno;
  if (error != 0 || !record.is_sound(file.generation, slot)) return error != 0 ? error : EIO;
  error = with_data_file(folder, file.slots_name(), O_RDONLY, [&](int fd) {
    return watched.in_pieces(read_all, fd, data.data(), bytes, slot * bytes);
  });
  return error != 0 ? error : write_slot({.id = to, .label = label}, record, data.data(), watched);
}

void DiskTier::abandon(const Slot& slot) {
  table.count_dropped(Drop::kCleared, 1);
  table.settle(slot.id, table.shape_of(slot.id).all_parts(), 0);
  discard(slot);
}

void DiskTier::refresh(const Slot& slot, Record record) {
  if (table.entry(slot.id).ready == 0) return;
  if (put_record(slot.id, &record) == ENOENT) return forget(slot);
  if (slot.has_new_label && put_label(slot.id, record.key, slot.label) == 0)
    catch_up_label(slot.id, record.key, slot.label);
}

void DiskTier::store_labels(const Kind& kind, std::span<const Key> keys) {
  for (const Key& key : keys) {
    if (!writes_on) return;
    Slot slot;
    for_each_readable(kind, {&key, 1}, [&](size_t, uint32_t id) {
      slot = pin(id);
      slot.label = table.label(id);
    });
    if (slot && put_label(slot.id, key, slot.label) == 0) catch_up_label(slot.id, key, slot.label);
  }
}

void DiskTier::discard(const Slot& slot) {
  if (const Table::Lock lock(table); lock) table.index.discard(slot.id);
}

void DiskTier::forget(const Slot& slot) {
  discard(slot);
  put_record(slot.id, nullptr);
}

void DiskTier::drop(const Kind& kind, Key key) {
  const Table::Lock lock(table, Table::kPatient);
  const uint32_t id = lock ? table.index.find(kind, key) : kNone;
  if (id != kNone && table.entry(id).ready != 0) table.index.discard(id);
}

// Returns false if a file could not be deleted.
bool DiskTier::delete_dead_slabs(Patience patience) {
  for (Slab& slab : table.all_slabs) {
    if (slab.state != SlabState::kDead) continue;
    SlabFile file;
    uint32_t folder;
    {
      const Table::Lock lock(table, patience);
      if (!lock) return false;
      if (slab.state != SlabState::kDead) continue;
      file = slab.file;
      folder = slab.folder;
    }
    const Watched watched(*this);
    if (const int error = delete_slab(folders_[folder].get(), file)) {
      ++table.counters.errors;
      switch_off(error, false);
      return false;
    }
    const Table::Lock lock(table, patience);
    if (!lock) return false;
    if (slab.state != SlabState::kDead || slab.file.generation != file.generation) continue;
    slab.state = SlabState::kFree;
    table.slabs.recount();
  }
  return true;
}

void DiskTier::switch_off(int error, bool reads_too) {
  std::lock_guard guard(io_mutex_);
  failed_ns_ = now_ns();
  last_error = error;
  if (reads_too) reads_on = false;
  if (writes_on && table.is_owner())
    began_outage = table.header.sick_owners.fetch_or(1ull << table.owner()) == 0;
  writes_on = false;
}

int DiskTier::probe() {
  if (std::lock_guard guard(io_mutex_);
      io_started_ns_.upper_bound(failed_ns_) != io_started_ns_.begin())
    return EBUSY;
  const Mapping buffer(-1, 2 * kAlignment);
  std::byte* const written = buffer.data();
  std::byte* const read_back = written + kAlignment;
  std::memset(written, 0xA5, kAlignment);
  const std::string name = "probe-" + std::to_string(table.owner());
  try {
    // A slab whose file could not be made may hold the last free bytes of its file system.
    if (Eraser eraser(*this, false); eraser) {
      eraser.retire_empty_slabs();
      eraser.erase(Table::kPatient);
    }
  } catch (const std::system_error& error) {
    return error.code().value();
  }
  if (!delete_dead_slabs()) return EIO;
  const Watched watched(*this);
  for (const Fd& folder : folders_) {
    const int error = with_data_file(folder.get(), name, O_RDWR | O_CREAT, [&](int fd) {
      int failed = reserve_space(fd, kAlignment);
      if (failed == 0) failed = write_all(fd, written, kAlignment, 0);
      if (failed == 0) failed = read_all(fd, read_back, kAlignment, 0);
      return failed == 0 && std::memcmp(written, read_back, kAlignment) != 0 ? EIO : failed;
    });
    ::unlinkat(folder.get(), name.c_str(), 0);
    if (error != 0) return error;
  }
  return 0;
}

void DiskTier::resume() {
  std::lock_guard guard(io_mutex_);
  read_errors_in_a_row_ = 0;
  last_error = 0;
  reads_on = writes_on = true;
  if (table.is_owner()) table.header.sick_owners &= ~(1ull << table.owner());
}

void DiskTier::stop() {
  std::lock_guard guard(io_mutex_);
  reads_on = writes_on = false;
  if (table.is_owner()) table.header.sick_owners &= ~(1ull << table.owner());
}

int64_t DiskTier::oldest_io_ns() {
  std::lock_guard guard(io_mutex_);
  return io_started_ns_.empty() ? 0 : now_ns() - *io_started_ns_.begin();
}

}  // namespace ucm
