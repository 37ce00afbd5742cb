// The index of one tier, shared by every process on the host. It knows slots, not their bytes.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "store/files.h"
#include "store/table_layout.h"

namespace ucm {

struct Counters {
  std::atomic<uint64_t> evictions{0}, errors{0}, corrupt{0}, dropped_writes{0}, lock_timeouts{0};
  std::atomic<uint64_t> read_bytes{0}, written_bytes{0}, ignored_keeps{0}, yields{0};
};

// What one process applies when it uses and evicts pages.
struct Rules {
  uint32_t ttl_s = 0;       // 0 for none
  double keep_share = 1;    // of the tier
  double tenant_share = 1;  // of the tier
};

// How long to wait for the lock: for a time, or for as long as a flag is set.
struct Patience {
  Patience(int64_t timeout_ns = 250 * kMillisecond) : ns(timeout_ns) {}
  explicit Patience(const std::atomic<bool>& flag) : ns(INT64_MAX / 2), is_wanted(&flag) {}
  bool lasts() const { return !is_wanted || *is_wanted; }
  int64_t ns;
  const std::atomic<bool>* is_wanted = nullptr;
};

// At most kMaxOwners processes can be owners. Commands attach as guests, of which there can be any
// number. A guest cannot pin, so it reads and writes no page on behalf of a request.
enum class Role : uint8_t { kOwner, kGuest };

class Table {
 public:
  static uint64_t file_bytes(const Geometry& geometry);
  static void create(int folder, const std::string& name, const Geometry& geometry);
  // Empty unless the file is a whole index in this format.
  static std::optional<Geometry> peek(int folder, const std::string& name);
  static bool in_use(int folder, const std::string& name);

  // The first process to attach checks and rebuilds the index.
  Table(int folder, const std::string& name, Role role = Role::kOwner);
  ~Table();

  // Excludes other threads and processes. False after a timeout, which callers treat as a miss.
  // Never hold it across I/O.
  class Lock {
   public:
    explicit Lock(Table& table, Patience patience = {});
    Lock(const Lock&) = delete;
    ~Lock();
    explicit operator bool() const { return held_; }

   private:
    Table& table_;
    bool held_ = false;
  };
  static constexpr int64_t kPatient = 30'000 * kMillisecond;
  // Calls `step` with the lock until it returns false, and lets others in every half millisecond.
  // This is how anything that grows with the table is done. Throws if the lock stays taken.
  void in_steps(Patience patience, const std::function<bool()>& step);
  // Likewise, for each entry that has ever been used.
  void for_each_entry(Patience patience, const std::function<void(uint32_t)>& visit);
  // Calls `attempt` with the lock. If an insert in it fails for want of another size class's slab,
  // this frees one and calls it again. False if the lock stays taken.
  bool with_room(Patience patience, const std::function<void()>& attempt);
  // Frees what dead processes held, and discarded slots that nothing can write to any more. It
  // works in steps.
  void maintain(Patience patience = {});

  // ---- Without the lock; an entry's fields are stable while it is pinned. ----
  const Geometry& geometry() const { return geometry_; }
  Header& header() const { return *header_; }
  Entry& entry(uint32_t id) const { return entries_[id]; }
  Slab& slab(uint32_t index) const { return slabs_[index]; }
  uint32_t owner() const { return owner_; }
  // False for a guest, and in a forked child.
  bool is_owner() const { return owner_ != kNone && locks_.is_open(); }
  // While the returned descriptor is open in any process, this owner does not count as dead.
  int share_ownership() { return locks_.share(kFirstOwnerByte + owner_); }
  bool has_parts(uint32_t id, uint64_t parts) const { return (entry(id).ready & parts) == parts; }
  Load& load() const { return header_->loads[owner_]; }
  // The sum over all owners.
  uint64_t total(std::atomic<uint64_t> Load::* field) const;
  uint64_t pinned_pages() const { return total(&Load::pinned_pages); }
  void count_dropped(Drop why, uint64_t pages);
  // The rest of a prefix whose page was dropped must be refused too. It could never hit, and might
  // evict its own head.
  void refuse(Key key, Drop why) { refusal(key) = fingerprint(key) | static_cast<uint32_t>(why); }
  std::optional<Drop> was_refused(Key key) const {
    const uint32_t why = refusal(key) ^ fingerprint(key);
    return key && why < kDrops ? std::optional(static_cast<Drop>(why)) : std::nullopt;
  }
  void pin_again(uint32_t id);
  void unpin(std::span<const uint32_t> ids);
  // Ends a claim on `parts`, of which `sound` became whole.
  void settle(uint32_t id, uint64_t parts, uint64_t sound);
  uint64_t capacity_bytes() const {
    return geometry_.folders > 0 ? header_->capacity_bytes.load() : geometry_.capacity_bytes;
  }
  uint64_t data_bytes() const {
    return geometry_.folders > 0 ? header_->data_bytes.load() : geometry_.data_bytes;
  }
  Counters counters;
  Rules rules;  // set before any other thread uses the table

