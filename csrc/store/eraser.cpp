#include "store/eraser.h"

#include <algorithm>
#include <numeric>

namespace ucm {
namespace {

bool is_retiring(const Slab& slab) { return slab.state == SlabState::kActive && slab.is_retiring; }

void require_erased(int error) {
  if (error != 0) throw_errno("cannot erase pages", error);
}

}  // namespace

Eraser::Eraser(Table& table, Erasable& bytes, bool is_patient)
    : table_(table),
      header_(table.header()),
      bytes_(bytes),
      timeout_ns_(is_patient ? Table::kPatient : 250 * kMillisecond) {
  if (table.has_eraser_.exchange(true)) return;
  is_open_ = table.locks_.try_lock(Table::kEraserByte);
  if (!is_open_) table.has_eraser_ = false;
}

void Eraser::close() noexcept {
  if (!std::exchange(is_open_, false)) return;
  if (has_barred_) {
    if (const Table::Lock lock(table_, timeout_ns_); lock) lift_bars();
  }
  table_.locks_.unlock(Table::kEraserByte);
  table_.has_eraser_ = false;
}

void Eraser::locked(const std::function<void()>& work) {
  table_.in_steps(timeout_ns_, [&] { return work(), false; });
}

void Eraser::upkeep(Table& table, Erasable& bytes, int64_t budget_ns) {
  Eraser eraser(table, bytes, false);
  if (!eraser) return;
  Header& header = table.header();
  bool retires = false, has_deadlines = false;
  eraser.locked([&] {
    eraser.lift_bars();  // those of a clear that died
    eraser.scrubs_ = table.may_expire() || header.scrubbed_slab != kNone;
    retires = std::ranges::any_of(eraser.slabs(), is_retiring);
    has_deadlines = table.may_expire() || header.kept_pages > 0;
  });
  // A sweep reads the whole index, so sweeps are spaced to take a fiftieth of the time at most.
  constexpr int64_t kShortestNs = 500 * kMillisecond, kLongestNs = 600'000 * kMillisecond;
  const int64_t started = now_ns(), uptime = uptime_ns();
  const bool is_due = static_cast<uint64_t>(header.next_sweep_ns - uptime) > kLongestNs;
  if (is_due && (retires || has_deadlines)) {
    eraser.sweep();
    header.next_sweep_ns = uptime + std::clamp(50 * (now_ns() - started), kShortestNs, kLongestNs);
  }
  if (header.erasing > 0 || retires || eraser.scrubs_) eraser.erase(budget_ns);
}

void Eraser::bar(const Selection& selection) {
  has_barred_ = true;
  locked([&] {
    lift_bars();
    Bar& oldest = header_.bars[header_.next_bar++ % std::size(header_.bars)];
    header_.forgotten_bars_until_us = std::max(header_.forgotten_bars_until_us, oldest.until_us);
    header_.all_bars_until_us = Selection::kAny;
    oldest = {selection, Selection::kAny};
  });
}

void Eraser::lift_bars() {
  if (header_.all_bars_until_us != Selection::kAny) return;
  const uint64_t now_us = wall_us();
  for (Bar& bar : header_.bars) bar.until_us = std::min(bar.until_us, now_us);
  header_.all_bars_until_us = now_us;
}

std::pair<uint64_t, uint64_t> Eraser::hide(const Selection& selection) {
  uint64_t hidden = 0, unknown = 0;
  table_.maintain(timeout_ns_);
  table_.for_each_entry(timeout_ns_, [&](uint32_t id) {
    const Entry& entry = table_.entry(id);
    const Life& life = table_.life(id);
    if (entry.state != EntryState::kLive || !selection.has_space(entry.space) ||
        life.used_us >= selection.used_before_us) {
      return;
    }
    if (selection.has_tenant(life.label.tenant)) {
      table_.hide(id, Departure::kCleared);
      ++hidden;
    } else {
      unknown += life.label.tenant == 0;
    }
  });
  retire_empty_slabs();
  scrubs_ = true;
  return {hidden, unknown};
}

uint64_t Eraser::resize(const Geometry& planned) {
  // Slabs with kept pages go last.
  std::vector<bool> keeps(slabs().size());
  table_.for_each_entry(timeout_ns_, [&](uint32_t id) {
    const Entry& entry = table_.entry(id);
    if (entry.state == EntryState::kLive && table_.is_kept(id)) keeps[entry.slab] = true;
  });
  locked([&] {
    header_.capacity_bytes = planned.capacity_bytes;
    header_.data_bytes = planned.data_bytes;
    header_.slab_bytes = planned.slab_bytes;
    std::vector<uint32_t> best_first(slabs().size());
    std::iota(best_first.begin(), best_first.end(), 0);
    std::ranges::stable_sort(best_first, {}, [&](uint32_t index) {
      return std::pair(!keeps[index], table_.age(table_.slab(index).stamp));
    });
    uint64_t bytes = 0;
    for (const uint32_t index : best_first) {
      Slab& slab = table_.slab(index);
      if (slab.state != SlabState::kActive || slab.is_retiring) continue;
      slab.is_retiring = bytes + slab.bytes > planned.data_bytes;
      if (!slab.is_retiring) bytes += slab.bytes;
    }
    table_.slabs_changed();
  });
  take_free_slots();
  return sweep();
}

// Marks every slot that holds no page for erasing. Those that are zero already cost nothing then.
void Eraser::take_free_slots() {
  table_.in_steps(timeout_ns_, [&, index = 0u]() mutable {
    if (index == Policy::kClasses) return false;
    uint32_t& head = header_.classes[index].free_head;
    if (head == kNone) return ++index, true;
    table_.await_erasing(std::exchange(head, table_.entry(head).next));
    return true;
  });
  table_.in_steps(timeout_ns_, [&] {
    if (header_.doomed_head == kNone) return false;
    Entry& entry =
        table_.entry(std::exchange(header_.doomed_head, table_.entry(header_.doomed_head).next));
    entry.state = EntryState::kErasing;
    ++table_.slab(entry.slab).erasing;
    ++header_.erasing;
    return true;
  });
}

void Eraser::retire_empty_slabs() {
  take_free_slots();
  locked([&] {
    for (Slab& slab : slabs()) {
      if (slab.state == SlabState::kActive && slab.erasing + slab.shed == slab.carved)
        slab.is_retiring = true;
    }
  });
}

// Returns how many pages it took from retiring slabs.
uint64_t Eraser::sweep() {
  const uint64_t now_us = wall_us();
  uint64_t evicted = 0;
  bool takes_free_slots = false;
  table_.for_each_entry(timeout_ns_, [&](uint32_t id) {
    const Entry& entry = table_.entry(id);
    const Life& life = table_.life(id);
    if (entry.state == EntryState::kFree) {
      takes_free_slots |= table_.slab(entry.slab).is_retiring ||
                          (life.used_us != 0 && table_.has_expired(id, now_us));
    }
    if (entry.state != EntryState::kLive) return;
    if (table_.has_expired(id, now_us)) {
      table_.hide(id, Departure::kExpired);
    } else if (table_.slab(entry.slab).is_retiring) {
      table_.hide(id, Departure::kEvicted);
      ++evicted;
    } else if (life.label.keep_until_s != 0 && life.label.keep_until_s * kSecondUs <= now_us) {
      Life lapsed = life;
      lapsed.label.keep_until_s = 0;
      table_.set_life(id, lapsed);
    }
  });
  if (takes_free_slots) take_free_slots();
  return evicted;
}

uint64_t Eraser::erase(int64_t budget_ns) {
  // A batch is long enough to merge neighbours, and short enough to give its room back soon.
  constexpr uint64_t kBatchBytes = 256 << 20;
  const int64_t deadline = now_ns() + budget_ns;
  uint32_t unseen = 0;
  locked([&] { unseen = header_.entries_touched; });
  while (unseen > 0 && header_.erasing > 0) {
    std::vector<uint32_t> ids;
    uint64_t bytes = 0;
    const uint64_t now = uptime_ns();
    table_.in_steps(timeout_ns_, [&] {
      if (header_.erase_cursor >= header_.entries_touched) header_.erase_cursor = 0;
      const uint32_t id = header_.erase_cursor++;
      const Entry& entry = table_.entry(id);
      if (entry.state == EntryState::kErasing && !entry.is_held(now)) {
        ids.push_back(id);
        bytes += table_.kind_of(id).shape.slot_bytes();
      }
      return --unseen > 0 && bytes < kBatchBytes && ids.size() < header_.erasing;
    });
    erase_slots(ids);
    if (now_ns() > deadline) break;
  }
  release_retired_slabs();
  std::vector<uint32_t> unscrubbed;
  locked([&] {
    for (uint32_t index = 0; scrubs_ && index < slabs().size(); ++index) {
      const Slab& slab = table_.slab(index);
      const bool has_bytes = slab.state == SlabState::kActive || table_.geometry_.folders == 0;
      if (slab.has_residue && has_bytes) unscrubbed.push_back(index);
    }
  });
  for (; !unscrubbed.empty() && now_ns() <= deadline; unscrubbed.pop_back())
    scrub(unscrubbed.back());
  return header_.erasing + unscrubbed.size();
}

// Nobody else changes an entry that is erasing and not held, nor releases its slab.
void Eraser::erase_slots(std::vector<uint32_t>& ids) {
  std::vector<std::pair<uint32_t, uint32_t>> places;
  for (const uint32_t id : ids) {
    if (table_.life(id).used_us != 0)
      places.emplace_back(table_.entry(id).slab, table_.entry(id).slot);
  }
  std::ranges::sort(places);
  for (auto run = places.begin(); run != places.end();) {
    const auto [slab, begin] = *run;
    uint32_t end = begin;
    while (run != places.end() && *run == std::pair(slab, end)) ++run, ++end;
    require_erased(bytes_.zero_slots(slab, begin, end));
  }
  // Last first, so that the free list hands the slots out in order.
  table_.in_steps(timeout_ns_, [&] {
    if (ids.empty()) return false;
    give_back(ids.back());
    ids.pop_back();
    return true;
  });
}

void Eraser::give_back(uint32_t id) {
  Entry& entry = table_.entry(id);
  Slab& slab = table_.slab(entry.slab);
  table_.lives_[id] = {};
  entry.key = {};
  --slab.taken;
  --slab.erasing;
  --header_.erasing;
  if (!slab.is_retiring) return table_.make_free(id);
  entry.state = EntryState::kUnused;
  table_.push(header_.unused_head, id);
  ++slab.shed;
}

void Eraser::release_retired_slabs() {
  locked([&] {
    bool released = false;
    for (Slab& slab : slabs()) {
      if (!is_retiring(slab) || slab.shed != slab.carved) continue;
      slab.state = table_.geometry_.folders > 0 ? SlabState::kDead : SlabState::kFree;
      released = true;
    }
    if (released) table_.slabs_changed();
  });
  require_erased(bytes_.delete_released_slabs());
}

// Zeroes the part of a slab that no entry stands for. Nobody carves or releases it meanwhile.
void Eraser::scrub(uint32_t index) {
  Slab& slab = table_.slab(index);
  uint32_t carved = kNone;
  bool was_active = false;
  locked([&] {
    header_.scrubbed_slab = index;
    was_active = slab.state == SlabState::kActive;
    if (was_active) carved = slab.carved;
    if (slab.state == SlabState::kFree && table_.geometry_.folders == 0) carved = 0;
  });
  const int error = carved == kNone ? 0 : bytes_.zero_slots(index, carved, kNone);
  locked([&] {
    // A slab that is being handed over sheds slots without zeroing them, so it needs another turn.
    if (error == 0 && !(was_active && slab.is_retiring)) slab.has_residue = false;
    header_.scrubbed_slab = kNone;
    table_.slabs_changed();
  });
  require_erased(error);
}

}  // namespace ucm
