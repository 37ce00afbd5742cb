// Cleaning up after processes that died, at any instruction.
#include <algorithm>

#include "store/table.h"

namespace ucm {
namespace {

bool holds_slot(const Entry& e) {
  return e.state >= EntryState::kLive && e.state <= EntryState::kErasing;
}

}  // namespace

void Table::doom(uint32_t id, int64_t rest_ns) {
  if (entries_[id].state == EntryState::kLive) {
    leave(id, EntryState::kDoomed, Departure::kDiscarded);
    push(header_->doomed_head, id);
  }
  entries_[id].key.low = uptime_ns() + rest_ns;
}

bool Table::free_next_doomed(uint32_t& passed, uint64_t now) {
  const auto has_rested = [&](uint32_t id) { return !entries_[id].is_held(now); };
  return sift(header_->doomed_head, EntryState::kDoomed, passed, has_rested, [&](uint32_t id) {
    --slabs_[entries_[id].slab].taken;
    make_free(id);
  });
}

void Table::maintain(Patience patience) {
  if (dead_owners() != 0) bury_owners(patience);
  in_steps(patience,
           [&, passed = kNone]() mutable { return free_next_doomed(passed, uptime_ns()); });
}

// Exact with the lock, and otherwise a hint.
uint64_t Table::dead_owners() const {
  uint64_t dead = 0;
  for (uint64_t owners = header_->owners; owners != 0; owners &= owners - 1) {
    const uint32_t owner = std::countr_zero(owners);
    if (owner != owner_ && !locks_.held_by_others(kFirstOwnerByte + owner)) dead |= 1ull << owner;
  }
  return dead & header_->owners;  // one that has just left cleared its bit before it let go
}

// A dead owner keeps its bit until the last step, so that nobody takes its place too early.
void Table::bury_owners(Patience patience) {
  const Duty duty(*this, kBurialByte);
  if (!duty) return;
  uint64_t dead = 0;
  in_steps(patience, [&] { return dead = dead_owners(), false; });
  for_each_entry(patience, [&](uint32_t id) {
    Entry& e = entries_[id];
    if (!(e.pins & dead)) return;
    // Claims do not name their owner, so any unfinished part may belong to a dead process.
    const uint64_t claimed = e.claimed;
    const uint64_t ready = e.ready;
    const bool unfinished = (claimed & ~ready) != 0;
    if (holds_slot(e) && unfinished) doom(id, Entry::kRestNs);
    e.pins &= ~dead;
    if (ready == 0 && e.pins == 0) discard(id);
  });
  for (uint64_t left = dead; left != 0; left &= left - 1) {
    count_dropped(Drop::kKilled, header_->loads[std::countr_zero(left)].queued_pages.exchange(0));
  }
  header_->sick_owners &= ~dead;
  header_->owners &= ~dead;
}

void Table::rebuild() {
  header_->leaver_count += kLeavers + 1;  // Pages may be dropped here without entering the ring.
  header_->entries_touched = std::min(header_->entries_touched, geometry_.entries);
  if (!locks_.held_by_others(kEraserByte) && !has_eraser_) header_->scrubbed_slab = kNone;
  rebuild_slabs();
  rebuild_slots();
  std::fill_n(buckets_, bucket_count_, kNone);
  uint64_t pages = 0, used_bytes = 0;
  for (uint32_t id = 0; id < header_->entries_touched; ++id) {
    Entry& e = entries_[id];
    if (e.pins & ~header_->owners) e.pins &= header_->owners;
    if (e.state != EntryState::kLive) continue;
    e.origin = Tier::kHost;
    e.counted = false;
    push(bucket(e.key), id);
    ++pages;
    used_bytes += slabs_[e.slab].file.shape.slot_bytes();
  }
  header_->pages = pages;
  header_->used_bytes = used_bytes;
  recount_lives();
  policy_->rebuild([&](uint32_t id) {
    const bool live = id < header_->entries_touched && entries_[id].state == EntryState::kLive;
    return live ? entries_[id].size_class : kNone;
  });
}

void Table::rebuild_slabs() {
  for (uint32_t index = 0; index < Policy::kClasses; ++index) {
    SizeClass& size_class = header_->classes[index];
    const Shape shape = size_class.shape;
    const bool sound = shape.valid() && find_class(shape) == index;
    size_class = SizeClass{};
    if (sound) size_class.shape = shape;
  }
  for (Slab& slab : std::span(slabs_, geometry_.slabs)) {
    const Shape shape = slab.file.shape;
    const bool placed = shape.valid() && slab.folder < std::max(geometry_.folders, 1u);
    const bool sized =
        placed && (geometry_.folders > 0 ? slab.slots <= SlabFile::kMaxSlots
                                         : slab.slots == geometry_.slab_bytes / shape.slot_bytes());
    const bool active = slab.state == SlabState::kActive && sized &&
                        slab.size_class < Policy::kClasses &&
                        header_->classes[slab.size_class].shape == shape;
    const bool dead = slab.state == SlabState::kDead && placed && geometry_.folders > 0;
    if (!active && !dead) slab.state = SlabState::kFree;
  }
  slabs_changed();
}

// Derives the slabs' counts and every list from the entries that hold a slot.
void Table::rebuild_slots() {
  std::vector<std::vector<bool>> held(geometry_.slabs);
  header_->unused_head = header_->doomed_head = kNone;
  for (SizeClass& size_class : header_->classes) size_class.free_head = kNone;
  for (Slab& slab : std::span(slabs_, geometry_.slabs))
    slab.carved = slab.taken = slab.erasing = slab.shed = 0;
  header_->erasing = 0;
  for (uint32_t id = header_->entries_touched; id-- > 0;) {
    Entry& e = entries_[id];
    Slab* slab = holds_slot(e) && e.slab < geometry_.slabs ? &slabs_[e.slab] : nullptr;
    const bool placed = slab && slab->state == SlabState::kActive && e.slot < slab->slots &&
                        e.size_class == slab->size_class;
    if (placed) held[e.slab].resize(slab->slots);
    if (!placed || held[e.slab][e.slot]) {
      e.state = EntryState::kUnused;
      push(header_->unused_head, id);
      continue;
    }
    held[e.slab][e.slot] = true;
    ++slab->taken;
    slab->carved = std::max(slab->carved, e.slot + 1);
    if (e.state == EntryState::kDoomed) push(header_->doomed_head, id);
    if (e.state == EntryState::kErasing) ++slab->erasing, ++header_->erasing;
  }
  for (uint32_t index = 0; index < geometry_.slabs; ++index) {
    for (uint32_t slot = slabs_[index].carved; slot-- > 0;) {
      if (held[index][slot]) continue;
      const uint32_t id = new_entry(index, slot);
      id == kNone ? void(++slabs_[index].shed) : make_free(id);
    }
  }
}

std::string Table::check_integrity() {
  const uint32_t touched = header_->entries_touched;
  std::vector<bool> listed(touched);
  const auto list_holds = [&](uint32_t id, EntryState state) {
    for (; id != kNone; id = entries_[id].next) {
      if (id >= touched || listed[id] || entries_[id].state != state) return false;
      listed[id] = true;
    }
    return true;
  };
  bool sound = list_holds(header_->unused_head, EntryState::kUnused) &&
               list_holds(header_->doomed_head, EntryState::kDoomed);
  for (const SizeClass& own : header_->classes)
    sound &= list_holds(own.free_head, EntryState::kFree);
  for (const uint32_t head : std::span(buckets_, bucket_count_)) {
    sound &= list_holds(head, EntryState::kLive);
  }
  if (!sound) return "a list holds an entry that does not belong there";
  uint32_t erasing = 0, kept = 0;
  for (uint32_t id = 0; id < touched; ++id) {
    const EntryState state = entries_[id].state;
    if (!listed[id] && state != EntryState::kErasing) return "an entry is on no list";
    erasing += state == EntryState::kErasing;
    kept += state == EntryState::kLive && label(id).keep_until_s != 0;
  }
  if (erasing != header_->erasing) return "the count of pages to erase is off";
  if (kept != header_->kept_pages) return "the count of kept pages is off";

  std::vector<std::vector<bool>> seen(geometry_.slabs);
  std::vector<uint32_t> taken(geometry_.slabs);
  for (const Entry& e : std::span(entries_, touched)) {
    if (e.state == EntryState::kUnused) continue;
    const Slab& slab = slabs_[e.slab];
    seen[e.slab].resize(slab.carved);
    if (slab.state != SlabState::kActive || e.slot >= slab.carved) return "an entry has no slot";
    if (seen[e.slab][e.slot]) return "two entries share a slot";
    seen[e.slab][e.slot] = true;
    taken[e.slab] += holds_slot(e);
  }
  const bool entries_left = header_->unused_head != kNone || touched < geometry_.entries;
  for (uint32_t index = 0; index < geometry_.slabs; ++index) {
    const Slab& slab = slabs_[index];
    if (slab.state != SlabState::kActive) continue;
    if (slab.taken != taken[index]) return "a slab miscounts its entries";
    if (entries_left && std::ranges::count(seen[index], true) + slab.shed != slab.carved)
      return "a slot is lost";
  }
  return live_entries().size() == header_->pages ? "" : "the page count is off";
}

}  // namespace ucm
