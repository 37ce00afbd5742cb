// Follows chosen pages in one tier, and reports those that leave it, whichever process removes
// them.
#pragma once

#include "store/local_tiers.h"

namespace ucm {

// One thread uses it. The caller gives each page a 64-bit name of its own, which must not be zero.
class Watch {
 public:
  explicit Watch(Tier tier) : tier_(tier) {}

  // Follows the pages from `begin` up to the first that the tier lacks, or fewer if it changes
  // meanwhile. Returns a byte for each of them: 1 if it was not being followed yet, and else 0.
  std::vector<uint8_t> add(LocalTiers& local, const Pages& pages, std::span<const uint64_t> names,
                           size_t begin);
  // Looks for pages that have left. It takes no lock if none has left the tier.
  void poll(LocalTiers& local);
  // Stops following every page, as if each had left.
  void drop_all();
  // The names of the pages that the calls above have found gone.
  std::vector<uint64_t> take_gone() { return std::exchange(gone_, {}); }
  size_t size() const { return size_; }

 private:
  struct Mark {
    uint64_t name = 0;
    uint64_t key = 0;  // half of it, to notice that the entry holds another page now
  };

  std::shared_ptr<Table> follow(LocalTiers& local);
  void collect(Table& table);
  void check(const Table& table, uint32_t id);
  void drop(Mark& mark);

  const Tier tier_;
  std::weak_ptr<Table> table_;
  std::vector<Mark> marks_;  // by entry
  std::vector<uint64_t> gone_;
  size_t size_ = 0;
  uint64_t leavers_seen_ = 0;
  size_t unchecked_ = 0;  // after the table's list of leavers has overflowed: the entries left
};

}  // namespace ucm
