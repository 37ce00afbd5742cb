// The room of a tier: slabs of one size class each, and the slots in them that hold no page.
//
// Only this class tells the tiers apart. A slab in RAM is a fixed range of one mapping, and its
// bytes outlive it. A slab on SSD has files of its own, in one of several folders.
#pragma once

#include <array>
#include <vector>

#include "store/index/view.h"

namespace ucm {

// Every call needs the table's lock. A "loose" entry has a slot, holds no page and is on no list.
class Slabs : IndexView {
 public:
  explicit Slabs(const IndexView& view) : IndexView(view) {}

  uint32_t find_class(Shape shape) const;
  // Finds the class or starts it. kNone if every class has slabs.
  uint32_t make_class(Shape shape);
  bool can_ever_fit(Shape shape) const {
    return shape.slot_bytes() <= (has_files() ? header.data_bytes.load() : geometry.slab_bytes);
  }

  // Whether the SSD tier has yet to get under a new cap.
  bool exceed_cap() const { return has_files() && bytes(true) > header.data_bytes; }

  // A loose entry with a free slot or a new one, or kNone. For a page that moves out of a retiring
  // slab, the room of such slabs counts as free.
  uint32_t take_slot(uint32_t size_class, bool is_for_move = false);
  // Gives a loose entry to the Eraser, which may write to its slot and then zeroes it.
  void lend(uint32_t id);
  // Gives a page the slot of an entry that is erasing, and that entry the page's slot.
  void trade_slots(uint32_t page, uint32_t erasing);
  // Takes a loose entry back. A retiring slab wants its slot erased and not used again.
  void make_free(uint32_t id);
  // Takes a loose entry of a retiring slab back for good, without zeroing its slot.
  void shed(uint32_t id);
  // Takes an entry back whose slot has been zeroed.
  void finish_erasing(uint32_t id);
  void count_erasing(uint32_t id, int sign) { slab_of(id).erasing += sign, header.erasing += sign; }

  // These take one step along the lists, and return false at their end. `passed` starts as kNone
  // and `list` as 0. Both stay valid while others use the lists.
  bool free_next_doomed(uint32_t& passed, uint64_t now);
  bool shed_next_free(uint32_t slab, uint32_t& passed);
  bool erase_next_empty(uint32_t& list);

  bool can_retire(uint32_t slab) const;
  // Releases those that are retiring and have shed all their slots. False if there is none.
  bool release(std::span<Slab> some);
  // The first slot that no entry stands for, or kNone if the slab has no bytes at all.
  uint32_t first_uncarved(uint32_t slab) const;
  // The most bytes that each folder's slabs may take.
  void limit_folders(const std::vector<uint64_t>& limits);
  // Call it after changing a slab's state, or the cap.
  void recount();

  // For filling a new table, which ends with `rebuild_slots`. A slab's number in RAM is its place.
  uint32_t restore(const SlabFile& file, uint32_t folder, uint32_t slots);
  void restore_in_ram(uint32_t slab, Shape shape);
  uint32_t new_entry(uint32_t slab, uint32_t slot);
  // Drops slabs that make no sense, and then calls `rebuild_slots`.
  void rebuild();
  // Derives the slabs' counts and every list from the entries that hold a slot.
  void rebuild_slots();

 private:
  bool has_files() const { return geometry.folders > 0; }
  uint32_t folders() const { return std::max(geometry.folders, 1u); }
  uint32_t open_slab(uint32_t size_class, uint32_t folder, bool is_for_move);
  uint64_t bytes(bool with_retiring) const;
  uint32_t activate(const SlabFile& file, uint32_t folder, uint32_t slots, uint64_t bytes);
  void await_erasing(uint32_t id);
  void give_up_slot(uint32_t id);
  std::array<uint64_t, kMaxFolders> folder_bytes() const;
  uint64_t folder_room(uint32_t folder, uint64_t folder_bytes) const;
  template <class Wanted, class Take>
  bool sift(uint32_t& head, EntryState state, uint32_t& passed, Wanted wanted, Take take);
};

}  // namespace ucm
