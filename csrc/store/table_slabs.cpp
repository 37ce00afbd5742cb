// Finding room: a free slot, else a new one, else the coldest page or the coldest slab.
#include <algorithm>
#include <numeric>
#include <random>

#include "store/table.h"

namespace ucm {
namespace {

uint64_t random_generation() {
  std::random_device source;
  return uint64_t{source()} << 32 | source();
}

}  // namespace

uint32_t Table::find_class(Shape shape) const {
  for (uint32_t index = 0; index < Policy::kClasses; ++index) {
    if (header_->classes[index].shape == shape) return index;
  }
  return kNone;
}

uint32_t Table::make_class(Shape shape) {
  if (const uint32_t known = find_class(shape); known != kNone) return known;
  for (uint32_t index = 0; index < Policy::kClasses; ++index) {
    SizeClass& spare = header_->classes[index];
    if (spare.slabs > 0) continue;
    spare = SizeClass{};
    spare.shape = shape;
    spare.free_head = kNone;
    return index;
  }
  ask_among(kNone, true, [](const Slab&) { return Offer::kIdle; });
  return kNone;
}

uint32_t Table::allocate(const Policy::Offer& offer, std::optional<uint64_t> tenant,
                         bool may_decline) {
  // The slots of a retiring slab are given back instead of used, a few in each hold of the lock.
  for (int left = 64; left > 0; --left) {
    const uint32_t id = find_slot(offer, tenant, may_decline);
    if (id == kNone || !slabs_[entries_[id].slab].is_retiring) return id;
    shed(id);
  }
  if (may_ask_) request_ = SlabRequest{};
  return kNone;
}

uint32_t Table::find_slot(const Policy::Offer& offer, std::optional<uint64_t> tenant,
                          bool may_decline) {
  const uint32_t size_class = offer.size_class;
  SizeClass& own = header_->classes[size_class];
  const bool can_ever_fit =
      own.shape.slot_bytes() <= (geometry_.folders > 0 ? data_bytes() : geometry_.slab_bytes);
  if (!can_ever_fit) return kNone;
  // The doomed slots beyond the first few are left to `maintain`.
  if (own.free_head == kNone && header_->doomed_head != kNone) {
    const uint64_t now = uptime_ns();
    uint32_t passed = kNone;
    for (int left = 32; left > 0 && free_next_doomed(passed, now);) --left;
  }
  if (own.free_head != kNone) return std::exchange(own.free_head, entries_[own.free_head].next);
  if (const uint32_t id = grow(size_class); id != kNone) return id;
  if (header_->dead_slabs > 0) return kNone;

  uint32_t victim = policy_->victim(
      size_class, [&](uint32_t id) { return is_evictable(id) && !awaits_parts(id); });
  if (victim == kNone) {
    victim = policy_->victim(size_class, [&](uint32_t id) { return is_evictable(id); });
  }
  if (ask_for_slab(size_class, victim) || victim == kNone) return kNone;
  if (rules.tenant_share < 1 && !is_over_share(label(victim).tenant)) {
    const uint32_t greedy = victim_over_share(size_class);
    if (greedy == kNone && tenant && is_over_share(*tenant)) {
      why_not_ = Drop::kDeclined;
      return kNone;
    }
    if (greedy != kNone) victim = greedy;
  }
  const auto has_right_to_room = [&] {
    return rules.tenant_share < 1 && tenant && !is_over_share(*tenant) &&
           is_over_share(label(victim).tenant);
  };
  if (may_decline && !has_right_to_room() && policy_->declines(offer, victim)) {
    why_not_ = Drop::kDeclined;
    return kNone;
  }
  average(own.eviction_age, age(entries_[victim].stamp), victim);
  evict(victim);
  return victim;
}

uint32_t Table::grow(uint32_t size_class) {
  SizeClass& own = header_->classes[size_class];
  const bool has_entry =
      header_->unused_head != kNone || header_->entries_touched < geometry_.entries;
  if (own.cannot_grow || !has_entry) return kNone;
  const uint32_t folders = std::max(geometry_.folders, 1u);
  for (uint32_t attempt = 0; attempt < folders; ++attempt) {
    const uint32_t index = open_slab(size_class, own.next_folder++ % folders);
    if (index != kNone) return new_entry(index, slabs_[index].carved++);
  }
  own.cannot_grow = true;
  return kNone;
}

// A slab of the class and folder with a slot left to carve; a new one if the cap allows.
uint32_t Table::open_slab(uint32_t size_class, uint32_t folder) {
  SizeClass& own = header_->classes[size_class];
  const auto has_room = [&](const Slab& slab) {
    return slab.state == SlabState::kActive && slab.size_class == size_class &&
           slab.folder == folder && slab.carved < slab.slots && !slab.is_retiring &&
           &slab - slabs_ != header_->scrubbed_slab;
  };
  if (has_room(slabs_[own.open[folder]])) return own.open[folder];
  for (uint32_t index = 0; index < geometry_.slabs; ++index) {
    if (has_room(slabs_[index])) return own.open[folder] = index;
  }
  if (geometry_.folders == 0) {
    const auto slots = std::min<uint64_t>(geometry_.slab_bytes / own.shape.slot_bytes(), kNone);
    return activate_slab({0, own.shape}, 0, slots, geometry_.slab_bytes);
  }
  if (folder == header_->crowded_folder) return kNone;
  const auto used = folder_bytes();
  const uint64_t total = std::reduce(used.begin(), used.end());
  const uint64_t room =
      std::min(data_bytes() - std::min(total, data_bytes()), folder_room(folder, used[folder]));
  const SlabFile file{random_generation(), own.shape};
  const uint64_t wanted = std::max(header_->slab_bytes.load(), file.bytes(1));
  const uint32_t slots = file.slots_within(std::min(room, wanted));
  return slots == 0 ? kNone : activate_slab(file, folder, slots, file.bytes(slots));
}

uint32_t Table::activate_slab(const SlabFile& file, uint32_t folder, uint32_t slots,
                              uint64_t bytes) {
  const uint32_t size_class = make_class(file.shape);
  for (uint32_t index = 0; size_class != kNone && index < geometry_.slabs; ++index) {
    Slab& slab = slabs_[index];
    if (slab.state != SlabState::kFree || index == header_->scrubbed_slab) continue;
    slab.file = file;
    slab.bytes = bytes;
    slab.slots = slots;
    slab.carved = slab.taken = slab.erasing = slab.shed = 0;
    slab.is_retiring = false;
    if (geometry_.folders > 0) slab.has_residue = false;
    slab.stamp = header_->clock;
    slab.size_class = size_class;
    slab.folder = folder;
    slab.state = SlabState::kActive;
    slabs_changed();
    return index;
  }
  return kNone;
}

uint32_t Table::new_entry(uint32_t slab, uint32_t slot) {
  uint32_t id = header_->unused_head;
  if (id != kNone) {
    header_->unused_head = entries_[id].next;
  } else if (header_->entries_touched < geometry_.entries) {
    id = header_->entries_touched;
    entries_[id].state.store(EntryState::kUnused, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    ++header_->entries_touched;
  } else {
    return kNone;
  }
  Entry& e = entries_[id];
  e.pins.store(0, std::memory_order_relaxed);
  e.slab = slab;
  e.slot = slot;
  e.size_class = slabs_[slab].size_class;
  lives_[id] = {{}, 1};
  e.state.store(EntryState::kFree, std::memory_order_release);
  return id;
}

// A moving average, over about half as many pages as the size class holds.
void Table::average(double& mean, double sample, uint32_t id) const {
  const Entry& e = entries_[id];
  const double pages = double(header_->classes[e.size_class].slabs) * slabs_[e.slab].slots;
  mean += (sample - mean) / (1 + pages / 2);
}

void Table::bury_slab(uint32_t index) {
  slabs_[index].state = SlabState::kFree;
  slabs_changed();
}

std::array<uint64_t, kMaxFolders> Table::folder_bytes() const {
  std::array<uint64_t, kMaxFolders> bytes{};
  for (const Slab& slab : std::span(slabs_, geometry_.slabs)) {
    if (slab.state != SlabState::kFree) bytes[slab.folder] += slab.bytes;
  }
  return bytes;
}

uint64_t Table::folder_room(uint32_t folder, uint64_t folder_bytes) const {
  const uint64_t limit = header_->folder_limits[folder];
  return limit == 0 ? data_bytes() : limit - std::min(limit, folder_bytes);
}

void Table::limit_folders(const std::vector<uint64_t>& limits) {
  for (uint32_t folder = 0; folder < geometry_.folders; ++folder) {
    header_->folder_limits[folder] = std::max<uint64_t>(limits.at(folder), 1);
  }
  slabs_changed();
}

void Table::slabs_changed() {
  for (SizeClass& size_class : header_->classes) {
    size_class.slabs = 0;
    size_class.cannot_grow = false;
  }
  header_->dead_slabs = 0;
  uint64_t largest = header_->slab_bytes;
  for (const Slab& slab : std::span(slabs_, geometry_.slabs)) {
    header_->dead_slabs += slab.state == SlabState::kDead;
    if (slab.state != SlabState::kActive) continue;
    ++header_->classes[slab.size_class].slabs;
    largest = std::max(largest, slab.bytes);
  }
  const auto used = folder_bytes();
  const uint32_t fullest = std::ranges::max_element(used) - used.begin();
  header_->crowded_folder = kNone;
  for (uint32_t folder = 0; folder < geometry_.folders; ++folder) {
    const bool could_take_more = folder_room(folder, used[folder]) >= largest;
    if (could_take_more && used[folder] + 4 * largest < used[fullest])
      header_->crowded_folder = fullest;
  }
}

uint32_t Table::restore_slab(const SlabFile& file, uint32_t folder, uint32_t slots) {
  const auto spare = [](const SizeClass& size_class) { return size_class.slabs == 0; };
  if (find_class(file.shape) == kNone && std::ranges::none_of(header_->classes, spare))
    return kNone;
  const uint32_t index = activate_slab(file, folder, slots, file.bytes(slots));
  if (index != kNone) slabs_[index].has_residue = true;
  return index;
}

void Table::restore_host_slab(uint32_t index, Shape shape) {
  Slab& slab = slabs_[index];
  slab.file.shape = shape;
  slab.bytes = geometry_.slab_bytes;
  slab.slots = geometry_.slab_bytes / shape.slot_bytes();
  slab.size_class = make_class(shape);
  slab.state = SlabState::kActive;
  slabs_changed();
}

uint32_t Table::restore_entry(uint32_t slab, uint32_t slot, const Record& record, Life life) {
  const Kind kind{slabs_[slab].file.shape, record.first_part, record.space};
  const uint32_t twin =
      walk(bucket(record.key), record.key, slabs_[slab].size_class, kind.first_part);
  if (twin != kNone) hide(twin, Departure::kDiscarded);
  const uint32_t id = new_entry(slab, slot);
  if (id == kNone) return kNone;
  ++header_->clock;
  enter(id, kind, record.key, kNone, record.uses);
  life.used_us = std::max<uint64_t>(life.used_us, 1);
  set_life(id, life);
  entries_[id].ready.store(kind.shape.all_parts(), std::memory_order_relaxed);
  return id;
}

}  // namespace ucm
