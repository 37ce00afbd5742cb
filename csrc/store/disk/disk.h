// The SSD tier: whole pages in slab files, indexed in shared memory while anyone has it open.
//
// Nothing read from it is trusted: each part carries its key and checksum. A file stays open only
// while it is being accessed, so one that is deleted or replaced is noticed at once.
#pragma once

#include <set>

#include "store/disk/survey.h"
#include "store/index/eraser.h"
#include "store/os/read_queue.h"

namespace ucm {

// How a read of a prefix into RAM stands or has ended, from these threads to the log.
// Of several outcomes, the lowest counts. Only Python sets the first four.
enum class Outcome : uint8_t {
  kGivenUp,
  kTimeout,
  kPending,
  kSlower,     // reading would take longer than recomputing
  kIoError,    // a page could not be read
  kCorrupt,    // a page failed its checksum, or its file is missing
  kAbandoned,  // another request was reading a page, and gave up or died
  kEvicted,    // a page left its tier before it was read
  kNoRoom,     // RAM had no room for a page
  kWhole,
};

// These return 0 or an errno. A null record erases the slot's.
int write_record(int folder, const SlabFile& file, uint32_t slot, const Record* record);
int delete_slab(int folder, const SlabFile& file);

class DiskTier final : public IndexedTier, public std::enable_shared_from_this<DiskTier> {
  class Watched;

 public:
  DiskTier(int index_folder, const std::string& index_name, const std::vector<int>& folders,
           bool direct, Role role = Role::kOwner);

  // Fills a new index. False if the files exceed the cap, so that an Eraser must resize the tier.
  bool restore(Survey& survey);

  // A pinned slot. A claimed one is waiting to be written.
  struct Slot {
    struct Unpin {
      uint32_t id;
      void operator()(Table* table) const { table->unpin({&id, 1}); }
    };
    explicit operator bool() const { return pin != nullptr; }
    std::unique_ptr<Table, Unpin> pin{nullptr, {kNone}};
    uint32_t id = kNone;
    bool claimed = false;
    Label label{};
    bool is_stale = false;  // its record or label on SSD is behind the index
    bool has_new_label = false;
  };

  // Sets kDisk where `tiers` says kAbsent and the page is here.
  void locate(const Kind& kind, std::span<const Key> keys, Tier* tiers);
  // The life of each page that can be read, and an empty one for the others.
  std::vector<Life> lives(const Kind& kind, std::span<const Key> keys);
  // Reads `count` parts from `first` into a slot in RAM.
  struct Read : iocb {
    Read(const Kind& of, Key page, uint32_t from, uint32_t parts, std::byte* into)
        : kind(of), key(page), first(from), count(parts), to(into) {}
    Kind kind;
    Key key;
    uint32_t first, count;
    std::byte* to;
    Slot slot;
    uint64_t offset = 0;  // of the slot in its file
    uint64_t arrived_bytes = 0;
    std::shared_ptr<Fd> file;
    std::shared_ptr<Watched> watched;
    // Where in the slot the bytes begin that have not arrived, and how many they are.
    std::pair<uint64_t, uint64_t> rest() const {
      const uint64_t stride = kind.shape.stride();
      return {first * stride + arrived_bytes, count * stride - arrived_bytes};
    }
  };
  // Returns nothing if the read is now in `queue`. Otherwise it has made it. `earlier` is another
  // read in that queue, or null.
  std::optional<Outcome> start_read(Read& read, ReadQueue* queue, const Read* earlier);
  // False if no piece is left, or if the queue refuses it.
  bool queue_next_piece(Read& read, ReadQueue& queue);
  // Checks the parts, and drops the page if it is bad.
  Outcome finish_read(Read& read);

  // Finds the page's slot, and counts a hit if `used`. If there is none, `may_write` claims one.
  // It waits for the index's lock for as long as writes are on.
  Slot claim(const Kind& kind, Record& record, const Label& wished, bool used, bool may_write);
  void write(const Slot& slot, Record record, const std::byte* data);
  void abandon(const Slot& slot);
  // Counts pages that will not be written, and refuses those that follow `last` in its prefix.
  void give_up(Key last, uint64_t pages, Drop why);
  // Stores when a page was last hit, so that eviction knows it after a restart.
  void refresh(const Slot& slot, Record record);
  // Writes the labels that the index has for these pages. It counts as no use of them.
  void store_labels(const Kind& kind, std::span<const Key> keys);

  int zero_slots(uint32_t slab, uint32_t begin, uint32_t end) override;
  int copy_slot(uint32_t slab, uint32_t slot, const Label& label, uint32_t to) override;
  int delete_released_slabs() override {
    return delete_dead_slabs() ? 0 : last_error ? last_error.load() : EIO;
  }
  // Takes a page out of the index. The caller erases its record.
  void drop(const Kind& kind, Key key);

  // Health, for this process. Errors switch the tier off; only `resume` switches it on. The index
  // notes both at once, so the host's outage lasts from the first error to the last `resume`.
  void switch_off(int error, bool reads_too);
  // Writes, reads back and deletes a file in each folder. Returns 0 or an errno. It is EBUSY while
  // an access from before the last error is under way, since that one may still fail.
  int probe();
  void resume();
  // Switches the tier off for good, and takes no more part in an outage.
  void stop();
  int64_t oldest_io_ns();
  bool direct() const { return direct_; }

  std::atomic<bool> reads_on{true}, writes_on{true};
  std::atomic<bool> began_outage{false};  // no other process was off when this one went off
  std::atomic<int> last_error{0};

 private:
  template <class Visit>
  void for_each_readable(const Kind& kind, std::span<const Key> keys, Visit visit);
  Slot pin(uint32_t id);
  void discard(const Slot& slot);
  bool spend_budget(uint64_t bytes, uint32_t uses);
  template <class Io>
  int with_data_file(int folder, const std::string& name, int flags, Io io);
  int put_record(uint32_t id, const Record* record);
  int put_label(uint32_t id, Key key, const Label& label);
  void catch_up_label(uint32_t id, Key key, Label written);
  int write_slot(const Slot& claimed, const Record& record, const std::byte* data,
                 Watched& watched);
  void forget(const Slot& slot);
  bool delete_dead_slabs(Patience patience = {});

  std::vector<Fd> folders_;
  std::atomic<bool> direct_;
  std::atomic<int> read_errors_in_a_row_{0};
  std::mutex io_mutex_;  // also for switching off and on
  int64_t failed_ns_ = 0;
  std::multiset<int64_t> io_started_ns_;
};

}  // namespace ucm
