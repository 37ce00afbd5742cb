#include "store/host.h"

#include <fcntl.h>
#include <sched.h>

#include <algorithm>
#include <cstring>

namespace ucm {
namespace {

// The threads to start beside the caller, for at most `most` in all and one a core.
size_t helpers(int most) {
  cpu_set_t allowed;
  const int cores = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  return std::clamp(cores, 1, most) - 1;
}

}  // namespace

uint64_t HostTier::pages_bytes(const Geometry& g) {
  const uint64_t chunks = (g.slabs + g.slabs_per_chunk - 1) / g.slabs_per_chunk;
  return chunks * kScratchBytes + g.slabs * g.slab_bytes;
}

HostTier::HostTier(int folder, const std::string& index_name, const std::string& pages_name,
                   Role role)
    : table(folder, index_name, role),
      file_(open_or_throw(folder, pages_name, O_RDWR)),
      memory(file_.get(), pages_bytes(table.geometry())),
      hashers("ucm-hash", helpers(4)) {
  if (file_size(file_.get()) != memory.size())
    throw_errno(pages_name + " has the wrong size", EBADMSG);
  const Geometry& g = table.geometry();
  for (uint64_t slab = 0; slab < g.slabs; ++slab) {
    slab_offsets_.push_back((slab / g.slabs_per_chunk + 1) * kScratchBytes + slab * g.slab_bytes);
  }
}

void HostTier::reserve_memory(uint64_t begin, uint64_t end) {
  Workers threads("ucm-reserve", helpers(16));
  if (memory.populate(begin, end, threads)) return;
  // This is slower, since tmpfs allocates for one caller at a time. But it works before Linux 5.14,
  // and names the cause when memory is short.
  if (const int error = reserve_space(file_.get(), end, begin)) {
    throw_errno("cannot reserve the host tier", error);
  }
}

void HostTier::punch(uint64_t begin, uint64_t end) {
  ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, begin, end - begin);
}

void HostTier::trim() {
  const Table::Lock lock(table, Table::kPatient);
  if (!lock) return;
  std::vector<uint32_t> ids = table.live_entries();
  std::ranges::sort(ids, {}, [&](uint32_t id) { return offset(id); });
  uint64_t unused_from = 0;
  for (const uint32_t id : ids) {
    if (offset(id) > unused_from) punch(unused_from, offset(id));
    unused_from = offset(id) + table.kind_of(id).shape.slot_bytes();
  }
  punch(unused_from, memory.size());
}

void HostTier::absorb(HostTier& old) {
  // Nobody else is attached to either table, so the locks keep nobody waiting.
  const Table::Lock old_lock(old.table, Table::kPatient);
  if (!old_lock) return;
  std::vector<uint32_t> order = old.table.live_entries();
  const uint32_t now = old.table.header().clock;
  std::ranges::stable_sort(order, std::greater{},
                           [&](uint32_t id) { return now - old.table.entry(id).stamp; });
  const auto move_in = [&](uint32_t id) {
    const Entry& from = old.table.entry(id);
    const Kind kind = old.table.kind_of(id);
    const uint32_t old_parent = old.table.policy().parent(id);
    const uint32_t parent =
        old_parent == kNone ? kNone : table.find(kind, old.table.entry(old_parent).key);
    if (old_parent != kNone && parent == kNone) return;  // its head did not fit
    table.pin({&parent, 1});
    const uint32_t to = table.insert(kind, from.key, parent, old.table.policy().uses(id));
    table.unpin({&parent, 1});
    if (to == kNone) return;
    table.set_life(to, old.table.life(id));
    // Through the file, not the mapping: a lack of memory is then an error and not a SIGBUS.
    const bool copied =
        write_all(file_.get(), old.slot(id), kind.shape.slot_bytes(), offset(to)) == 0;
    copied ? table.settle(to, 0, from.ready) : table.discard(to);
  };
  std::vector<bool> visited(old.table.geometry().entries);
  for (const uint32_t page : order) {
    std::vector<uint32_t> chain;
    for (uint32_t id = page; id != kNone && !visited[id]; id = old.table.policy().parent(id)) {
      visited[id] = true;
      chain.push_back(id);
    }
    std::for_each(chain.rbegin(), chain.rend(), [&](uint32_t id) {
      table.with_room(Table::kPatient, [&] { move_in(id); });
      old.punch(old.offset(id), old.offset(id) + old.table.kind_of(id).shape.slot_bytes());
    });
  }
}

