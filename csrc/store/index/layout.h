// The index file of a tier, in shared memory:
//   | Header | Slab x slabs | Entry x entries | Life x entries | hash buckets | departures |
//   | child hints | bytes by tenant | eviction policy |
//
// Entries, lives, slabs and class shapes are the primary data. A `state` is stored last, so a crash
// never leaves one half written. Lists, buckets and counts are derived from them, and are rebuilt
// when a process dies with `dirty` set.
#pragma once

#include <atomic>

#include "policy/policy.h"
#include "store/format.h"

namespace ucm {

constexpr uint32_t kMaxOwners = 64;
constexpr uint32_t kMaxFolders = 16;
constexpr uint32_t kBudgetHours = 25;
constexpr uint32_t kLeavers = 4096;

enum class Tier : uint8_t { kAbsent, kHost, kDisk, kRemote };

// Fixed when the file is made.
struct Geometry {
  uint64_t capacity_bytes = 0;  // the user's cap
  uint64_t data_bytes = 0;      // what slabs may take of it
  uint64_t slab_bytes = 0;      // RAM: exact; SSD: the size of new files
  uint64_t boot = 0;            // the boot id: an index from an earlier boot is not trusted
  uint64_t daily_write_bytes = 0;
  uint32_t entries = 0;
  uint32_t slabs = 0;
  uint32_t slabs_per_chunk = 0;  // RAM only
  uint32_t folders = 0;          // SSD only: how many there are
};

enum class EntryState : uint8_t {
  kUnused,  // has no slot
  kFree,    // has an empty slot
  kLive,
  kDoomed,   // no longer found; the slot is free once unpinned and rested
  kErasing,  // likewise, but it is on no list, and is free only once an Eraser has zeroed it
};

// Why a page left a tier.
enum class Departure : uint8_t { kDiscarded, kEvicted, kExpired, kCleared };

// Why a page that was offered to a tier was not written to it.
enum class Drop : uint8_t {
  kNoRoom,    // everything that it could have replaced was pinned or kept
  kDeclined,  // the tier preferred what it holds
  kLocked,    // a stopped process had the index locked
  kTooSlow,   // it left RAM before its turn came, or the queue was full
  kBudget,    // the day's writes are spent
  kTierOff,   // the tier failed, or the process stopped first
  kKilled,    // the process that had queued it died
  kCleared,   // a clear forbids it, or it was cleared or expired in RAM first
};
constexpr uint32_t kDrops = 8;

struct Entry {
  Key key;
  std::atomic<uint64_t> pins;     // a bit per owner
  std::atomic<uint64_t> ready;    // a bit per part that is whole
  std::atomic<uint64_t> claimed;  // a bit per part that a pinning owner is filling
  uint32_t next;                  // in a bucket or a list
  uint32_t slot;
  uint32_t space;
  uint32_t stamp;  // the table's clock at the last use
  uint16_t slab;
  uint16_t first_part;
  std::atomic<EntryState> state;
  uint8_t size_class;
  Tier origin;   // where it was staged from, until it is used or unpinned
  bool counted;  // staging has already told the policy of the coming use

  // A device may go on writing for a moment after the process that asked it to has died.
  static constexpr int64_t kRestNs = 2'000 * kMillisecond;
  // A page that is no longer found needs no key, so that holds the time at which its rest ends.
  void rest_until(uint64_t time_ns) { key.low = time_ns; }
  bool holds_slot() const { return state >= EntryState::kLive && state <= EntryState::kErasing; }
  // Whether something may still read or write the slot of a page that is no longer found. A time
  // beyond the longest rest comes from another time namespace or a torn write.
  bool is_held(uint64_t now) const { return pins != 0 || key.low - now - 1 < kRestNs; }
};
static_assert(sizeof(Entry) == 64);

// Apart from Entry, so that a lookup without a TTL reads one cache line a page.
struct Life {
  Label label;
  uint64_t used_us = 0;  // wall-clock time of the last write or hit; 0 once the slot is all zeros
};

// The pages that a clear is about.
struct Selection {
  static constexpr uint64_t kAny = ~0ull;
  uint64_t space = kAny;
  uint64_t tenant = kAny;
  uint64_t used_before_us = kAny;
  bool has_space(uint32_t tag) const { return space == kAny || space == tag; }
  bool has_tenant(uint64_t digest) const { return tenant == kAny || tenant == digest; }
};

// Requests that arrived before `until_us` may not store the selected pages. While the clear is
// running, that is Selection::kAny.
struct Bar {
  Selection selection;
  uint64_t until_us;
};

enum class SlabState : uint8_t {
  kFree,
  kActive,
  kDead,  // SSD only: holds nothing, but its file may still take room
};

struct Slab {
  SlabFile file;  // RAM uses only the shape
  uint64_t bytes;
  uint32_t slots;
  uint32_t carved;  // slots that have been given an entry
  uint32_t taken;   // entries that are not free
  uint32_t erasing;
  uint32_t shed;   // carved slots whose entries a retiring slab has given back
  uint32_t stamp;  // the newest stamp among its entries
  uint8_t size_class;
  uint8_t folder;
  std::atomic<SlabState> state;
  uint8_t is_retiring;  // it takes no new page, and is released when all its slots are shed
  uint8_t has_residue;  // bytes of earlier pages may lie beyond the carved slots

