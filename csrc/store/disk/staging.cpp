#include "store/disk/staging.h"

#include <condition_variable>
#include <deque>
#include <list>

namespace ucm {

// Shared with the reading threads, which may outlive the request. Each read owns a pin and a claim.
struct Staging::Job {
  struct Read {
    Key key;
    bool has_life;  // a page is never read without the label that it has on the SSD
    uint32_t page, id, first, count;
  };
  enum Phase : uint8_t { kQueued, kTaken, kEnded };

  Job(std::shared_ptr<HostTier> host_tier, std::shared_ptr<DiskTier> disk_tier, Pages pages)
      : host(std::move(host_tier)),
        disk(std::move(disk_tier)),
        kind(pages.shelf.kind),
        reservation(host, std::move(pages), Tier::kDisk) {}

  const std::shared_ptr<HostTier> host;
  const std::shared_ptr<DiskTier> disk;
  const Kind kind;

  // While `is_planning`, the reservation is the planning thread's. The mutex is then free, since
  // making room for a long prefix takes long, and whoever cancels must not wait for that.
  std::mutex mutex;
  bool planned = false, is_planning = false, is_released = false;
  Reservation reservation;
  std::vector<Read> reads;
  std::unique_ptr<std::atomic<Phase>[]> phases;
  size_t cancelled = 0;  // how many leading pages are no longer wanted

  size_t next = 0;                     // under the readers' mutex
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
  size_t plan(size_t at_once, bool from_back) {
    std::unique_lock lock(mutex);
    if (std::exchange(planned, true)) return 0;
    is_planning = true;
    lock.unlock();
    std::vector<Read> made;
    const std::vector<bool> is_on_disk = inherit_lives();
    if (!reservation.extend()) note(Outcome::kNoRoom);
    const uint64_t stride = kind.shape.stride();
    uint64_t parts_left = 0;
    for (const uint64_t parts : reservation.claims) parts_left += std::popcount(parts);
    if (disk) disk->table.load().awaited += parts_left * stride;
    const Pins& pins = reservation.pins;
    for (uint32_t turn = 0; turn < reservation.held; ++turn) {
      const uint32_t page = from_back ? reservation.held - 1 - turn : turn;
      for (uint64_t parts = std::exchange(reservation.claims[page], 0); parts != 0;) {
        const uint32_t first = std::countr_zero(parts);
        // Reads of about 4 MiB are efficient, and still let the first pages arrive first. The last
        // ones are smaller, because the disk is idle while they are checksummed.
        const uint64_t bytes =
            std::clamp<uint64_t>(parts_left * stride / at_once, 1 << 20, 9 << 19);
        const uint32_t count =
            std::clamp<uint32_t>(bytes / stride, 1, std::countr_one(parts >> first));
        parts_left -= count;
        parts &= ~bit_run(first, count);
        host->table.pin_again(pins.ids[page]);
        made.push_back(
            {pins.pages.keys[page], is_on_disk[page], page, pins.ids[page], first, count});
      }
    }
    lock.lock();
    is_planning = false;
    reads = std::move(made);
    phases = std::make_unique<std::atomic<Phase>[]>(reads.size());
    outstanding = reads.size();
    drop_cancelled();
    if (is_released) reservation.abort();
    return reads.size();
  }

  // Each read is taken once, to be made or to be dropped.
  bool try_take(size_t index) {
    Phase queued = kQueued;
    return phases[index].compare_exchange_strong(queued, kTaken);
  }

  // The caller holds the mutex.
  void drop_cancelled() {
    std::vector<uint32_t> ids;
    for (size_t index = 0; index < reads.size(); ++index) {
      if (reads[index].page >= cancelled || !try_take(index)) continue;
      end(index, false);
      ids.push_back(reads[index].id);
    }
    discard_empty(host->table, ids);
    host->table.unpin(ids);
    if ((outstanding -= ids.size()) == 0) finished.notify_all();
  }

  void end(size_t index, bool sound) {
    const Read& read = reads[index];
    const uint64_t parts = bit_run(read.first, read.count);
    host->table.settle(read.id, parts, sound ? parts : 0);
    if (disk) disk->table.load().awaited -= read.count * kind.shape.stride();
    phases[index] = kEnded;
  }

  void finish(size_t index, Outcome result) {
    const uint32_t id = reads[index].id;
    note(result);
    end(index, result == Outcome::kWhole);
    discard_empty(host->table, {&id, 1});
    host->table.unpin({&id, 1});
    ended_ns = now_ns();
    if (--outstanding > 0) return;
    std::lock_guard guard(mutex);
    finished.notify_all();
  }
};

// Starts reads in the order of the jobs, and of each job's plan. A thread keeps several under way,
// and checks one while the disk works on the others. Where that cannot be, each read has a thread.
class Staging::Readers : public std::enable_shared_from_this<Readers> {
 public:
  explicit Readers(size_t at_once) : at_once_(at_once), threads_("ucm-read", at_once) {}

