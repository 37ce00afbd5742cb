// Getting the SSD tier under a smaller cap.
#include <numeric>
#include <tuple>

#include "store/index/eraser.h"

namespace ucm {
namespace {

// Also where such pages exceed their share of the new cap, which would leave all of them unspared.
bool is_kept(const Label& label) { return label.keep_until_s * kSecondUs > wall_us(); }

}  // namespace

void Eraser::resize(const Geometry& planned) {
  // Slabs with kept pages go last, so that a model with such pages keeps room for them.
  std::vector<bool> keeps(table_.all_slabs.size());
  table_.for_each_entry(patience_, [&](uint32_t id) {
    if (table_.is_live(id) && is_kept(table_.label(id))) keeps[table_.entry(id).slab] = true;
  });
  locked([&] {
    header_.capacity_bytes = planned.capacity_bytes;
    header_.data_bytes = planned.data_bytes;
    header_.slab_bytes = planned.slab_bytes;
    std::vector<uint32_t> best_first(table_.all_slabs.size());
    std::iota(best_first.begin(), best_first.end(), 0);
    std::ranges::stable_sort(best_first, {}, [&](uint32_t index) {
      return std::pair(!keeps[index], table_.age(table_.all_slabs[index].stamp));
    });
    uint64_t bytes = 0;
    for (const uint32_t index : best_first) {
      Slab& slab = table_.all_slabs[index];
      if (slab.state != SlabState::kActive || slab.is_retiring) continue;
      slab.is_retiring = bytes + slab.bytes > planned.data_bytes;
      if (!slab.is_retiring) bytes += slab.bytes;
    }
    table_.slabs.recount();
  });
  erase_empty_slots();
}

uint64_t Eraser::shrink(int64_t budget_ns) {
  // No page is evicted while free slots still wait to be zeroed.
  const int64_t started = now_ns();
  erase(budget_ns);
  const int64_t spare_ns = budget_ns - (now_ns() - started);
  std::vector<std::tuple<uint32_t, uint32_t, uint32_t>> pages;
  table_.for_each_entry(patience_, [&](uint32_t id) {
    if (table_.is_live(id) && table_.slab_of(id).is_retiring)
      pages.emplace_back(table_.entry(id).slab, table_.entry(id).slot, id);
  });
  std::ranges::sort(pages);
  const int64_t deadline = now_ns() + spare_ns;
  uint64_t left = 0;
  for (const auto& [slab, slot, id] : pages) {
    Step step = Step::kAgain;
    while (step == Step::kAgain && now_ns() < deadline) step = move_or_evict(id);
    left += step != Step::kDone;
  }
  return left + erase(budget_ns);
}

// The page stays readable meanwhile. Nobody else writes to a slot of a retiring slab, and the new
// slot counts as erasing until the page has it, so being killed here leaves no stray copy.
Eraser::Step Eraser::move_or_evict(uint32_t id) {
  const Entry& page = table_.entry(id);
  const auto state = [&] { return std::tuple(page.key, page.slab, page.slot, table_.label(id)); };
  const auto is_unpinned = [&](uint32_t each) { return table_.entry(each).pins == 0; };
  decltype(state()) before;
  uint32_t spare = kNone;
  bool has_left = false, has_room = false;
  locked([&] {
    has_left = !table_.is_live(id) || !table_.slab_of(id).is_retiring;
    if (has_left || !is_unpinned(id)) return;
    if (spare = table_.slabs.take_slot(page.size_class, true); spare != kNone) {
      table_.slabs.lend(spare);
    } else {
      spare = table_.policy.victim(page.size_class, [&](uint32_t each) {
        return is_unpinned(each) && !is_kept(table_.label(each));
      });
      if (spare == kNone) spare = table_.policy.victim(page.size_class, is_unpinned);
      if (spare == kNone) return;
      table_.index.hide(spare, Departure::kEvicted);
    }
    has_room = !table_.slab_of(spare).is_retiring;
    before = state();
  });
  if (spare == kNone) return has_left ? Step::kDone : Step::kStuck;
  if (has_room) {
    const auto& [key, slab, slot, label] = before;
    const int error = tier_.copy_slot(slab, slot, label, spare);
    locked([&] {
      if (!table_.is_live(id) || state() != before) return;
      if (error != 0) {
        table_.index.hide(id, Departure::kEvicted);
      } else if (is_unpinned(id)) {
        table_.slabs.trade_slots(id, spare);
      }
    });
  }
  std::vector ids{spare};
  zero(ids);
  return Step::kAgain;
}

}  // namespace ucm
