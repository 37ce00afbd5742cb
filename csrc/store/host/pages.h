// Pages in the RAM tier: pinned to read them, and claimed to write them.
#pragma once

#include "store/host/host.h"

namespace ucm {

// One rank's view of one pool in one namespace.
struct Shelf {
  Kind kind;
  Key salt;
  uint32_t begin = 0, count = 1;  // this rank's parts, counted within the page
  bool chained = true;
  uint64_t parts() const { return bit_run(begin, count); }
};

// Pages of one shelf, in prefix order.
struct Pages {
  Shelf shelf;
  std::vector<Key> keys;
  Key parent;  // the page before the first, or zero
  Label label{};
  uint64_t asked_us = 0;  // when the request arrived; 0 for now
  Key parent_of(size_t i) const { return !shelf.chained ? Key{} : i > 0 ? keys[i - 1] : parent; }
  Pages slice(size_t begin, size_t end) const;
};

// Pins on some pages; kNone stands for a page that is not held. Not for two threads at once.
class Pins {
 public:
  Pins(std::shared_ptr<HostTier> host, Pages pages);
  Pins(Pins&&) = default;
  ~Pins() { release(); }

  // Pins the pages whose parts are ready: the leading run, or else all of them.
  static Pins lookup(std::shared_ptr<HostTier> host, Pages pages, bool leading);

  // Tells the policy that a request hit these pages. Without `is_hit`, only their labels hear.
  void mark_used(bool is_hit = true);
  // Lets go of all but the pages in [begin, end).
  void keep(size_t begin, size_t end);
  void release() { keep(0, 0); }

  std::shared_ptr<HostTier> host;
  Pages pages;
  std::vector<uint32_t> ids;
  std::vector<Tier> origins;
};

// Pins with the sole right to fill the parts in `claims`. What is not published is given up.
class Reservation {
 public:
  Reservation(std::shared_ptr<HostTier> host, Pages pages, Tier origin, bool may_decline = false);
  Reservation(Reservation&&) = default;
  ~Reservation() { abort(); }

  // Takes the pages that are not held yet, in order, until there is no room. True if all are held.
  bool extend();
  // Checksums the claimed parts, or checks the trailers they came with, and makes them visible.
  // Returns how many parts were not sound.
  size_t publish(bool verify);
  void abort();
  bool is_declined() const { return held < claims.size() && shortfall == Drop::kDeclined; }

  Pins pins;
  std::vector<uint64_t> claims;
  // For pages that are read from the SSD: their lives there, as they were at `inherited_us`.
  std::vector<Life> inherited;
  uint64_t inherited_us = 0;
  size_t held = 0;
  Drop shortfall = Drop::kNoRoom;  // why the other pages are not held
  bool is_barred = false;          // by a clear

 private:
  bool is_chained_offload() const { return origin_ == Tier::kHost && pins.pages.shelf.chained; }
  void pin_present(Table::Lock& lock);
  bool meets_bar(uint64_t now_us);
  void keep_out_from(size_t page, Table::Lock& lock);
  void take_pages(Room& room);
  uint32_t insert_next(Room& room, uint32_t parent);

  Tier origin_;
  bool may_decline_;
};

// Frees the entries among pinned `ids` that ended up with no part, filled or being filled.
void discard_empty(Table& table, std::span<const uint32_t> ids);

}  // namespace ucm
