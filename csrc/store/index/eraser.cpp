#include "store/index/eraser.h"

namespace ucm {
namespace {

void require_erased(int error) {
  if (error != 0) throw_errno("cannot erase pages", error);
}

}  // namespace

void Eraser::lift_bars() noexcept {
  if (!duty_ || !std::exchange(has_barred_, false)) return;
  if (const Table::Lock lock(table_, patience_); lock) table_.retention.lift_bars();
}

void Eraser::close() noexcept {
  lift_bars();
  duty_.end();
}

void Eraser::upkeep(IndexedTier& tier, int64_t budget_ns) {
  Eraser eraser(tier, false);
  if (!eraser) return;
  Header& header = tier.table.header;
  Retention& retention = tier.table.retention;
  bool retires = false, shrinks = false, has_deadlines = false;
  eraser.locked([&] {
    retention.lift_bars();  // those of a clear that died
    eraser.scrubs_ = retention.may_expire() || header.scrubbed_slab != kNone;
    retires = std::ranges::any_of(tier.table.all_slabs, &Slab::is_leaving);
    shrinks = retires && tier.table.slabs.exceed_cap();
    has_deadlines = retention.may_expire() || header.kept_pages > 0;
  });
  // A sweep reads the whole index, so sweeps are spaced to take a fiftieth of the time at most.
  constexpr int64_t kShortestNs = 500 * kMillisecond, kLongestNs = 600'000 * kMillisecond;
  const int64_t started = now_ns(), uptime = uptime_ns();
  const bool is_due = static_cast<uint64_t>(header.next_sweep_ns - uptime) > kLongestNs;
  if (is_due && (retires || has_deadlines)) {
    eraser.sweep();
    header.next_sweep_ns = uptime + std::clamp(50 * (now_ns() - started), kShortestNs, kLongestNs);
  }
  if (shrinks) {
    eraser.shrink(budget_ns);
  } else if (header.erasing > 0 || retires || eraser.scrubs_) {
    eraser.erase(budget_ns);
  }
}

void Eraser::bar(std::span<const Selection> selections) {
  has_barred_ = true;
  locked([&] { table_.retention.bar(selections); });
}

std::pair<uint64_t, uint64_t> Eraser::hide(std::span<const Selection> selections,
                                           bool only_counts) {
  if (selections.empty()) return {};
  std::vector<Selection> by_tenant(selections.begin(), selections.end());
  std::ranges::sort(by_tenant, {}, &Selection::tenant);
  const auto of = [&](uint64_t tenant) {
    // Clang 14 cannot compile libstdc++'s std::ranges::equal_range.
    return std::span(std::ranges::lower_bound(by_tenant, tenant, {}, &Selection::tenant),
                     std::ranges::upper_bound(by_tenant, tenant, {}, &Selection::tenant));
  };
  const auto of_all = of(Selection::kAny);
  uint64_t hidden = 0, unknown = 0;
  table_.maintain(patience_);
  table_.for_each_entry(patience_, [&](uint32_t id) {
    if (!table_.is_live(id)) return;
    const Life& life = table_.life(id);
    const auto applies = [&](const Selection& selection) {
      return selection.has_space(table_.entry(id).space) && life.used_us < selection.used_before_us;
    };
    if (std::ranges::any_of(of_all, applies) ||
        std::ranges::any_of(of(life.label.tenant), applies)) {
      if (!only_counts) table_.index.hide(id, Departure::kCleared);
      ++hidden;
      return;
    }
    unknown += life.label.tenant == 0 && applies(by_tenant.front());
    if (!only_counts) tier_.zero_unfilled_parts(id);
  });
  if (!only_counts) retire_empty_slabs();
  scrubs_ |= !only_counts;
  return {hidden, unknown};
}

// Marks every slot that holds no page for erasing. Those that are zero already cost nothing then.
void Eraser::erase_empty_slots() {
  table_.in_steps(patience_,
                  [&, list = 0u]() mutable { return table_.slabs.erase_next_empty(list); });
}

void Eraser::retire_empty_slabs() {
  erase_empty_slots();
  locked([&] {
    for (Slab& slab : table_.all_slabs) {
      if (slab.state == SlabState::kActive && slab.erasing + slab.shed == slab.carved)
        slab.is_retiring = true;
    }
  });
}

void Eraser::sweep() {
  const uint64_t now_us = wall_us();
  bool takes_free_slots = false, shrinks = false;
  locked([&] { shrinks = table_.slabs.exceed_cap(); });
  table_.for_each_entry(patience_, [&](uint32_t id) {
    const Entry& entry = table_.entry(id);
    const Life& life = table_.life(id);
    if (entry.state == EntryState::kFree) {
      takes_free_slots |= table_.slab_of(id).is_retiring ||
                          (life.used_us != 0 && table_.retention.has_expired(id, now_us));
    }
    if (entry.state != EntryState::kLive) return;
    if (table_.retention.has_expired(id, now_us)) {
      table_.index.hide(id, Departure::kExpired);
    } else if (table_.slab_of(id).is_retiring && !shrinks) {
      table_.index.hide(id, Departure::kEvicted);
    } else if (life.label.keep_until_s != 0 && life.label.keep_until_s * kSecondUs <= now_us) {
      Life lapsed = life;
      lapsed.label.keep_until_s = 0;
      table_.retention.set_life(id, lapsed);
    }
  });
  if (takes_free_slots) erase_empty_slots();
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
    table_.in_steps(patience_, [&] {
      if (header_.erase_cursor >= header_.entries_touched) header_.erase_cursor = 0;
      const uint32_t id = header_.erase_cursor++;
      const Entry& entry = table_.entry(id);
      if (entry.state == EntryState::kErasing && !entry.is_held(now)) {
        ids.push_back(id);
        bytes += table_.shape_of(id).slot_bytes();
      }
      return --unseen > 0 && bytes < kBatchBytes && ids.size() < header_.erasing;
    });
    zero(ids);
    if (now_ns() > deadline) break;
  }
  locked([&] { table_.slabs.release(table_.all_slabs); });
  require_erased(tier_.delete_released_slabs());
  std::vector<uint32_t> unscrubbed;
  locked([&] {
    for (uint32_t index = 0; scrubs_ && index < table_.all_slabs.size(); ++index) {
      if (table_.all_slabs[index].has_residue && table_.slabs.first_uncarved(index) != kNone)
        unscrubbed.push_back(index);
    }
  });
  for (; !unscrubbed.empty() && now_ns() <= deadline; unscrubbed.pop_back())
    scrub(unscrubbed.back());
  return header_.erasing + unscrubbed.size();
}

