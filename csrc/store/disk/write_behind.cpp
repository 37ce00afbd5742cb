#include "store/disk/write_behind.h"

#include <algorithm>
#include <thread>

namespace ucm {

WriteBehind::WriteBehind(std::shared_ptr<HostTier> host, std::shared_ptr<DiskTier> disk)
    : host_(std::move(host)), disk_(std::move(disk)), held_(host_->table) {}

// With a small host tier, an offload waits for a short burst of writes to end. A long backlog means
// that the SSD cannot keep up, and waiting would only slow the engine down to its pace.
bool WriteBehind::worth_waiting_for(uint64_t bytes) const {
  constexpr uint64_t kSoonWrittenBytes = 256 << 20;
  const uint64_t queued = new_bytes_;
  return disk_->writes_on && queued > 0 && queued <= kSoonWrittenBytes &&
         (unpinned_pages_ > 0 || !held_.has_room_for(bytes));
}

// Eviction then takes the tails that are left unpinned, and the heads that reach the SSD can hit.
void WriteBehind::pin_what_fits(Pins& pins) {
  std::lock_guard guard(queue_mutex_);
  const size_t held = held_.hold(pins.ids);
  pins.keep(0, held);
  unpinned_pages_ += pins.ids.size() - held;
}

void WriteBehind::push(Pins pins, bool used) {
  const size_t pages = pins.ids.size();
  if (pages == 0) return;
  // Hits have a limit of their own, so that they never crowd new pages out of the queue.
  const uint64_t limit = std::max<uint64_t>(kMaxBacklog, used ? 0 : host_->table.geometry.entries);
  const bool is_full = (used ? used_pages_ : new_pages_) >= limit;
  if (used) {
    if (is_full || !disk_->writes_on) return;
    used_pages_ += pages;
  } else if (!disk_->writes_on) {
    return disk_->table.count_dropped(Drop::kTierOff, pages);
  } else if (is_full) {
    return disk_->give_up(pins.pages.keys.back(), pages, Drop::kTooSlow);
  } else {
    disk_->table.load().queued_pages += pages;
    new_pages_ += pages;
    new_bytes_ += pages * pins.pages.shelf.kind.shape.slot_bytes();
    pin_what_fits(pins);
  }

  std::unique_lock lock(queue_mutex_);
  queue_.push_back({std::move(pins), used});
  // A hit is pushed by the engine's scheduler, for which waking a thread is costly.
  for (size_t wanted = used ? running_ == 0 : pages; wanted > 0 && running_ < kThreads; --wanted) {
    running_ += writers_.submit([self = shared_from_this()] { self->run(); });
  }
  const bool no_thread = running_ == 0;
  lock.unlock();
  if (no_thread) drop_queued(true);
}

// The caller holds the queue's mutex.
std::optional<WriteBehind::Item> WriteBehind::pop() {
  if (queue_.empty()) return std::nullopt;
  Batch& batch = queue_.front();
  const Pages& pages = batch.pins.pages;
  const size_t i = batch.next++;
  Item item{pages.shelf.kind, {}, pages.label, std::exchange(batch.pins.ids[i], kNone), batch.used};
  item.record.key = pages.keys[i];
  item.record.parent = pages.parent_of(i);
  item.record.space = item.kind.space;
  item.record.first_part = item.kind.first_part;
  if (batch.next == pages.keys.size()) queue_.pop_front();
  return item;
}

// The caller holds the queue's mutex.
void WriteBehind::finish(const Item& item) {
  if (item.used) {
    --used_pages_;
    return;
  }
  held_.release(item.pinned_id);
  host_->table.unpin({&item.pinned_id, 1});
  unpinned_pages_ -= item.pinned_id == kNone;
  --disk_->table.load().queued_pages;
  new_bytes_ -= item.kind.shape.slot_bytes();
  --new_pages_;
}

void WriteBehind::drop_queued(bool even_if_on) {
  std::lock_guard guard(queue_mutex_);
  // Under the mutex, or it could drop pages that were queued after the tier came back.
  if (disk_->writes_on && !even_if_on) return;
  while (const auto item = pop()) {
    disk_->table.count_dropped(Drop::kTierOff, !item->used);
    finish(*item);
  }
}

void WriteBehind::run() {
  for (;;) {
    if (!disk_->writes_on) drop_queued(false);
    std::unique_lock turn(turn_mutex_);
    std::unique_lock lock(queue_mutex_);
    auto item = pop();
    if (!item) {
      --running_;
      return;
    }
    lock.unlock();
    store(*item, turn);
    lock.lock();
    finish(*item);
  }
}

void WriteBehind::store(Item& item, std::unique_lock<std::mutex>& turn) {
  // A page is written whole, by the rank that commits its last part.
  Table& table = host_->table;
  uint32_t id = kNone;
  std::optional<Drop> gone;
  if (const Table::Lock lock(table, Patience(disk_->writes_on)); !lock) {
    return disk_->table.count_dropped(Drop::kTierOff, !item.used);
  } else if ((id = table.index.find(item.kind, item.record.key)) == kNone) {
    const bool was_evicted =
        table.index.departure(item.record.key) != Departure::kExpired && item.pinned_id == kNone;
    gone = was_evicted ? Drop::kTooSlow : Drop::kCleared;
  } else if (!table.has_parts(id, item.kind.shape.all_parts())) {
    id = kNone;
  } else {
    item.record.uses = std::min(table.policy.uses(id), 255u);
    const uint32_t wished_s = item.label.keep_until_s;  // the SSD may grant what RAM did not
    item.label = table.label(id);
    item.label.keep_until_s = std::max(item.label.keep_until_s, wished_s);
    table.pin({&id, 1});
  }
  item.record.used_us = wall_us();
  const DiskTier::Slot slot =
      disk_->claim(item.kind, item.record, item.label, item.used, id != kNone);
  if (slot.claimed) yield_to_reads();
  turn.unlock();
  if (slot.claimed && table.entry(id).state == EntryState::kErasing) {
    disk_->abandon(slot);  // a clear took it from RAM, and may have passed the SSD already
  } else if (slot.claimed) {
    const int64_t started = now_ns();
    disk_->write(slot, item.record, host_->slot(id));
    write_ns_ = now_ns() - started;
  } else if (slot && (item.used || slot.is_stale)) {
    disk_->refresh(slot, item.record);
  } else if (!slot && gone && !item.used) {
    disk_->give_up(item.record.key, 1, *gone);
  }
  table.unpin({&id, 1});
}

// Requests wait for reads and nobody waits for writes. So while requests are waiting for enough
// bytes to need the disk's bandwidth, the writes of all processes together take about a tenth of
// the time. A small read is over before yielding could help it.
void WriteBehind::yield_to_reads() {
  constexpr uint64_t kNeedsBandwidthBytes = 1 << 20;
  constexpr uint64_t kReaderStoppedNs = 100 * kMillisecond;
  constexpr int64_t kLongestPauseNs = 500 * kMillisecond;
  Header& header = disk_->table.header;
  for (; disk_->writes_on; std::this_thread::sleep_for(std::chrono::microseconds(500))) {
    const int64_t last_read = header.last_read_ns;
    const int64_t now = now_ns();
    if (static_cast<uint64_t>(now - last_read) > kReaderStoppedNs ||
        disk_->table.total(&Load::awaited) < kNeedsBandwidthBytes) {
      return;
    }
    ++disk_->table.counters.yields;
    int64_t next = header.next_write_ns;
    const bool due = static_cast<uint64_t>(next - now) > kLongestPauseNs;
    const int64_t pause = std::min(10 * write_ns_, kLongestPauseNs);
    if (due && header.next_write_ns.compare_exchange_strong(next, now + pause)) return;
  }
}

}  // namespace ucm
