// Finds a slot for a new page: a free one, else that of the coldest page, else in another class's
// slab. An insert only asks for a slab. Choosing one and emptying it both read the whole index, so
// the inserting thread does that afterwards, in short holds of the lock.
#pragma once

#include "store/index/table.h"

namespace ucm {

struct Newcomer {
  const Kind& kind;
  Key key;
  uint32_t parent;  // the caller keeps it pinned
  uint32_t uses;
  // If this tenant is over its share, the page may take the room only of others that are.
  std::optional<uint64_t> tenant = {};
  bool may_decline = false;  // the policy may prefer what the tier holds
};

struct InsertResult {
  uint32_t id = kNone;       // of a new, empty, unpinned entry, which the caller gives a life
  Drop why = Drop::kNoRoom;  // if there is none
};

class Room {
 public:
  // Calls `attempt` with the lock. If an insert in it fails for want of another size class's slab,
  // this frees one and calls it again, as it does if the search for a victim takes long. False if
  // the lock stays taken.
  static bool make(Table& table, Patience patience, const std::function<void(Room&)>& attempt);
  InsertResult insert(const Newcomer& page);
  Table::Lock& lock() { return *lock_; }

 private:
  enum class Offer : uint8_t { kNothing, kLessNeeded, kIdle };  // the later, the sooner it is taken
  struct Request {
    std::vector<std::pair<uint32_t, Offer>> offers;  // none: only let others in, and try again
    uint32_t reviewer = kNone;                       // the class that could evict instead, if any
    bool even_kept = false;
  };

  explicit Room(Table& table) : table_(table) {}
  InsertResult find_slot(const Newcomer& page, const Policy::Offer& offer);
  bool is_evictable(uint32_t id) const;
  bool awaits_parts(uint32_t id) const;
  uint32_t victim_over_share(uint32_t size_class);
  void note_admission(uint32_t id);
  bool ask_for_slab(uint32_t size_class, uint32_t victim);
  bool ask_among(uint32_t reviewer, bool even_kept, const std::function<Offer(const Slab&)>& offer);
  bool hand_over(Patience patience, const Request& request);
  uint32_t retire_coldest(Patience patience, const Request& request);

  Table& table_;
  Header& header_ = table_.header;
  std::optional<Table::Lock> lock_;
  bool may_ask_ = true, is_unfinished_ = false;
  std::optional<Request> request_;
};

}  // namespace ucm