  bool submit(std::shared_ptr<Job> job, bool from_back) {
    return threads_.submit([self = shared_from_this(), job, from_back] {
      if (job->plan(self->at_once_, from_back) > 0) self->begin(job);
    });
  }

 private:
  struct Reading : DiskTier::Read {
    std::shared_ptr<Job> job;
    size_t index;
  };

  void begin(const std::shared_ptr<Job>& job) {
    // One thread can check what two or three drives deliver, and the engine needs the cores.
    static const size_t kCheckers = std::clamp<size_t>(cores() / 4, 1, 4);
    const bool queues = job->disk && job->disk->direct() && ReadQueue::of_this_thread();
    const size_t depth =
        queues ? std::min((at_once_ + kCheckers - 1) / kCheckers, ReadQueue::kMostReads) : 1;
    {
      std::lock_guard guard(mutex_);
      jobs_.push_back(job);
    }
    for (size_t left = std::min(job->reads.size(), at_once_); left > depth; left -= depth)
      threads_.submit([self = shared_from_this(), depth] { self->serve(depth); });
    serve(depth);
  }

  // Appends the next read, unless there is none or too many are under way.
  bool take(std::list<Reading>& readings) {
    std::lock_guard guard(mutex_);
    while (under_way_ < at_once_ && !jobs_.empty()) {
      const std::shared_ptr<Job> job = jobs_.front();
      const size_t index = job->next++;
      if (job->next == job->reads.size()) jobs_.pop_front();
      if (!job->try_take(index)) continue;
      const Job::Read& read = job->reads[index];
      std::byte* const slot = job->host->slot(read.id);
      readings.push_back({{job->kind, read.key, read.first, read.count, slot}, job, index});
      ++under_way_;
      return true;
    }
    return false;
  }

  // A thread leaves only when it has no read, so whoever ends one looks for the next.
  void serve(size_t depth) {
    ReadQueue* const queue = depth > 1 ? ReadQueue::of_this_thread() : nullptr;
    std::list<Reading> queued;
    const auto start_more = [&] {
      for (std::list<Reading> taken; queued.size() < depth && take(taken); taken.clear()) {
        Reading& reading = taken.front();
        Job& job = *reading.job;
        std::optional result = job.disk ? Outcome::kEvicted : Outcome::kIoError;
        if (job.reads[reading.index].has_life)
          result = job.disk->start_read(reading, queue, queued.empty() ? nullptr : &queued.back());
        if (!result) {
          queued.splice(queued.end(), taken);
          continue;
        }
        --under_way_;
        job.finish(reading.index, *result);
        if (!queued.empty()) return;  // they may have ended meanwhile
      }
    };
    for (start_more(); !queued.empty(); start_more()) {
      const auto [request, has_arrived] = queue->finish();
      const auto place = std::ranges::find(queued, request, [](iocb& each) { return &each; });
      DiskTier& disk = *place->job->disk;
      if (has_arrived) place->arrived_bytes += request->aio_nbytes;
      if (has_arrived && disk.queue_next_piece(*place, *queue)) continue;
      Reading ended = std::move(*place);
      queued.erase(place);
      --under_way_;
      if (has_arrived) start_more();  // first, so that the disk does not wait for the checksum
      ended.job->finish(ended.index, disk.finish_read(ended));
    }
  }

  const size_t at_once_;
  Workers threads_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<Job>> jobs_;
  std::atomic<size_t> under_way_{0};
};

std::shared_ptr<Staging::Readers> Staging::make_readers(size_t at_once) {
  return std::make_shared<Readers>(at_once);
}

Staging::Staging(std::shared_ptr<HostTier> host, std::shared_ptr<DiskTier> disk,
                 std::shared_ptr<Readers> readers, Pages pages, bool from_back)
    : job_(std::make_shared<Job>(std::move(host), std::move(disk), std::move(pages))) {
  if (readers->submit(job_, from_back)) return;
  job_->note(Outcome::kIoError);
  cancel(false, SIZE_MAX);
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

void Staging::cancel(bool stalled, size_t pages) {
  std::lock_guard guard(job_->mutex);
  ready_ = std::max(ready_, pages);
  job_->cancelled = std::max(job_->cancelled, pages);
  if (pages >= job_->reservation.claims.size() && !std::exchange(job_->planned, true))
    job_->outstanding = 0;
  job_->drop_cancelled();
  if (!stalled || released_ || job_->outstanding == 0) return;
  Table& table = job_->host->table;
  Table::Lock lock(table);
  for (size_t index = 0; index < job_->reads.size() && lock.goes_on(); ++index) {
    const Job::Read& read = job_->reads[index];
    if (read.page < pages && job_->phases[index] == Job::kTaken) table.index.discard(read.id);
  }
}

void Staging::release() {
  if (std::exchange(released_, true)) return;
  cancel(false, SIZE_MAX);
  std::lock_guard guard(job_->mutex);
  job_->is_released = true;
  if (!job_->is_planning) job_->reservation.abort();
}

}  // namespace ucm
