// Brings pages from SSD into RAM for one request, and pins them there.
#pragma once

#include "store/disk/disk.h"
#include "store/host/pages.h"

namespace ucm {

class Staging {
 public:
  class Readers;
  // The threads that serve all jobs of a process, with up to `at_once` reads under way.
  static std::shared_ptr<Readers> make_readers(size_t at_once);

  // Only wakes a reading thread. That thread also makes the room, since evicting takes time.
  Staging(std::shared_ptr<HostTier> host, std::shared_ptr<DiskTier> disk,
          std::shared_ptr<Readers> readers, Pages pages, bool from_back = false);
  Staging(const Staging&) = delete;
  ~Staging() { release(); }

  // True once this job's reads have ended, and so have those of others on the same pages.
  bool done();
  // Sleeps until this job's own reads have ended. False if they had already.
  bool await_reads(int64_t timeout_ns);
  Outcome outcome() const;
  // When the latest of this job's own reads ended, on the monotonic clock, or 0.
  int64_t ended_ns() const;
  // Stops reading the first `pages`. Slots with a read under way stay owned until it returns;
  // `stalled` also hides them, so that the recomputed pages can be stored elsewhere.
  void cancel(bool stalled, size_t pages);
  void release();

 private:
  struct Job;
  std::shared_ptr<Job> job_;
  size_t ready_ = 0;  // leading pages known to be whole, or cancelled
  bool released_ = false;
};

}  // namespace ucm
