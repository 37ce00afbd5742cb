// One process's attachment to the index of a tier, which every process on the host shares: the
// file, its lock and the pins. What the lock guards is in `index`, `slabs` and `retention`.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "store/index/index.h"
#include "store/os/files.h"

namespace ucm {

struct Counters {
  std::atomic<uint64_t> evictions{0}, errors{0}, corrupt{0}, dropped_writes{0}, lock_timeouts{0};
  std::atomic<uint64_t> read_bytes{0}, written_bytes{0}, yields{0};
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

// It is a base of Table so that it is mapped before the views are made.
struct IndexFile {
  IndexFile(int folder, const std::string& name);
  const IndexOffsets offsets;
  const Mapping mapping;
};

class Table : IndexFile, public IndexView {
 public:
  static uint64_t file_bytes(const Geometry& geometry) { return IndexOffsets(geometry).end; }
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
    explicit Lock(Table& table, Patience patience = {}) : table_(table), patience_(patience) {
      take();
    }
    Lock(const Lock&) = delete;
    ~Lock() { let_go(); }
    explicit operator bool() const { return held_; }
    // Work that grows with the table or with a request asks this before each step. It lets others
    // in every half millisecond, so an entry that is not pinned may have changed afterwards. False
    // if the lock is not held.
    bool goes_on(size_t steps = 1) {
      constexpr size_t kStepsUnwatched = 32;
      if (held_ && (steps_ += steps) >= kStepsUnwatched) let_others_in();
      return held_;
    }
    // Looks the pages up a run at a time. `visit` gets the position of a run, and its entries.
    template <class Visit>
    void find_in_runs(const Kind& kind, std::span<const Key> keys, Visit visit) {
      uint32_t ids[512];
      for (size_t at = 0; at < keys.size(); at += std::size(ids)) {
        const size_t count = std::min(std::size(ids), keys.size() - at);
        if (!goes_on(count)) return;
        table_.index.find_all(kind, keys.subspan(at, count), ids);
        visit(at, std::span(ids, count));
      }
    }
    // The same, with the position and entry of each page that has one.
    template <class Visit>
    void find_each(const Kind& kind, std::span<const Key> keys, Visit visit) {
      find_in_runs(kind, keys, [&](size_t at, std::span<uint32_t> ids) {
        for (size_t i = 0; i < ids.size(); ++i) {
          if (ids[i] != kNone) visit(at + i, ids[i]);
        }
      });
    }

   private:
    void take();
    void let_go();
    void let_others_in();

    Table& table_;
    const Patience patience_;
    bool held_ = false;
    size_t steps_ = 0;
    int64_t until_ns_ = 0;
  };
  static constexpr int64_t kPatient = 30'000 * kMillisecond;
  // Calls `step` with the lock until it returns false. Throws if the lock stays taken.
  void in_steps(Patience patience, const std::function<bool()>& step);
  // Likewise, just once, and for each entry that has ever been used.
  void locked(Patience patience, const std::function<void()>& work);
  void for_each_entry(Patience patience, const std::function<void(uint32_t)>& visit);
  // Frees what dead processes held, and discarded slots that nothing can write to any more.
  void maintain(Patience patience = {});

  // Work in several steps that only one thread on the host may do at a time. False if another is.
  class Duty {
   public:
    enum Job : uint8_t { kErasing, kHandover, kBurial };
    Duty(Table& table, Job job);
    Duty(const Duty&) = delete;
    ~Duty() { end(); }
    explicit operator bool() const { return held_; }
    void end();

   private:
    Table& table_;
    const Job job_;
    bool held_ = false;
  };

  // ---- With the lock. kNone in a span of ids is skipped. ----
  void pin(std::span<const uint32_t> ids);
  // The wanted parts that nobody has filled or is filling. The entry must be pinned.
  uint64_t claim(uint32_t id, uint64_t parts);
  // The same, without claiming them.
  uint64_t unfilled(uint32_t id, uint64_t parts) const;

  // ---- Without the lock. ----
  void pin_again(uint32_t id);
  void unpin(std::span<const uint32_t> ids);
  // Ends a claim on `parts`, of which `sound` became whole.
  void settle(uint32_t id, uint64_t parts, uint64_t sound);
  uint32_t owner() const { return owner_; }
  // False for a guest, and in a forked child.
  bool is_owner() const { return owner_ != kNone && locks_.is_open(); }
  // While the returned descriptor is open in any process, this owner does not count as dead.
  int share_ownership();
  Load& load() const { return header.loads[owner_]; }
  // The sum over all owners.
  uint64_t total(std::atomic<uint64_t> Load::* field) const;
  void count_dropped(Drop why, uint64_t pages);

 private:
  bool take_place(Role role);
  uint64_t dead_owners() const;
  void bury_owners(Patience patience);
  void rebuild();

  LockFile locks_;
  uint32_t owner_ = kNone;
  std::mutex mutex_;
  bool was_locked_ = false;
  std::atomic<bool> timed_out_{false}, on_duty_[3] = {};
  std::mutex pins_mutex_;
  const Mapping pin_memory_{-1, geometry.entries * sizeof(uint32_t)};
  // This process's pins behind its one bit.
  uint32_t* const pin_counts_ = reinterpret_cast<uint32_t*>(pin_memory_.data());

 public:
  Counters counters;
  Slabs slabs{*this};
  Retention retention{*this};
  Index index{*this, slabs, retention, pin_counts_};
};

}  // namespace ucm