  bool is_leaving() const { return state == SlabState::kActive && is_retiring; }
};

struct SizeClass {
  Shape shape;
  uint32_t slabs;
  uint32_t free_head;
  uint32_t next_folder;
  uint32_t open[kMaxFolders];    // the slab last carved from
  uint32_t evictions_to_review;  // until it next considers taking a slab
  uint64_t admitted_bytes;       // of its recent new pages
  uint64_t regretted_bytes;      // of those among them that it had evicted before
  double hit_age;                // how long its pages have been unused when they are hit
  double eviction_age;           // how long its victims have been unused, by the table's clock
  bool cannot_grow;
};

// What one owner has under way.
struct alignas(32) Load {
  std::atomic<uint64_t> pinned_pages;
  std::atomic<uint64_t> held_bytes;    // RAM only: what its queued writes keep from eviction
  std::atomic<uint64_t> queued_pages;  // SSD only: new pages that it has yet to write
  std::atomic<uint64_t> awaited;       // SSD: the bytes that its requests wait for. RAM: a Charged
};

// What one owner has charged to the PinBudget.
struct Charged {
  uint32_t group;
  uint32_t blocks;  // of kAlignment bytes
};

// The first page that the policy kept out of a prefix.
struct Decline {
  uint64_t key_hash;
  uint64_t at_us;
};

struct Header {
  uint64_t magic;
  uint64_t version;
  Geometry geometry;
  uint64_t checksum;  // of the above

  std::atomic<uint32_t> dirty;
  uint32_t clock;
  uint32_t entries_touched;
  uint32_t unused_head;
  uint32_t doomed_head;
  uint32_t dead_slabs;
  uint32_t crowded_folder;  // holds more than its share since a folder was added, or kNone
  std::atomic<uint64_t> pages;
  std::atomic<uint64_t> used_bytes;
  std::atomic<uint64_t> owners;
  Load loads[kMaxOwners];
  std::atomic<uint64_t> dropped[kDrops];
  std::atomic<uint64_t> unreported[kDrops];  // of those, the ones that nobody has warned of
  uint64_t admitted_bytes;                   // since the classes' counts were last halved
  SizeClass classes[Policy::kClasses];
  std::atomic<uint32_t> refused[1024];  // fingerprints of lately dropped pages, with the Drop
  Decline declines[256];

  // A ring of the entries whose pages left last. A Watch that falls behind it checks all entries.
  std::atomic<uint64_t> leaver_count;
  uint32_t leavers[kLeavers];

  uint64_t tenant_seed;  // secret from clients, so that none can aim at another's counters
  std::atomic<uint64_t> kept_pages, kept_bytes;
  uint32_t has_ttls;  // some label has a TTL
  std::atomic<uint32_t> erasing;
  uint32_t erase_cursor;
  uint32_t scrubbed_slab;  // an Eraser is zeroing its uncarved room, or kNone
  std::atomic<int64_t> next_sweep_ns;
  Bar bars[16];
  uint32_t next_bar;
  uint64_t forgotten_bars_until_us;
  uint64_t all_bars_until_us;

  std::atomic<uint64_t> capacity_bytes, data_bytes, slab_bytes;  // the geometry's, until a resize

  // SSD only.
  std::atomic<uint64_t> sick_owners;
  uint64_t folder_limits[kMaxFolders];  // what each folder's file system has room for; 0 if unknown
  std::atomic<int64_t> last_read_ns;
  std::atomic<int64_t> next_write_ns;
  uint64_t budget_hour[kBudgetHours];
  uint64_t budget_spent[kBudgetHours];
};
// A change of these needs a new kIndexVersion, and an upgrade.
static_assert(sizeof(Header) == 36288 && sizeof(Slab) == 56 && sizeof(Life) == 24);

}  // namespace ucm
