// One process's handle on the local tiers. The SSD tier may come and go while it is open.
#pragma once

#include "store/disk/staging.h"
#include "store/disk/write_behind.h"

namespace ucm {

// The place where a prefix goes on with pages that the tiers lack.
struct Gap {
  bool is_indexed = false;                      // the first of them has an entry after all
  Departure departure = Departure::kDiscarded;  // of the first of which anything is remembered
  // If neither is so, and exactly one stored page follows their parent: the pages of that branch.
  uint32_t abandoned = 0;
};

class LocalTiers {
 public:
  LocalTiers(std::shared_ptr<HostTier> host, size_t io_threads);

  // Null detaches. Writes queued for the old tier are given up.
  void set_disk(std::shared_ptr<DiskTier> disk);

  // The index of the RAM or the SSD tier. Null while that tier is absent or its reads are off.
  std::shared_ptr<Table> readable_table(Tier tier);

  // The nearest tier that has each page. A page on its way into RAM from SSD counts as kDisk.
  std::vector<Tier> locate(const Pages& pages);
  // While write-behind pins the room that is needed, waits for it for up to `wait_ns`.
  Reservation reserve(Pages pages, Tier origin, int64_t wait_ns);
  // Queues what a published reservation holds for the SSD. Its own pins stay.
  void write_behind(const Reservation& reservation);
  void mark_used(Pins& pins);
  // Gives the pages' label, and so their time to be kept, to those of them that a tier holds.
  void relabel(Pages pages);
  // Stops keeping those of the label's tenant that are kept for no longer than the label says.
  void unkeep(const Pages& pages);
  // Whether a tier holds any of the pages for another tenant than the label's, or cannot tell.
  bool has_strangers(const Pages& pages);
  Gap gap(const Pages& pages);
  // The second until which every one of the pages is kept in some tier.
  uint32_t kept_until_s(const Pages& pages);
  std::unique_ptr<Staging> stage(Pages pages, bool from_back = false);

  // Waits for write-behind. False if some is left at the timeout.
  bool flush(int64_t timeout_ns);
  // Does nothing while writes are on.
  void drop_queued_writes();

  const std::shared_ptr<HostTier> host;
  // Pages reach the lower tiers through RAM, so RAM may decline them only if there is none.
  bool is_only_tier = false;

 private:
  struct Disk {
    std::shared_ptr<DiskTier> tier;
    std::shared_ptr<WriteBehind> writes;
  };
  Disk disk();

  std::mutex disk_mutex_;
  Disk disk_;
  std::shared_ptr<Staging::Readers> readers_;
  Workers labeller_{"ucm-label", 1};
};

}  // namespace ucm