  // ---- With the lock. kNone in a span of ids is skipped. ----
  // A page that has expired is not found, and is hidden on the spot.
  uint32_t find(const Kind& kind, Key key);
  void find_all(const Kind& kind, std::span<const Key> keys, uint32_t* ids);
  void pin(std::span<const uint32_t> ids);
  // A new, empty, unpinned entry, or kNone and a reason in `why_not`. Call it within `with_room`.
  // The caller keeps `parent` pinned, and then calls `note_use` or `set_life`. If `tenant` is given
  // and is over its share, the page may take the room only of tenants that are over theirs.
  // With `may_decline`, the policy may prefer what the tier holds. Then call `keep_out_after`.
  uint32_t insert(const Kind& kind, Key key, uint32_t parent, uint32_t uses,
                  std::optional<uint64_t> tenant = {}, bool may_decline = false);
  // Lets the policy learn from the pages that follow one that it declined.
  void keep_out_after(Key parent, std::span<const Key> keys);
  // Whether the page was declined after this request arrived. The offer is then a repeat, by
  // another rank or after the request's last token, and not a return of the conversation.
  bool was_declined_since(Key key, uint64_t asked_us) const;
  Drop why_not() const { return why_not_; }
  // The wanted parts that nobody has filled or is filling. The entry must be pinned.
  uint64_t claim(uint32_t id, uint64_t parts);
  // Notes a hit, for choosing among slabs.
  void touch(uint32_t id);
  // Makes a live entry unfindable. Its slot stays as it is while anyone pins it.
  void discard(uint32_t id);
  Kind kind_of(uint32_t id) const;
  std::vector<uint32_t> live_entries() const;
  Policy& policy() { return *policy_; }

  // ---- With the lock: tenants, keeping and expiry, in table_lives.cpp. ----
  const Life& life(uint32_t id) const { return lives_[id]; }
  const Label& label(uint32_t id) const { return lives_[id].label; }
  void set_life(uint32_t id, const Life& life);
  // The page is written or hit at `now_us`. It takes from `wished` what its label lacks, and a
  // later time to be kept until if the share of kept pages allows.
  void note_use(uint32_t id, const Label& wished, uint64_t now_us);
  // Gives a new page the life of its copy in another tier. It is kept only if the share allows.
  void inherit(uint32_t id, Life life);
  // kEvicted or kExpired if that is remembered of the page, or else kDiscarded.
  Departure departure(Key key) const;
  // Whether a clear forbids a request that arrived at `asked_us` to store such a page.
  bool is_barred(uint32_t space, uint64_t tenant, uint64_t asked_us) const;

  void bury_slab(uint32_t index);
  // The most bytes that each folder's slabs may take.
  void limit_folders(const std::vector<uint64_t>& limits);
  // Empty if the derived state agrees with the truth; else what is wrong. For tests.
  std::string check_integrity();

  // ---- With the lock, on a new table: load what the SSD holds, then call finish_restore. ----
  uint32_t restore_slab(const SlabFile& file, uint32_t folder, uint32_t slots);
  uint32_t restore_entry(uint32_t slab, uint32_t slot, const Record& record, Life life);
  // The same for RAM, where a slab's number says where it lies.
  void restore_host_slab(uint32_t index, Shape shape);
  void prefetch_bucket(Key key) const { __builtin_prefetch(&bucket(key)); }
  void finish_restore() { rebuild_slots(); }

 private:
  friend class Eraser;
  static constexpr uint32_t kTableByte = 0, kEraserByte = 1, kFirstOwnerByte = 2;
  static constexpr uint32_t kGuestByte = kFirstOwnerByte + kMaxOwners;
  static constexpr uint32_t kHandoverByte = kGuestByte + 1, kBurialByte = kGuestByte + 2;

  // Work in several steps that only one thread on the host may do at a time. False if another is.
  class Duty {
   public:
    Duty(Table& table, uint32_t byte);
    Duty(const Duty&) = delete;
    ~Duty();
    explicit operator bool() const { return held_; }

   private:
    Table& table_;
    const uint32_t byte_;
    bool held_ = false;
  };
  bool take_place(Role role);

  uint32_t& bucket(Key key) const {
    return buckets_[(static_cast<unsigned __int128>(key.low) * bucket_count_) >> 64];
  }
  static uint32_t fingerprint(Key key) { return (key.high | 1) * kDrops; }
  std::atomic<uint32_t>& refusal(Key key) const {
    return header_->refused[key.low % std::size(header_->refused)];
  }
  uint32_t walk(uint32_t id, Key key, uint32_t size_class, uint32_t first_part) const;
  void enter(uint32_t id, const Kind& kind, Key key, uint32_t parent, uint32_t uses);
  void leave(uint32_t id, EntryState next, Departure why);
  // Hides a live page until it is erased.
  void hide(uint32_t id, Departure why);
  // For an entry that holds no page and is on no list.
  void make_free(uint32_t id);
  void await_erasing(uint32_t id);
  void doom(uint32_t id, int64_t rest_ns);
  void push(uint32_t& head, uint32_t id);
  void evict(uint32_t id);
  // One step along a list of entries in `state`: hands the next one to `take` if it is `wanted`.
  // `passed` starts as kNone, and stays valid while others use the list. False at the list's end.
  template <class Wanted, class Take>
  bool sift(uint32_t& head, EntryState state, uint32_t& passed, Wanted wanted, Take take) {
    if (passed != kNone && entries_[passed].state != state) passed = kNone;
    uint32_t& link = passed == kNone ? head : entries_[passed].next;
    const uint32_t id = link;
    if (id == kNone) return false;
    if (wanted(id)) {
      link = entries_[id].next;
      take(id);
    } else {
      passed = id;
    }
    return true;
  }

