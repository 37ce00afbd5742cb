#include "store/index/slabs.h"

#include <random>

namespace ucm {

uint32_t Slabs::find_class(Shape shape) const {
  for (uint32_t index = 0; index < Policy::kClasses; ++index) {
    if (header.classes[index].shape == shape) return index;
  }
  return kNone;
}

uint32_t Slabs::make_class(Shape shape) {
  if (const uint32_t known = find_class(shape); known != kNone) return known;
  for (SizeClass& spare : header.classes) {
    if (spare.slabs > 0) continue;
    spare = SizeClass{};
    spare.shape = shape;
    spare.free_head = kNone;
    return &spare - header.classes;
  }
  return kNone;
}

uint32_t Slabs::take_slot(uint32_t size_class, bool is_for_move) {
  SizeClass& own = header.classes[size_class];
  // The doomed slots beyond the first few are left to `Table::maintain`.
  if (own.free_head == kNone && header.doomed_head != kNone) {
    const uint64_t now = uptime_ns();
    uint32_t passed = kNone;
    for (int left = 32; left > 0 && free_next_doomed(passed, now);) --left;
  }
  if (own.free_head != kNone) return std::exchange(own.free_head, entry(own.free_head).next);
  const bool has_entry = header.unused_head != kNone || header.entries_touched < geometry.entries;
  if ((own.cannot_grow && !is_for_move) || !has_entry) return kNone;
  for (uint32_t attempt = 0; attempt < folders(); ++attempt) {
    const uint32_t index = open_slab(size_class, own.next_folder++ % folders(), is_for_move);
    if (index != kNone) return new_entry(index, all_slabs[index].carved++);
  }
  own.cannot_grow = true;
  return kNone;
}

// A slab of the class and folder with a slot left to carve; a new one if the cap allows.
uint32_t Slabs::open_slab(uint32_t size_class, uint32_t folder, bool is_for_move) {
  SizeClass& own = header.classes[size_class];
  const auto has_room = [&](uint32_t index) {
    const Slab& slab = all_slabs[index];
    return can_retire(index) && slab.size_class == size_class && slab.folder == folder &&
           slab.carved < slab.slots;
  };
  if (has_room(own.open[folder])) return own.open[folder];
  for (uint32_t index = 0; index < geometry.slabs; ++index) {
    if (has_room(index)) return own.open[folder] = index;
  }
  if (!has_files()) {
    const auto slots = std::min<uint64_t>(geometry.slab_bytes / own.shape.slot_bytes(), kNone);
    return activate({0, own.shape}, 0, slots, geometry.slab_bytes);
  }
  if (folder == header.crowded_folder) return kNone;
  const auto used = folder_bytes();
  const uint64_t cap = header.data_bytes, total = bytes(!is_for_move);
  const uint64_t room = std::min(cap - std::min(total, cap), folder_room(folder, used[folder]));
  std::random_device random;
  const SlabFile file{uint64_t{random()} << 32 | random(), own.shape};
  const uint64_t wanted = std::max(header.slab_bytes.load(), file.bytes(1));
  const uint32_t slots = file.slots_within(std::min(room, wanted));
  return slots == 0 ? kNone : activate(file, folder, slots, file.bytes(slots));
}

uint32_t Slabs::activate(const SlabFile& file, uint32_t folder, uint32_t slots, uint64_t bytes) {
  const uint32_t size_class = make_class(file.shape);
  for (uint32_t index = 0; size_class != kNone && index < geometry.slabs; ++index) {
    Slab& slab = all_slabs[index];
    if (slab.state != SlabState::kFree || index == header.scrubbed_slab) continue;
    slab.file = file;
    slab.bytes = bytes;
    slab.slots = slots;
    slab.carved = slab.taken = slab.erasing = slab.shed = 0;
    slab.is_retiring = false;
    if (has_files()) slab.has_residue = false;
    slab.stamp = header.clock;
    slab.size_class = size_class;
    slab.folder = folder;
    slab.state = SlabState::kActive;
    recount();
    return index;
  }
  return kNone;
}

uint32_t Slabs::new_entry(uint32_t slab, uint32_t slot) {
  uint32_t id = header.unused_head;
  if (id != kNone) {
    header.unused_head = entry(id).next;
  } else if (header.entries_touched < geometry.entries) {
    id = header.entries_touched;
    entry(id).state.store(EntryState::kUnused, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    ++header.entries_touched;
  } else {
    return kNone;
  }
  Entry& e = entry(id);
  e.pins.store(0, std::memory_order_relaxed);
  e.slab = slab;
  e.slot = slot;
  e.size_class = all_slabs[slab].size_class;
  lives_[id] = {{}, 1};
  e.state.store(EntryState::kFree, std::memory_order_release);
  return id;
}

void Slabs::make_free(uint32_t id) {
  // A slot that is given up unfilled has an earlier page's bytes. A clear that ran meanwhile has
  // passed them over, and their expiry is no longer known.
  const uint64_t used_us = life(id).used_us;
  const bool owes_erasing = used_us > 1 && (used_us < header.all_bars_until_us || header.has_ttls);
  if (slab_of(id).is_retiring || owes_erasing) return await_erasing(id);
  entry(id).state = EntryState::kFree;
  push(class_of(id).free_head, id);
}

void Slabs::await_erasing(uint32_t id) {
  entry(id).rest_until(0);
  entry(id).state = EntryState::kErasing;
  ++slab_of(id).taken;
  count_erasing(id, 1);
}

void Slabs::lend(uint32_t id) {
  lives_[id] = {{}, 1};
  await_erasing(id);
}

void Slabs::trade_slots(uint32_t page, uint32_t erasing) {
  count_erasing(erasing, -1);
  std::swap(entry(page).slab, entry(erasing).slab);
  std::swap(entry(page).slot, entry(erasing).slot);
  count_erasing(erasing, 1);
}

void Slabs::finish_erasing(uint32_t id) {
  lives_[id] = {};
  entry(id).key = {};
  --slab_of(id).taken;
  count_erasing(id, -1);
  slab_of(id).is_retiring ? give_up_slot(id) : make_free(id);
}

void Slabs::shed(uint32_t id) {
  slab_of(id).has_residue = true;
  give_up_slot(id);
}

void Slabs::give_up_slot(uint32_t id) {
  entry(id).state = EntryState::kUnused;
  push(header.unused_head, id);
  ++slab_of(id).shed;
}

// One step along a list of entries in `state`: hands the next one to `take` if it is `wanted`.
template <class Wanted, class Take>
bool Slabs::sift(uint32_t& head, EntryState state, uint32_t& passed, Wanted wanted, Take take) {
  if (passed != kNone && entry(passed).state != state) passed = kNone;
  uint32_t& link = passed == kNone ? head : entry(passed).next;
  if (link == kNone) return false;
  if (wanted(link)) {
    take(std::exchange(link, entry(link).next));
  } else {
    passed = link;
  }
  return true;
}

bool Slabs::free_next_doomed(uint32_t& passed, uint64_t now) {
  const auto has_rested = [&](uint32_t id) { return !entry(id).is_held(now); };
  const auto free = [&](uint32_t id) { --slab_of(id).taken, make_free(id); };
  return sift(header.doomed_head, EntryState::kDoomed, passed, has_rested, free);
}

bool Slabs::shed_next_free(uint32_t slab, uint32_t& passed) {
  const auto is_inside = [&](uint32_t id) {
    return entry(id).slab == slab && slab_of(id).is_retiring;
  };
  uint32_t& head = header.classes[all_slabs[slab].size_class].free_head;
  return sift(head, EntryState::kFree, passed, is_inside, [&](uint32_t id) { shed(id); });
}

// First the free slots of each class, and then the doomed ones, which keep their time of rest.
bool Slabs::erase_next_empty(uint32_t& list) {
  const bool is_free = list < Policy::kClasses;
  uint32_t& head = is_free ? header.classes[list].free_head : header.doomed_head;
  if (head == kNone) return ++list, is_free;
  const uint32_t id = std::exchange(head, entry(head).next);
  if (is_free) return await_erasing(id), true;
  entry(id).state = EntryState::kErasing;
  count_erasing(id, 1);
  return true;
}

bool Slabs::can_retire(uint32_t index) const {
  const Slab& slab = all_slabs[index];
  return slab.state == SlabState::kActive && !slab.is_retiring && index != header.scrubbed_slab;
}

bool Slabs::release(std::span<Slab> some) {
  bool released = false;
  for (Slab& slab : some) {
    if (!slab.is_leaving() || slab.shed != slab.carved) continue;
    slab.state = has_files() ? SlabState::kDead : SlabState::kFree;
    released = true;
  }
  if (released) recount();
  return released;
}

uint32_t Slabs::first_uncarved(uint32_t index) const {
  if (all_slabs[index].state == SlabState::kActive) return all_slabs[index].carved;
  return has_files() ? kNone : 0;
}

std::array<uint64_t, kMaxFolders> Slabs::folder_bytes() const {
  std::array<uint64_t, kMaxFolders> bytes{};
  for (const Slab& slab : all_slabs) {
    if (slab.state != SlabState::kFree) bytes[slab.folder] += slab.bytes;
  }
  return bytes;
}

uint64_t Slabs::bytes(bool with_retiring) const {
  uint64_t total = 0;
  for (const Slab& slab : all_slabs) {
    if (slab.state != SlabState::kFree && (with_retiring || !slab.is_retiring)) total += slab.bytes;
  }
  return total;
}

uint64_t Slabs::folder_room(uint32_t folder, uint64_t folder_bytes) const {
  const uint64_t limit = header.folder_limits[folder];
  return limit == 0 ? header.data_bytes.load() : limit - std::min(limit, folder_bytes);
}

void Slabs::limit_folders(const std::vector<uint64_t>& limits) {
  for (uint32_t folder = 0; folder < geometry.folders; ++folder)
    header.folder_limits[folder] = std::max<uint64_t>(limits.at(folder), 1);
  recount();
}

void Slabs::recount() {
  for (SizeClass& size_class : header.classes) size_class.slabs = size_class.cannot_grow = false;
  header.dead_slabs = 0;
  uint64_t largest = header.slab_bytes;
  for (const Slab& slab : all_slabs) {
    header.dead_slabs += slab.state == SlabState::kDead;
    if (slab.state != SlabState::kActive) continue;
    ++header.classes[slab.size_class].slabs;
    largest = std::max(largest, slab.bytes);
  }
  const auto used = folder_bytes();
  const uint32_t fullest = std::ranges::max_element(used) - used.begin();
  header.crowded_folder = kNone;
  for (uint32_t folder = 0; folder < geometry.folders; ++folder) {
    const bool could_take_more = folder_room(folder, used[folder]) >= largest;
    if (could_take_more && used[folder] + 4 * largest < used[fullest])
      header.crowded_folder = fullest;
  }
}

uint32_t Slabs::restore(const SlabFile& file, uint32_t folder, uint32_t slots) {
  const uint32_t index = activate(file, folder, slots, file.bytes(slots));
  if (index != kNone) all_slabs[index].has_residue = true;
  return index;
}

void Slabs::restore_in_ram(uint32_t index, Shape shape) {
  Slab& slab = all_slabs[index];
  slab.file.shape = shape;
  slab.bytes = geometry.slab_bytes;
  slab.slots = geometry.slab_bytes / shape.slot_bytes();
  slab.size_class = make_class(shape);
  slab.state = SlabState::kActive;
  recount();
}

void Slabs::rebuild() {
  for (SizeClass& size_class : header.classes) {
    const Shape shape = size_class.shape;
    const bool sound = shape.valid() && find_class(shape) == &size_class - header.classes;
    size_class = SizeClass{};
    if (sound) size_class.shape = shape;
  }
  for (Slab& slab : all_slabs) {
    const Shape shape = slab.file.shape;
    const bool placed = shape.valid() && slab.folder < folders();
    const bool sized =
        placed && (has_files() ? slab.slots <= SlabFile::kMaxSlots
                               : slab.slots == geometry.slab_bytes / shape.slot_bytes());
    const bool active = slab.state == SlabState::kActive && sized &&
                        slab.size_class < Policy::kClasses &&
                        header.classes[slab.size_class].shape == shape;
    const bool dead = slab.state == SlabState::kDead && placed && has_files();
    if (!active && !dead) slab.state = SlabState::kFree;
  }
  recount();
  rebuild_slots();
}

void Slabs::rebuild_slots() {
  std::vector<std::vector<bool>> held(geometry.slabs);
  header.unused_head = header.doomed_head = kNone;
  for (SizeClass& size_class : header.classes) size_class.free_head = kNone;
  for (Slab& slab : all_slabs) slab.carved = slab.taken = slab.erasing = slab.shed = 0;
  header.erasing = 0;
  for (uint32_t id = header.entries_touched; id-- > 0;) {
    Entry& e = entry(id);
    Slab* slab = e.holds_slot() && e.slab < geometry.slabs ? &slab_of(id) : nullptr;
    const bool placed = slab && slab->state == SlabState::kActive && e.slot < slab->slots &&
                        e.size_class == slab->size_class;
    if (placed) held[e.slab].resize(slab->slots);
    if (!placed || held[e.slab][e.slot]) {
      e.state = EntryState::kUnused;
      push(header.unused_head, id);
      continue;
    }
    held[e.slab][e.slot] = true;
    ++slab->taken;
    slab->carved = std::max(slab->carved, e.slot + 1);
    if (e.state == EntryState::kDoomed) push(header.doomed_head, id);
    if (e.state == EntryState::kErasing) count_erasing(id, 1);
  }
  for (uint32_t index = 0; index < geometry.slabs; ++index) {
    for (uint32_t slot = all_slabs[index].carved; slot-- > 0;) {
      if (held[index][slot]) continue;
      const uint32_t id = new_entry(index, slot);
      id == kNone ? void(++all_slabs[index].shed) : make_free(id);
    }
  }
}

}  // namespace ucm