// Punching a hole would be quicker, but would take memory away from under a GPU that has it mapped.
int HostTier::zero_slots(uint32_t slab, uint32_t begin, uint32_t end) {
  const uint64_t slot_bytes =
      end == kNone && begin == 0 ? 0 : table.slab(slab).file.shape.slot_bytes();
  const uint64_t from = begin * slot_bytes;
  const uint64_t bytes = (end == kNone ? table.geometry().slab_bytes : end * slot_bytes) - from;
  std::memset(memory.data() + slab_offsets_[slab] + from, 0, bytes);
  return 0;
}

Pages Pages::slice(size_t begin, size_t end) const {
  return {shelf, {keys.begin() + begin, keys.begin() + end}, parent_of(begin), label, asked_us};
}

Pins::Pins(std::shared_ptr<HostTier> tier, Pages wanted)
    : host(std::move(tier)),
      pages(std::move(wanted)),
      ids(pages.keys.size(), kNone),
      origins(pages.keys.size(), Tier::kAbsent) {}

Pins Pins::lookup(std::shared_ptr<HostTier> host, Pages pages, bool leading) {
  Pins pins(std::move(host), std::move(pages));
  Table& table = pins.host->table;
  const Table::Lock lock(table);
  if (!lock) return pins;
  table.find_all(pins.pages.shelf.kind, pins.pages.keys, pins.ids.data());
  const uint64_t parts = pins.pages.shelf.parts();
  bool broken = false;
  for (uint32_t& id : pins.ids) {
    if (broken || id == kNone || !table.has_parts(id, parts)) {
      id = kNone;
      broken = leading;
    }
  }
  table.pin(pins.ids);
  for (size_t i = 0; i < pins.ids.size(); ++i) {
    if (pins.ids[i] != kNone) pins.origins[i] = table.entry(pins.ids[i]).origin;
  }
  return pins;
}

void Pins::mark_used(bool is_hit) {
  Table& table = host->table;
  const Table::Lock lock(table);
  if (!lock) return;
  const uint64_t now_us = wall_us();
  for (size_t i = 0; i < ids.size(); ++i) {
    const uint32_t id = ids[i];
    if (id == kNone || table.entry(id).state != EntryState::kLive) continue;
    table.note_use(id, pages.label, now_us);
    if (!is_hit) continue;
    table.touch(id);
    table.entry(id).origin = Tier::kHost;
    if (!std::exchange(table.entry(id).counted, false)) table.policy().use(id);
  }
}

void Pins::keep(size_t begin, size_t end) {
  if (ids.empty()) return;
  end = std::min(end, ids.size());
  for (const auto outside :
       {std::span(ids).first(std::min(begin, end)), std::span(ids).subspan(end)}) {
    host->table.unpin(outside);
    std::ranges::fill(outside, kNone);
  }
}

Reservation::Reservation(std::shared_ptr<HostTier> host, Pages pages, Tier origin, bool may_decline)
    : pins(std::move(host), std::move(pages)),
      claims(pins.ids.size()),
      origin_(origin),
      may_decline_(may_decline) {}

bool Reservation::extend() {
  if (held == claims.size()) return true;
  Table& table = pins.host->table;
  if (!table.with_room({}, [&] { take_pages(); })) shortfall = Drop::kLocked;
  if (held < claims.size() && is_chained_offload() && !is_barred)
    table.refuse(pins.pages.keys.back(), shortfall);
  return held == claims.size();
}