  // table_lives.cpp
  bool may_expire() const { return rules.ttl_s != 0 || header_->has_ttls != 0; }
  bool has_expired(uint32_t id, uint64_t now_us) const;
  bool fits_keep_share(uint64_t more_pages, uint64_t more_bytes) const;
  // Whether eviction must spare the page.
  bool is_kept(uint32_t id) const {
    return header_->kept_pages != 0 && label(id).keep_until_s != 0 && fits_keep_share(0, 0);
  }
  void count_life(uint32_t id, int sign);
  void recount_lives();
  std::array<uint64_t*, 2> tenant_counters(uint64_t tenant) const;
  uint64_t share_bytes() const { return rules.tenant_share * header_->used_bytes; }
  bool is_over_share(uint64_t tenant) const;
  uint32_t victim_over_share(uint32_t size_class);
  uint32_t& departure_of(Key key) const { return departures_[key.low % departure_count_]; }
  void note_departure(Key key, Departure why);

  // table_declines.cpp
  Decline& decline_of(Key key) const {
    return header_->declines[key.low % std::size(header_->declines)];
  }
  void keep_out(const Policy::Offer& offer, Key key);
  bool awaits_parts(uint32_t id) const;

  // table_slabs.cpp
  bool is_evictable(uint32_t id) const { return entries_[id].pins == 0 && !is_kept(id); }
  uint32_t find_class(Shape shape) const;
  uint32_t make_class(Shape shape);
  uint32_t allocate(const Policy::Offer& offer, std::optional<uint64_t> tenant, bool may_decline);
  uint32_t find_slot(const Policy::Offer& offer, std::optional<uint64_t> tenant, bool may_decline);
  uint32_t grow(uint32_t size_class);
  uint32_t open_slab(uint32_t size_class, uint32_t folder);
  uint32_t activate_slab(const SlabFile& file, uint32_t folder, uint32_t slots, uint64_t bytes);
  uint32_t new_entry(uint32_t slab, uint32_t slot);
  uint32_t age(uint32_t stamp) const { return header_->clock - stamp; }
  void average(double& mean, double sample, uint32_t id) const;
  std::array<uint64_t, kMaxFolders> folder_bytes() const;
  uint64_t folder_room(uint32_t folder, uint64_t folder_bytes) const;
  void slabs_changed();

  // table_handover.cpp
  enum class Offer : uint8_t { kNothing, kLessNeeded, kIdle };  // the later, the sooner it is taken
  struct SlabRequest {
    std::vector<std::pair<uint32_t, Offer>> offers;  // none: only let others in, and try again
    uint32_t reviewer = kNone;                       // the class that could evict instead, if any
    bool even_kept = false;
  };
  void note_admission(uint32_t id);
  // Asks for a slab if that is better than evicting `victim`.
  bool ask_for_slab(uint32_t size_class, uint32_t victim);
  bool ask_among(uint32_t reviewer, bool even_kept, const std::function<Offer(const Slab&)>& offer);
  bool hand_over(Patience patience, const SlabRequest& request);
  uint32_t retire_coldest(Patience patience, const SlabRequest& request);
  bool can_retire(uint32_t index) const;
  // Takes back an entry of a retiring slab that holds no page and is on no list.
  void shed(uint32_t id);

  // table_recovery.cpp
  bool free_next_doomed(uint32_t& passed, uint64_t now);
  uint64_t dead_owners() const;
  void bury_owners(Patience patience);
  void rebuild();
  void rebuild_slabs();
  void rebuild_slots();

  Geometry geometry_;
  LockFile locks_;
  Mapping file_;
  Mapping pin_counts_memory_;
  Header* header_;
  Slab* slabs_;
  Entry* entries_;
  Life* lives_;
  uint32_t* buckets_;
  uint64_t bucket_count_;
  uint32_t* departures_;  // fingerprints of pages that have left, with the Departure in two bits
  uint64_t departure_count_;
  // Two rows of counters, which tenants share by hash. A tenant holds at most the smaller of its
  // two.
  uint64_t* tenant_bytes_;
  uint64_t tenant_columns_;
  std::unique_ptr<Policy> policy_;
  uint32_t owner_ = kNone;

  std::mutex mutex_;
  bool was_locked_ = false;
  bool may_ask_ = false;
  std::optional<SlabRequest> request_;
  Drop why_not_ = Drop::kNoRoom;
  std::atomic<bool> on_duty_[2] = {};
  std::atomic<bool> has_eraser_{false};
  std::atomic<bool> timed_out_{false};
  std::mutex pins_mutex_;
  uint32_t* pin_counts_;  // this process's pins behind its one bit
};

}  // namespace ucm
