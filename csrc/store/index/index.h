// Which entry holds which page, and what is remembered of pages that the tier lacks.
#pragma once

#include "store/index/retention.h"
#include "store/index/slabs.h"

namespace ucm {

// Every call needs the table's lock, unless it says otherwise.
class Index : IndexView {
 public:
  Index(const IndexView& view, Slabs& slabs, Retention& retention, const uint32_t* pin_counts)
      : IndexView(view), slabs_(slabs), retention_(retention), pin_counts_(pin_counts) {}

  // kNone for a page that is absent. One that has expired is hidden on the spot.
  uint32_t find(const Kind& kind, Key key);
  void find_all(const Kind& kind, std::span<const Key> keys, uint32_t* ids);
  void prefetch(Key key) const { __builtin_prefetch(&bucket(key)); }
  std::vector<uint32_t> live_entries() const;

  // Gives a loose entry to a new, empty page. Room::insert finds the entry.
  void enter(uint32_t id, const Kind& kind, Key key, uint32_t parent, uint32_t uses);
  // The same for a whole page that already lies in that slot, in a new table.
  uint32_t restore(uint32_t slab, uint32_t slot, const Record& record, Life life);
  // Notes a hit, for choosing among slabs.
  void touch(uint32_t id);

  // The four ways out. `evict` takes a page that is not pinned, and leaves its entry loose.
  void evict(uint32_t id, bool is_handed_over);
  // The slot is zeroed before it is used again.
  void hide(uint32_t id, Departure why);
  // The slot stays as it is while anyone pins it.
  void discard(uint32_t id);
  // Likewise, and for at least `rest_ns`.
  void doom(uint32_t id, int64_t rest_ns);

  // kEvicted or kExpired if that is remembered of the page, or else kDiscarded.
  Departure departure(Key key) const;
  // The rest of a prefix whose page was dropped must be refused too. It could never hit, and might
  // evict its own head. These two need no lock.
  void refuse(Key key, Drop why) { refusal(key) = fingerprint(key) | static_cast<uint32_t>(why); }
  std::optional<Drop> was_refused(Key key) const {
    const uint32_t why = refusal(key) ^ fingerprint(key);
    return key && why < kDrops ? std::optional(static_cast<Drop>(why)) : std::nullopt;
  }
  // Lets the policy learn from a page that it declined, and from those that follow it.
  void keep_out(const Policy::Offer& offer, Key key);
  bool keep_out_after(Key parent, Key key);  // false if the policy has forgotten the parent
  // Whether the page was declined after this request arrived. The offer is then a repeat, by
  // another rank or after the request's last token, and not a return of the conversation.
  bool was_declined_since(Key key, uint64_t asked_us) const;

  void rebuild();

 private:
  static uint32_t fingerprint(Key key) { return (key.high | 1) * kDrops; }
  uint32_t& bucket(Key key) const {
    return buckets[(static_cast<unsigned __int128>(key.low) * buckets.size()) >> 64];
  }
  std::atomic<uint32_t>& refusal(Key key) const {
    return header.refused[key.low % std::size(header.refused)];
  }
  uint32_t walk(uint32_t id, Key key, uint32_t size_class, uint32_t first_part) const;
  void leave(uint32_t id, EntryState next, Departure why);
  void note_departure(Key key, Departure why);
  void average(double& mean, uint32_t id) const;

  Slabs& slabs_;
  Retention& retention_;
  const uint32_t* pin_counts_;  // only to prefetch them
};

}  // namespace ucm
