#include "store/disk/staging.h"

#include <condition_variable>

namespace ucm {

// Shared with the reading threads, which may outlive the request. Each read owns a pin and a claim.
struct Staging::Job {
  struct Read {
    Key key;
    bool has_life;  // a page is never read without the label that it has on the SSD
    uint32_t id, first, count;
  };

  Job(std::shared_ptr<HostTier> host_tier, std::shared_ptr<DiskTier> disk_tier, Pages pages)
      : host(std::move(host_tier)),
        disk(std::move(disk_tier)),
        kind(pages.shelf.kind),
        reservation(host, std::move(pages), Tier::kDisk) {}

  const std::shared_ptr<HostTier> host;
  const std::shared_ptr<DiskTier> disk;
  const Kind kind;

  // `plan` fills these under the mutex, unless the job is cancelled first.
  std::mutex mutex;
  bool planned = false;
  Reservation reservation;
  std::vector<Read> reads;
  std::unique_ptr<std::atomic<bool>[]> ended;

  std::atomic<size_t> next{0};
  std::atomic<size_t> outstanding{1};  // the reads, and planning until it has ended
  std::atomic<Outcome> outcome{Outcome::kWhole};
  std::atomic<int64_t> ended_ns{0};
  std::condition_variable finished;

  void note(Outcome reason) {
    // A bad part drops its page, whose other parts are then gone: keep the more telling reason.
    Outcome known = outcome;
    while (reason < known && !outcome.compare_exchange_weak(known, reason)) {
    }
  }

  // Returns which pages the SSD has. The request's tenant stands in only where none is known.
  std::vector<bool> inherit_lives() {
    const Pages& pages = reservation.pins.pages;
    reservation.inherited_us = wall_us();
    reservation.inherited =
        disk ? disk->lives(kind, pages.keys) : std::vector<Life>(pages.keys.size());
    std::vector<bool> is_on_disk;
    for (Life& life : reservation.inherited) {
      is_on_disk.push_back(life.used_us != 0);
      if (life.used_us == 0) life.used_us = reservation.inherited_us;
      if (life.label.tenant == 0) life.label.tenant = pages.label.tenant;
    }
    return is_on_disk;
  }

  // Claims slots for what RAM lacks. Returns the number of reads.
  size_t plan(size_t threads) {
    std::lock_guard guard(mutex);
    if (std::exchange(planned, true)) return 0;
    const std::vector<bool> is_on_disk = inherit_lives();
    if (!reservation.extend()) note(Outcome::kNoRoom);
    const uint64_t stride = kind.shape.stride();
    uint64_t parts_left = 0;
    for (const uint64_t parts : reservation.claims) parts_left += std::popcount(parts);
    if (disk) disk->table.load().awaited += parts_left * stride;
    const Pins& pins = reservation.pins;
    for (size_t page = 0; page < reservation.held; ++page) {
      for (uint64_t parts = std::exchange(reservation.claims[page], 0); parts != 0;) {
        const uint32_t first = std::countr_zero(parts);
        // Reads of about 4 MiB are efficient, and still let the first pages arrive first. The last
        // ones are smaller, because the disk is idle while they are checksummed.
        const uint64_t bytes =
            std::clamp<uint64_t>(parts_left * stride / threads, 1 << 20, 9 << 19);
        const uint32_t count =
            std::clamp<uint32_t>(bytes / stride, 1, std::countr_one(parts >> first));
        parts_left -= count;
        parts &= ~bit_run(first, count);
        host->table.pin_again(pins.ids[page]);
        reads.push_back({pins.pages.keys[page], is_on_disk[page], pins.ids[page], first, count});
      }
    }
    ended = std::make_unique<std::atomic<bool>[]>(reads.size());
    if ((outstanding = reads.size()) == 0) finished.notify_all();
    return reads.size();
  }

  void end(size_t index, bool sound) {
    const Read& read = reads[index];
    const uint64_t parts = bit_run(read.first, read.count);
    host->table.settle(read.id, parts, sound ? parts : 0);
    if (disk) disk->table.load().awaited -= read.count * kind.shape.stride();
    ended[index] = true;
  }

  void run() {
    for (size_t index; (index = next++) < reads.size();) {
      const Read& read = reads[index];
      Outcome result = disk ? Outcome::kEvicted : Outcome::kIoError;
      if (read.has_life)
        result = disk->read(kind, read.key, read.first, read.count, host->slot(read.id));
      note(result);
      end(index, result == Outcome::kWhole);
      discard_empty(host->table, {&read.id, 1});
      host->table.unpin({&read.id, 1});
      ended_ns = now_ns();
      if (--outstanding > 0) continue;
      std::lock_guard guard(mutex);
      finished.notify_all();
    }
  }
};

Staging::Staging(std::shared_ptr<HostTier> host, std::shared_ptr<DiskTier> disk,
                 std::shared_ptr<Workers> readers, Pages pages)
    : job_(std::make_shared<Job>(std::move(host), std::move(disk), std::move(pages))) {
  const auto start = [job = job_, readers] {
    const size_t reads = job->plan(readers->threads());
    for (size_t i = 1; i < std::min(reads, readers->threads()); ++i) {
      readers->submit([job] { job->run(); });
    }
    if (reads > 0) job->run();
  };
  if (readers->submit(start)) return;
  job_->note(Outcome::kIoError);
  cancel(false);
}

bool Staging::done() {
  if (released_) return true;
  if (job_->outstanding > 0) return false;
  const Reservation& reservation = job_->reservation;
  const uint64_t parts = reservation.pins.pages.shelf.parts();
  for (; ready_ < reservation.held; ++ready_) {
    const Entry& entry = job_->host->table.entry(reservation.pins.ids[ready_]);
    const uint64_t claimed = entry.claimed;
    const uint64_t missing = parts & ~entry.ready;
    if (entry.state == EntryState::kLive && missing == 0) continue;
    if (entry.state == EntryState::kLive && (missing & ~claimed) == 0) return false;
    // Unless this job's own read failed, whoever was filling the page gave up or died.
    if (job_->outcome >= Outcome::kNoRoom) job_->note(Outcome::kAbandoned);
    break;
  }
  return true;
}

bool Staging::await_reads(int64_t timeout_ns) {
  std::unique_lock lock(job_->mutex);
  if (job_->outstanding == 0) return false;
  job_->finished.wait_for(lock, std::chrono::nanoseconds(timeout_ns),
                          [&] { return job_->outstanding == 0; });
  return true;
}

Outcome Staging::outcome() const { return job_->outcome; }

int64_t Staging::ended_ns() const { return job_->ended_ns; }

void Staging::cancel(bool stalled) {
  if (std::lock_guard guard(job_->mutex); !std::exchange(job_->planned, true))
    job_->outstanding = 0;
  Table& table = job_->host->table;
  const size_t count = job_->reads.size();
  const size_t started = std::min(job_->next.exchange(count), count);
  std::vector<uint32_t> ids;
  for (size_t index = started; index < count; ++index) {
    job_->end(index, false);
    ids.push_back(job_->reads[index].id);
  }
  discard_empty(table, ids);
  table.unpin(ids);
  job_->outstanding -= ids.size();
  if (!stalled || released_ || job_->outstanding == 0) return;
  const Table::Lock lock(table);
  for (size_t index = 0; lock && index < started; ++index) {
    if (!job_->ended[index]) table.index.discard(job_->reads[index].id);
  }
}

void Staging::release() {
  if (std::exchange(released_, true)) return;
  cancel(false);
  job_->reservation.abort();
}

}  // namespace ucm