// Nobody else changes an entry that is erasing and not held, nor releases its slab.
void Eraser::zero(std::vector<uint32_t>& ids) {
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
    require_erased(tier_.zero_slots(slab, begin, end));
  }
  // Last first, so that the free list hands the slots out in order.
  table_.in_steps(patience_, [&] {
    if (ids.empty()) return false;
    table_.slabs.finish_erasing(ids.back());
    ids.pop_back();
    return true;
  });
}

// Zeroes the part of a slab that no entry stands for. Nobody carves or releases it meanwhile.
void Eraser::scrub(uint32_t index) {
  Slab& slab = table_.all_slabs[index];
  uint32_t carved = kNone;
  bool was_active = false;
  locked([&] {
    header_.scrubbed_slab = index;
    was_active = slab.state == SlabState::kActive;
    carved = table_.slabs.first_uncarved(index);
  });
  const int error = carved == kNone ? 0 : tier_.zero_slots(index, carved, kNone);
  locked([&] {
    // A slab that is being handed over sheds slots without zeroing them, so it needs another turn.
    if (error == 0 && !(was_active && slab.is_retiring)) slab.has_residue = false;
    header_.scrubbed_slab = kNone;
    table_.slabs.recount();
  });
  require_erased(error);
}

}  // namespace ucm
