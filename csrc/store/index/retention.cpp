#include "store/index/retention.h"

namespace ucm {

void Retention::count(uint32_t id, int sign) {
  const uint64_t bytes = sign * shape_of(id).slot_bytes();
  for (uint64_t* counter : tenant_counters(label(id).tenant)) *counter += bytes;
  if (label(id).ttl_s != 0) header.has_ttls = true;
  if (label(id).keep_until_s == 0) return;
  header.kept_pages += sign;
  header.kept_bytes += bytes;
}

void Retention::set_life(uint32_t id, const Life& life) {
  const bool recount = label(id) != life.label;
  if (recount) count(id, -1);
  lives_[id] = life;
  if (recount) count(id, 1);
}

void Retention::note_use(uint32_t id, const Label& wished, uint64_t now_us) {
  Label next = label(id);
  next.ttl_s = rules.ttl_s;
  if (next.tenant == 0) next.tenant = wished.tenant;
  if (wished.keep_until_s > next.keep_until_s && wished.keep_until_s * kSecondUs > now_us) {
    const bool may_keep = next.keep_until_s != 0 || fits_keep_share(1, shape_of(id).slot_bytes());
    if (may_keep) next.keep_until_s = wished.keep_until_s;
    ignored_keeps += !may_keep;
  }
  set_life(id, {next, now_us});
}

void Retention::inherit(uint32_t id, Life copy, bool is_new) {
  Life next = is_new ? copy : life(id);
  if (next.label.tenant == 0) next.label.tenant = copy.label.tenant;
  if (is_new && !fits_keep_share(1, shape_of(id).slot_bytes())) next.label.keep_until_s = 0;
  set_life(id, next);
}

// Both the TTL under which the page was last used and this process's own apply.
bool Retention::has_expired(uint32_t id, uint64_t now_us) const {
  const auto outlived = [&](uint32_t ttl_s) {
    return ttl_s != 0 && life(id).used_us + ttl_s * kSecondUs <= now_us;
  };
  return outlived(rules.ttl_s) || outlived(label(id).ttl_s);
}

bool Retention::fits_keep_share(uint64_t more_pages, uint64_t more_bytes) const {
  return header.kept_pages + more_pages <= rules.keep_share * geometry.entries &&
         header.kept_bytes + more_bytes <= rules.keep_share * header.data_bytes;
}

std::array<uint64_t*, 2> Retention::tenant_counters(uint64_t tenant) const {
  const uint64_t hash = hash64(&tenant, sizeof tenant, header.tenant_seed);
  const uint64_t columns = tenant_bytes_.size() / 2;
  const auto column = [&](uint32_t bits) { return bits * columns >> 32; };
  return {&tenant_bytes_[column(hash)], &tenant_bytes_[columns + column(hash >> 32)]};
}

bool Retention::is_over_share(uint64_t tenant) const {
  const auto [first, second] = tenant_counters(tenant);
  return std::min(*first, *second) > share_bytes();
}

bool Retention::is_any_over_share() const {
  return std::ranges::any_of(tenant_bytes_.first(tenant_bytes_.size() / 2),
                             [limit = share_bytes()](uint64_t bytes) { return bytes > limit; });
}

void Retention::bar(std::span<const Selection> selections) {
  const Selection everything;
  if (selections.size() > std::size(header.bars)) selections = {&everything, 1};
  lift_bars();
  header.all_bars_until_us = Selection::kAny;
  for (const Selection& selection : selections) {
    Bar& oldest = header.bars[header.next_bar++ % std::size(header.bars)];
    header.forgotten_bars_until_us = std::max(header.forgotten_bars_until_us, oldest.until_us);
    oldest = {selection, Selection::kAny};
  }
}

void Retention::lift_bars() {
  if (header.all_bars_until_us != Selection::kAny) return;
  const uint64_t now_us = wall_us();
  for (Bar& bar : header.bars) bar.until_us = std::min(bar.until_us, now_us);
  header.all_bars_until_us = now_us;
}

bool Retention::is_barred(uint32_t space, uint64_t tenant, uint64_t asked_us) const {
  if (asked_us >= header.all_bars_until_us) return false;
  // A page of no known tenant may be the cleared one's.
  const auto applies = [&](const Bar& bar) {
    return asked_us < bar.until_us && bar.selection.has_space(space) &&
           (tenant == 0 || bar.selection.has_tenant(tenant));
  };
  return asked_us < header.forgotten_bars_until_us || std::ranges::any_of(header.bars, applies);
}

void Retention::rebuild() {
  std::ranges::fill(tenant_bytes_, 0);
  header.kept_pages = header.kept_bytes = header.has_ttls = 0;
  for (uint32_t id = 0; id < header.entries_touched; ++id) {
    if (is_live(id)) count(id, 1);
  }
}

}  // namespace ucm
