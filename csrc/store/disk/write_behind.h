// Copies pages from RAM to SSD after their offload has been acknowledged.
#pragma once

#include <deque>

#include "store/disk/disk.h"
#include "store/disk/held_pages.h"
#include "store/host/pages.h"

namespace ucm {

class WriteBehind : public std::enable_shared_from_this<WriteBehind> {
 public:
  WriteBehind(std::shared_ptr<HostTier> host, std::shared_ptr<DiskTier> disk);

  // Makes sure that the pages are on SSD. The pins keep them in RAM until then, from the first page
  // on and as far as half of the tier allows; an unpinned page is written if it is still there.
  // With `used`, the SSD tier's policy hears of a hit.
  void push(Pins pins, bool used);
  // Gives up what has not been started, if writes are off.
  void drop_queued(bool even_if_on);
  // Pages queued or being written.
  uint64_t backlog() const { return new_pages_ + used_pages_; }
  // Whether pages of this size would overrun the pinned share, though a short wait would avoid it.
  bool worth_waiting_for(uint64_t bytes) const;
  bool holds_pins() const { return new_pages_ > unpinned_pages_; }

 private:
  static constexpr size_t kThreads = 4;
  static constexpr uint64_t kMaxBacklog = 1 << 18;
  struct Batch {
    Pins pins;
    bool used;
    size_t next = 0;
  };
  struct Item {
    Kind kind;
    Record record;
    Label label;
    uint32_t pinned_id;
    bool used;
  };

  void pin_what_fits(Pins& pins);
  std::optional<Item> pop();
  void run();
  void store(Item& item, std::unique_lock<std::mutex>& turn);
  void yield_to_reads();
  void finish(const Item& item);

  std::shared_ptr<HostTier> host_;
  std::shared_ptr<DiskTier> disk_;
  std::mutex queue_mutex_;
  std::deque<Batch> queue_;
  HeldPages held_;
  size_t running_ = 0;
  std::mutex turn_mutex_;  // slots are claimed in queue order, so a head is there before its tail
  // What is queued or being written. Only new pages are ever pinned.
  std::atomic<uint64_t> new_pages_{0}, new_bytes_{0}, unpinned_pages_{0}, used_pages_{0};
  std::atomic<int64_t> write_ns_{kMillisecond};
  Workers writers_{"ucm-write", kThreads};
};

}  // namespace ucm
