#include "store/watch.h"

namespace ucm {

std::vector<uint8_t> Watch::add(LocalTiers& local, const Pages& pages,
                                std::span<const uint64_t> names, size_t begin) {
  std::vector<uint8_t> is_new;
  const auto table = follow(local);
  if (!table) return is_new;
  // Growing takes too long for the lock. A page in a newer entry is left for the next call.
  const uint32_t entries = std::atomic_ref(table->header.entries_touched);
  if (entries > marks_.size()) marks_.resize(entries);
  Table::Lock lock(*table);
  if (!lock) return is_new;
  collect(*table);
  // A page may have moved to another entry. Its leaving must be reported before its return.
  if (unchecked_ > 0) return is_new;
  const Kind& kind = pages.shelf.kind;
  for (size_t page = begin; page < std::min(pages.keys.size(), names.size()); ++page) {
    if (!lock.goes_on() || table->header.leaver_count != leavers_seen_) break;
    const uint32_t id = table->index.find(kind, pages.keys[page]);
    if (id >= marks_.size() || !table->has_parts(id, kind.shape.all_parts())) break;
    is_new.push_back(marks_[id].name == 0);
    size_ += is_new.back();
    marks_[id] = {names[page], pages.keys[page].high};
  }
  return is_new;
}

void Watch::poll(LocalTiers& local) {
  const auto table = follow(local);
  if (!table || size_ == 0) return;
  if (unchecked_ == 0 && table->header.leaver_count == leavers_seen_) return;
  if (const Table::Lock lock(*table); lock) collect(*table);
}

void Watch::drop_all() {
  for (Mark& mark : marks_) drop(mark);
  marks_ = {};
  unchecked_ = 0;
}

// The pages of a tier that has been switched off or replaced count as gone.
std::shared_ptr<Table> Watch::follow(LocalTiers& local) {
  auto table = local.readable_table(tier_);
  if (!table || table != table_.lock()) drop_all();
  table_ = table;
  return table;
}

void Watch::collect(Table& table) {
  constexpr size_t kChecksPerCall = 1 << 14;
  const Header& header = table.header;
  const uint64_t count = header.leaver_count;
  if (count - leavers_seen_ > kLeavers) {
    unchecked_ = size_ > 0 ? marks_.size() : 0;
  } else {
    for (uint64_t at = leavers_seen_; at < count; ++at) check(table, header.leavers[at % kLeavers]);
  }
  leavers_seen_ = count;
  for (size_t i = 0; i < kChecksPerCall && unchecked_ > 0; ++i) check(table, --unchecked_);
}

void Watch::check(const Table& table, uint32_t id) {
  if (id >= marks_.size() || marks_[id].name == 0) return;
  const Entry& e = table.entry(id);
  if (e.state != EntryState::kLive || e.key.high != marks_[id].key) drop(marks_[id]);
}

void Watch::drop(Mark& mark) {
  if (mark.name == 0) return;
  gone_.push_back(std::exchange(mark.name, 0));
  --size_;
}

}  // namespace ucm
