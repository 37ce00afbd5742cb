// The room in RAM that requests may pin while they wait: half of the tier, for the whole host.
// Without a limit, deep queues would pin all of it, and offloads would find no room.
#pragma once

#include "store/index/table.h"

namespace ucm {

// Each process publishes its sum in the index, where it counts until the process has gone.
class PinBudget {
 public:
  explicit PinBudget(std::weak_ptr<Table> table) : table_(std::move(table)) {}

  // A part of the budget, for as long as it lives.
  class Charge {
   public:
    Charge(PinBudget& budget, uint64_t bytes) : budget_(budget) { resize(bytes); }
    Charge(const Charge&) = delete;
    ~Charge() { resize(0); }
    uint64_t bytes() const { return bytes_; }
    void resize(uint64_t bytes) { budget_.add(bytes - std::exchange(bytes_, bytes)); }

   private:
    PinBudget& budget_;
    uint64_t bytes_ = 0;
  };

  // Null if it would pass the limit, unless it is forced. The only charge on the host may have any
  // size, or else a prefix longer than the limit could never hit.
  std::unique_ptr<Charge> charge(uint64_t bytes, bool force);
  uint64_t used_bytes() const;
  uint64_t limit_bytes() const;
  // Gives everything back for good.
  void close();

  // Ranks that pin the same pages share a number other than 0, and count as their largest member.
  uint32_t group = 0;

 private:
  void add(uint64_t bytes);
  // What the owners other than this one hold: in its group, and in all the other groups.
  std::pair<uint64_t, uint64_t> held_by_others(const Table& table) const;

  std::weak_ptr<Table> table_;
  uint64_t own_bytes_ = 0;  // Python's lock guards it
};

}  // namespace ucm
