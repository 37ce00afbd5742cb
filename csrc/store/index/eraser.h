// Removes pages for good, beside running servers: clearing, expiry and shrinking.
//
// A page is first hidden, so that nothing finds it. Its slot is zeroed when the last pin has gone,
// which also covers a write that was under way, and only then is it used again. Each tier has one
// eraser at a time. If that one dies, the upkeep of any other process finishes its work.
#pragma once

#include "store/index/table.h"

namespace ucm {

// The RAM or the SSD tier: an index, and the bytes that it stands for. Calls return 0 or an errno.
class IndexedTier {
 public:
  IndexedTier(int folder, const std::string& name, Role role) : table(folder, name, role) {}
  virtual ~IndexedTier() = default;
  // With an `end` of kNone, it zeroes all the rest of the slab.
  virtual int zero_slots(uint32_t slab, uint32_t begin, uint32_t end) = 0;
  virtual int delete_released_slabs() { return 0; }
  // Copies the page in a slot, with its record, into the slot of the entry `to`.
  virtual int copy_slot(uint32_t /*slab*/, uint32_t /*slot*/, const Label&, uint32_t /*to*/) {
    return ENOTSUP;
  }
  // With the lock: zeroes the parts of a live page that nobody has filled or is filling.
  virtual void zero_unfilled_parts(uint32_t) {}

  Table table;
};

// Every call may throw std::system_error.
class Eraser {
 public:
  // False if the tier has an eraser already. A patient one waits long for the index lock.
  Eraser(IndexedTier& tier, bool is_patient)
      : tier_(tier), patience_(is_patient ? Table::kPatient : Patience()) {}
  ~Eraser() { close(); }
  explicit operator bool() const { return bool{duty_}; }
  void close() noexcept;

  // Hides what has expired, ends keeping that has lapsed, and erases for up to `budget_ns`.
  static void upkeep(IndexedTier& tier, int64_t budget_ns);

  // Forbids storing the selected pages to every request that arrives before the bars are lifted,
  // which `close` does too.
  void bar(std::span<const Selection> selections);
  void lift_bars() noexcept;
  // Returns how many pages it hid, and how many it left only because their tenant is unknown.
  // Room that holds no page may hold the remains of one, so that is marked for erasing too.
  std::pair<uint64_t, uint64_t> hide(std::span<const Selection> selections,
                                     bool only_counts = false);
  // Sets the SSD tier's cap, and retires the coldest slabs that exceed it.
  void resize(const Geometry& planned);
  // Evicts as for new pages, and moves the pages of retiring slabs into the room. A slab holds bits
  // of many prefixes, so dropping it whole would cut them all. Returns what is left, like `erase`.
  uint64_t shrink(int64_t budget_ns);
  void retire_empty_slabs();
  // Returns how many slots are left, because they are pinned or the time is up.
  uint64_t erase(int64_t budget_ns);

 private:
  void locked(const std::function<void()>& work) { table_.locked(patience_, work); }
  void erase_empty_slots();
  void sweep();
  enum class Step { kAgain, kDone, kStuck };
  Step move_or_evict(uint32_t id);
  void zero(std::vector<uint32_t>& ids);
  void scrub(uint32_t slab);

  IndexedTier& tier_;
  const Patience patience_;
  Table& table_ = tier_.table;
  Header& header_ = table_.header;
  Table::Duty duty_{table_, Table::Duty::kErasing};
  bool has_barred_ = false, scrubs_ = false;
};

}  // namespace ucm
