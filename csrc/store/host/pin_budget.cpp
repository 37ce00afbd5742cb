#include "store/host/pin_budget.h"

#include <map>

namespace ucm {

std::unique_ptr<PinBudget::Charge> PinBudget::charge(uint64_t bytes, bool force) {
  // It publishes first and looks then, so that two processes never both take the last room.
  auto charge = std::make_unique<Charge>(*this, bytes);
  const auto table = table_.lock();
  if (!table || force || bytes == 0) return charge;
  const auto [in_group, outside] = held_by_others(*table);
  const bool is_alone = outside == 0 && own_bytes_ == bytes;
  const bool fits = own_bytes_ <= in_group || own_bytes_ + outside <= limit_bytes();
  return is_alone || fits ? std::move(charge) : nullptr;
}

uint64_t PinBudget::used_bytes() const {
  const auto table = table_.lock();
  if (!table) return 0;
  const auto [in_group, outside] = held_by_others(*table);
  return std::max(own_bytes_, in_group) + outside;
}

uint64_t PinBudget::limit_bytes() const {
  const auto table = table_.lock();
  return table ? table->header.data_bytes / 2 : 0;
}

void PinBudget::close() {
  add(-own_bytes_);
  table_.reset();
}

void PinBudget::add(uint64_t bytes) {
  own_bytes_ += bytes;
  const auto table = table_.lock();
  if (!table || !table->is_owner()) return;
  const uint32_t blocks = std::min<uint64_t>(align_up(own_bytes_) / kAlignment, UINT32_MAX);
  table->load().awaited = std::bit_cast<uint64_t>(Charged{group, blocks});
}

std::pair<uint64_t, uint64_t> PinBudget::held_by_others(const Table& table) const {
  std::map<uint32_t, uint64_t> by_group;
  for (uint64_t owners = table.header.owners; owners != 0; owners &= owners - 1) {
    const uint32_t owner = std::countr_zero(owners);
    const auto other = std::bit_cast<Charged>(table.header.loads[owner].awaited.load());
    if (owner == table.owner() || other.blocks == 0) continue;
    uint64_t& bytes = by_group[other.group];
    bytes = other.group == 0 ? bytes + other.blocks * kAlignment
                             : std::max(bytes, other.blocks * kAlignment);
  }
  uint64_t in_group = 0, outside = 0;
  for (const auto& [number, bytes] : by_group)
    (number != 0 && number == group ? in_group : outside) += bytes;
  return {in_group, outside};
}

}  // namespace ucm