void Reservation::take_pages() {
  Table& table = pins.host->table;
  const Pages& pages = pins.pages;
  const Kind& kind = pages.shelf.kind;
  const uint64_t now_us = wall_us();
  // What a lower tier still holds after a clear was not cleared, so any request may stage it.
  const bool is_dated = origin_ == Tier::kHost && pages.asked_us != 0;
  const auto tenant_of = [&](size_t page) {
    const bool is_known = inherited[page] && inherited[page]->label.tenant != 0;
    return is_known ? inherited[page]->label.tenant : pages.label.tenant;
  };
  if (inherited.empty()) {
    is_barred = table.is_barred(kind.space, pages.label.tenant, is_dated ? pages.asked_us : now_us);
  }
  for (size_t page = 0; page < inherited.size() && !is_barred; ++page) {
    is_barred = inherited[page] && table.is_barred(kind.space, tenant_of(page), inherited_us);
  }
  if (is_barred) return;
  // A request waits for staged pages, so those find room whatever their tenant holds.
  const auto limited_tenant =
      origin_ == Tier::kHost ? std::optional(pages.label.tenant) : std::nullopt;

  const Key before = pages.parent_of(held);
  const uint32_t anchor = before ? table.find(kind, before) : kNone;
  if (const auto why = table.was_refused(before); why && is_chained_offload() && anchor == kNone) {
    shortfall = *why;
    if (shortfall == Drop::kDeclined)
      table.keep_out_after(before, std::span(pages.keys).subspan(held));
    return;
  }

  // Pin all that exists first, or making room for one page could evict a later one.
  const auto rest = std::span(pins.ids).subspan(held);
  table.find_all(kind, std::span(pages.keys).subspan(held), rest.data());
  table.pin(rest);
  table.pin({&anchor, 1});
  bool is_repeat = false;
  for (uint32_t parent = anchor; held < claims.size(); ++held) {
    uint32_t& id = pins.ids[held];
    bool is_new = false;
    if (id == kNone) {
      id = table.find(kind, pages.keys[held]);  // a key may repeat within a batch
      is_new = id == kNone;
      is_repeat =
          is_new && may_decline_ && table.was_declined_since(pages.keys[held], pages.asked_us);
      if (is_new && !is_repeat)
        id = table.insert(kind, pages.keys[held], parent, 0, limited_tenant, may_decline_);
      if (id == kNone) break;
      table.pin({&id, 1});
      if (is_new) table.entry(id).counted = origin_ != Tier::kHost && table.policy().uses(id) > 0;
    } else if (parent != kNone) {
      table.policy().adopt(id, parent);
    }
    if (table.entry(id).state == EntryState::kLive && inherited.empty()) {
      table.note_use(id, pages.label, now_us);
    } else if (table.entry(id).state == EntryState::kLive) {
      Life life = is_new ? inherited[held].value_or(Life{{}, now_us}) : table.life(id);
      if (life.label.tenant == 0) life.label.tenant = tenant_of(held);
      is_new ? table.inherit(id, life) : table.set_life(id, life);
    }
    claims[held] = table.claim(id, pages.shelf.parts());
    if (claims[held] != 0) table.entry(id).origin = origin_;
    if (pages.shelf.chained) parent = id;
  }
  table.unpin({&anchor, 1});
  pins.keep(0, held);
  shortfall = is_repeat ? Drop::kDeclined : table.why_not();
  if (is_declined() && !is_repeat && pages.shelf.chained) {
    table.keep_out_after(pages.keys[held], std::span(pages.keys).subspan(held + 1));
  }
}

size_t Reservation::publish(bool verify) {
  const Shelf& shelf = pins.pages.shelf;
  const Kind& kind = shelf.kind;
  std::vector<std::pair<uint32_t, uint32_t>> work;
  for (size_t page = 0; page < held; ++page) {
    for (uint64_t parts = claims[page]; parts != 0; parts &= parts - 1) {
      work.emplace_back(page, std::countr_zero(parts));
    }
  }
  std::atomic<size_t> unsound{0};
  // Last written first: those bytes are the likeliest to be in the processor's cache.
  const auto finish_part = [&](size_t index) {
    const auto [page, part] = work[work.size() - 1 - index];
    std::byte* data = pins.host->slot(pins.ids[page]) + part * kind.shape.stride();
    const Key key = pins.pages.keys[page];
    if (!verify) {
      const uint64_t hash = hash64(data, kind.shape.part_bytes, 0);
      seal_part(data, kind.shape.part_bytes, key, kind.first_part + part, hash);
    }
    const bool sound =
        !verify || part_is_sound(data, kind.shape.part_bytes, key, kind.first_part + part);
    pins.host->table.settle(pins.ids[page], 1ull << part, uint64_t{sound} << part);
    unsound += !sound;
  };
  constexpr uint64_t kWorthThreadsBytes = 1 << 20;
  if (work.size() * kind.shape.part_bytes > kWorthThreadsBytes) {
    pins.host->hashers.for_each(work.size(), finish_part);
  } else {
    for (size_t index = 0; index < work.size(); ++index) finish_part(index);
  }
  std::ranges::fill(claims, 0);
  pins.host->table.counters.written_bytes += (work.size() - unsound) * kind.shape.part_bytes;
  if (unsound > 0) discard_empty(pins.host->table, pins.ids);
  return unsound;
}

void Reservation::abort() {
  bool gave_up = false;
  for (size_t page = 0; page < claims.size(); ++page) {
    if (claims[page] == 0) continue;
    pins.host->table.settle(pins.ids[page], std::exchange(claims[page], 0), 0);
    gave_up = true;
  }
  if (gave_up) discard_empty(pins.host->table, pins.ids);
  pins.release();
}

void discard_empty(Table& table, std::span<const uint32_t> ids) {
  const auto is_empty = [&](uint32_t id) {
    return id != kNone && table.entry(id).claimed == 0 && table.entry(id).ready == 0;
  };
  if (std::ranges::none_of(ids, is_empty)) return;
  const Table::Lock lock(table);
  if (!lock) return;  // eviction will find them
  for (const uint32_t id : ids) {
    if (is_empty(id)) table.discard(id);
  }
}

}  // namespace ucm
