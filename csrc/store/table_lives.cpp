// Whose pages are, which of them are kept, when they expire, and why others have left.
#include <algorithm>

#include "store/table.h"

namespace ucm {
namespace {

constexpr uint32_t kDepartureBits = 3;

uint32_t departure_mark(Key key) { return key.high >> 32 & ~kDepartureBits; }

}  // namespace

void Table::set_life(uint32_t id, const Life& life) {
  const Label& old = label(id);
  const bool recount =
      old.tenant != life.label.tenant || old.keep_until_s != life.label.keep_until_s;
  if (recount) count_life(id, -1);
  lives_[id] = life;
  if (recount) count_life(id, 1);
  if (life.label.ttl_s != 0) header_->has_ttls = true;
}

void Table::note_use(uint32_t id, const Label& wished, uint64_t now_us) {
  Label next = label(id);
  next.ttl_s = rules.ttl_s;
  if (next.tenant == 0) next.tenant = wished.tenant;
  if (wished.keep_until_s > next.keep_until_s && wished.keep_until_s * kSecondUs > now_us) {
    if (next.keep_until_s != 0 || fits_keep_share(1, kind_of(id).shape.slot_bytes())) {
      next.keep_until_s = wished.keep_until_s;
    } else {
      ++counters.ignored_keeps;
    }
  }
  set_life(id, {next, now_us});
}

void Table::inherit(uint32_t id, Life life) {
  if (!fits_keep_share(1, kind_of(id).shape.slot_bytes())) life.label.keep_until_s = 0;
  set_life(id, life);
}

// Both the TTL under which the page was last used and this process's own apply.
bool Table::has_expired(uint32_t id, uint64_t now_us) const {
  const auto outlived = [&](uint32_t ttl_s) {
    return ttl_s != 0 && life(id).used_us + ttl_s * kSecondUs <= now_us;
  };
  return outlived(rules.ttl_s) || outlived(label(id).ttl_s);
}

bool Table::fits_keep_share(uint64_t more_pages, uint64_t more_bytes) const {
  return header_->kept_pages + more_pages <= rules.keep_share * geometry_.entries &&
         header_->kept_bytes + more_bytes <= rules.keep_share * data_bytes();
}

void Table::count_life(uint32_t id, int sign) {
  const uint64_t bytes = sign * kind_of(id).shape.slot_bytes();
  for (uint64_t* counter : tenant_counters(label(id).tenant)) *counter += bytes;
  if (label(id).keep_until_s == 0) return;
  header_->kept_pages += sign;
  header_->kept_bytes += bytes;
}

void Table::recount_lives() {
  std::fill_n(tenant_bytes_, 2 * tenant_columns_, 0);
  header_->kept_pages = header_->kept_bytes = 0;
  header_->has_ttls = false;
  for (uint32_t id = 0; id < header_->entries_touched; ++id) {
    if (entries_[id].state != EntryState::kLive) continue;
    count_life(id, 1);
    if (label(id).ttl_s != 0) header_->has_ttls = true;
  }
}

std::array<uint64_t*, 2> Table::tenant_counters(uint64_t tenant) const {
  const uint64_t hash = hash64(&tenant, sizeof tenant, header_->tenant_seed);
  const auto column = [&](uint32_t bits) { return bits * tenant_columns_ >> 32; };
  return {tenant_bytes_ + column(hash), tenant_bytes_ + tenant_columns_ + column(hash >> 32)};
}

// It is asked only when the tier is full, so what is in use is what the tier can hold.
bool Table::is_over_share(uint64_t tenant) const {
  const auto [first, second] = tenant_counters(tenant);
  return std::min(*first, *second) > share_bytes();
}

uint32_t Table::victim_over_share(uint32_t size_class) {
  const uint64_t limit = share_bytes();
  const auto is_over = [&](uint64_t bytes) { return bytes > limit; };
  if (std::none_of(tenant_bytes_, tenant_bytes_ + tenant_columns_, is_over)) return kNone;
  // The policy sets refused pages aside, so the next search goes on where this one gives up.
  int patience = 2048;
  const uint32_t victim = policy_->victim(size_class, [&](uint32_t id) {
    return --patience < 0 || (is_evictable(id) && is_over_share(label(id).tenant));
  });
  return patience < 0 ? kNone : victim;
}

void Table::note_departure(Key key, Departure why) {
  if (why == Departure::kEvicted || why == Departure::kExpired) {
    departure_of(key) = departure_mark(key) | static_cast<uint32_t>(why);
  } else if (departure(key) != Departure::kDiscarded) {
    departure_of(key) = 0;
  }
}

Departure Table::departure(Key key) const {
  const uint32_t noted = departure_of(key) ^ departure_mark(key);
  return noted <= kDepartureBits ? static_cast<Departure>(noted) : Departure::kDiscarded;
}

bool Table::is_barred(uint32_t space, uint64_t tenant, uint64_t asked_us) const {
  if (asked_us >= header_->all_bars_until_us) return false;
  return asked_us < header_->forgotten_bars_until_us ||
         std::ranges::any_of(
             header_->bars,
             [&](const Bar& bar) {
               // A page of no known tenant may be the cleared one's.
               return asked_us < bar.until_us && bar.selection.has_space(space) &&
                      (tenant == 0 || bar.selection.has_tenant(tenant));
             });
}

}  // namespace ucm
