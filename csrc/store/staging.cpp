#include "store/staging.h"

#include <algorithm>
#include <condition_variable>

namespace ucm {

// Shared with the reading threads, which may outlive the request. Each read owns a pin and a claim.
struct Staging::Reads {
  struct Read {
    Key key;
    uint32_t id, first, count;
  };
  std::shared_ptr<HostTier> host;
  std::shared_ptr<DiskTier> disk;
  Kind kind;
  std::vector<Read> list;
  std::unique_ptr<std::atomic<bool>[]> ended;
  std::atomic<size_t> next{0}, outstanding{0};
  std::atomic<Shortfall> shortfall{Shortfall::kNothing};
  std::mutex mutex;
  std::condition_variable finished;

  void note(Shortfall reason) {
    // A bad part drops its page, whose other parts are then gone: keep the more telling reason.
    Shortfall known = shortfall;
    while (known < reason && !shortfall.compare_exchange_weak(known, reason)) {
    }
  }

  void end(size_t index, bool sound) {
    const Read& read = list[index];
    const uint64_t parts = bit_run(read.first, read.count);
    host->table.settle(read.id, parts, sound ? parts : 0);
    ended[index] = true;
  }

  void run() {
    for (size_t index; (index = next++) < list.size();) {
      const Read& read = list[index];
      const ReadResult result =
          disk->read(kind, read.key, read.first, read.count, host->slot(read.id));
      if (result == ReadResult::kGone) note(Shortfall::kGone);
      if (result == ReadResult::kCorrupt) note(Shortfall::kCorrupt);
      if (result == ReadResult::kIoError) note(Shortfall::kIoError);
      end(index, result == ReadResult::kOk);
      discard_empty(host->table, {&read.id, 1});
      host->table.unpin({&read.id, 1});
      if (--outstanding > 0) continue;
      std::lock_guard guard(mutex);
      finished.notify_all();
    }
  }
};

Staging::Staging(std::shared_ptr<HostTier> host, std::shared_ptr<DiskTier> disk,
                 std::shared_ptr<Workers> readers, Pages pages)
    : reservation_(host, std::move(pages), Tier::kDisk), reads_(std::make_shared<Reads>()) {
  const Lease& lease = reservation_.lease;
  reads_->host = host;
  reads_->disk = disk;
  reads_->kind = lease.pages.shelf.kind;
  if (!reservation_.extend()) reads_->note(Shortfall::kNoRoom);

  // Large enough to be efficient, small enough to be checksummed while the next is on its way.
  constexpr uint64_t kReadBytes = 4 << 20;
  const uint32_t most =
      std::clamp<uint64_t>(kReadBytes / reads_->kind.shape.stride(), 1, kMaxParts);
  for (size_t page = 0; page < reservation_.held; ++page) {
    for (uint64_t parts = std::exchange(reservation_.claims[page], 0); parts != 0;) {
      const uint32_t first = std::countr_zero(parts);
      const uint32_t count = std::min<uint32_t>(std::countr_one(parts >> first), most);
      parts &= ~bit_run(first, count);
      host->table.pin_again(lease.ids[page]);
      reads_->list.push_back({lease.pages.keys[page], lease.ids[page], first, count});
    }
  }
  const size_t count = reads_->outstanding = reads_->list.size();
  reads_->ended = std::make_unique<std::atomic<bool>[]>(count);
  if (count == 0) return;
  // Waking a thread costs microseconds, so the first reader wakes the rest.
  const auto spread = [reads = reads_, readers, count] {
    for (size_t i = 1; i < std::min(count, readers->threads()); ++i)
      readers->submit([reads] { reads->run(); });
    reads->run();
  };
  if (!disk || !readers->submit(spread)) {
    reads_->note(Shortfall::kIoError);
    cancel(false);
  }
}

bool Staging::done() {
  if (released_) return true;
  if (reads_->outstanding > 0) return false;
  const Table& table = reads_->host->table;
  const uint64_t parts = reservation_.lease.pages.shelf.parts();
  for (; ready_ < reservation_.held; ++ready_) {
    const Entry& entry = table.entry(reservation_.lease.ids[ready_]);
    const uint64_t claimed = entry.claimed;
    const uint64_t missing = parts & ~entry.ready;
    if (entry.state == EntryState::kLive && missing == 0) continue;
    if (entry.state == EntryState::kLive && (missing & ~claimed) == 0) return false;
    // Unless this job's own read failed, whoever was filling the page gave up or died.
    if (reads_->shortfall <= Shortfall::kNoRoom) reads_->note(Shortfall::kAbandoned);
    break;
  }
  return true;
}

bool Staging::await_reads(int64_t timeout_ns) {
  std::unique_lock lock(reads_->mutex);
  if (reads_->outstanding == 0) return false;
  reads_->finished.wait_for(lock, std::chrono::nanoseconds(timeout_ns),
                            [&] { return reads_->outstanding == 0; });
  return true;
}

Shortfall Staging::shortfall() const { return reads_->shortfall; }

void Staging::cancel(bool stalled) {
  Table& table = reads_->host->table;
  const size_t count = reads_->list.size();
  const size_t started = std::min(reads_->next.exchange(count), count);
  std::vector<uint32_t> ids;
  for (size_t index = started; index < count; ++index) {
    reads_->end(index, false);
    ids.push_back(reads_->list[index].id);
  }
  discard_empty(table, ids);
  table.unpin(ids);
  reads_->outstanding -= ids.size();
  if (!stalled || released_ || reads_->outstanding == 0) return;
  const Table::Lock lock(table);
  for (size_t index = 0; lock && index < started; ++index) {
    if (!reads_->ended[index]) table.discard(reads_->list[index].id);
  }
}

void Staging::release() {
  if (std::exchange(released_, true)) return;
  cancel(false);
  reservation_.abort();
}

}  // namespace ucm
