#include "store/inspect.h"

#include <fcntl.h>

#include <cstring>

namespace ucm {
namespace {

bool slot_is_sound(const std::byte* slot, const Kind& kind, Key key, uint64_t parts) {
  for (parts &= kind.shape.all_parts(); parts != 0; parts &= parts - 1) {
    const uint32_t part = std::countr_zero(parts);
    const std::byte* data = slot + part * kind.shape.stride();
    if (!part_is_sound(data, kind.shape.part_bytes, key, kind.first_part + part)) return false;
  }
  return true;
}

// A page in RAM, as the index had it at one moment.
struct Sighting {
  uint32_t id, stamp;
  Kind kind;
  Key key;
  uint64_t ready;
  const std::byte* slot;
};

// Pins the page too. The caller holds the lock.
Sighting sight(HostTier& host, uint32_t id) {
  const Entry& entry = host.table.entry(id);
  host.table.pin({&id, 1});
  return {id, entry.stamp, host.table.kind_of(id), entry.key, entry.ready, host.slot(id)};
}

// A running server may have reused the slot since the survey; that is no fault.
bool still_recorded(int folder, const SlabFile& layout, const Survey::Page& page) {
  const Fd fd = open_in(folder, layout.records_name(), O_RDONLY);
  if (!fd) return errno != ENOENT;
  Record now;
  if (read_all(fd.get(), &now, sizeof now, page.slot * sizeof(Record)) != 0) return false;
  return std::memcmp(&now, &page.record, sizeof now) == 0;
}

void add(Counts& counts, uint64_t name, uint64_t slot_bytes) {
  auto& [pages, bytes] = counts[name];
  ++pages;
  bytes += slot_bytes;
}

void add_tenant(Usage& usage, const Label& label, uint64_t slot_bytes, uint64_t now_us) {
  add(usage.tenants, label.tenant, slot_bytes);
  if (label.keep_until_s * kSecondUs > now_us) add(usage.kept_by_tenant, label.tenant, slot_bytes);
}

}  // namespace

Usage usage(Table& table, bool by_tenant) {
  Usage found;
  const uint64_t now_us = wall_us();
  table.for_each_entry(Table::kPatient, [&](uint32_t id) {
    if (!table.is_live(id)) return;
    const Kind kind = table.kind_of(id);
    add(found.namespaces, kind.space, kind.shape.slot_bytes());
    if (by_tenant) add_tenant(found, table.label(id), kind.shape.slot_bytes(), now_us);
  });
  return found;
}

Usage usage(const Survey& survey) {
  Usage found;
  const uint64_t now_us = wall_us();
  for (const auto& page : survey.pages) {
    const uint64_t slot_bytes = survey.files[page.file].layout.shape.slot_bytes();
    add(found.namespaces, page.record.space, slot_bytes);
    add_tenant(found, page.label, slot_bytes, now_us);
  }
  return found;
}

std::string check_integrity(Table& table) {
  const Table::Lock lock(table, Table::kPatient);
  if (!lock) return "the index stays locked";
  const Header& header = table.header;
  const uint32_t touched = header.entries_touched;
  std::vector<bool> listed(touched);
  const auto list_holds = [&](uint32_t id, EntryState state) {
    for (; id != kNone; id = table.entry(id).next) {
      if (id >= touched || listed[id] || table.entry(id).state != state) return false;
      listed[id] = true;
    }
    return true;
  };
  bool sound = list_holds(header.unused_head, EntryState::kUnused) &&
               list_holds(header.doomed_head, EntryState::kDoomed);
  for (const SizeClass& own : header.classes) sound &= list_holds(own.free_head, EntryState::kFree);
  for (const uint32_t head : table.buckets) {
    sound &= list_holds(head, EntryState::kLive);
  }
  if (!sound) return "a list holds an entry that does not belong there";
  uint32_t erasing = 0, kept = 0;
  for (uint32_t id = 0; id < touched; ++id) {
    const EntryState state = table.entry(id).state;
    if (!listed[id] && state != EntryState::kErasing) return "an entry is on no list";
    erasing += state == EntryState::kErasing;
    kept += state == EntryState::kLive && table.label(id).keep_until_s != 0;
  }
  if (erasing != header.erasing) return "the count of pages to erase is off";
  if (kept != header.kept_pages) return "the count of kept pages is off";

  std::vector<std::vector<bool>> seen(table.geometry.slabs);
  std::vector<uint32_t> taken(table.geometry.slabs);
  for (const Entry& e : std::span(&table.entry(0), touched)) {
    if (e.state == EntryState::kUnused) continue;
    const Slab& slab = table.all_slabs[e.slab];
    seen[e.slab].resize(slab.carved);
    if (slab.state != SlabState::kActive || e.slot >= slab.carved) return "an entry has no slot";
    if (seen[e.slab][e.slot]) return "two entries share a slot";
    seen[e.slab][e.slot] = true;
    taken[e.slab] += e.holds_slot();
  }
  const bool entries_left = header.unused_head != kNone || touched < table.geometry.entries;
  for (uint32_t index = 0; index < table.geometry.slabs; ++index) {
    const Slab& slab = table.all_slabs[index];
    if (slab.state != SlabState::kActive) continue;
    if (slab.taken != taken[index]) return "a slab miscounts its entries";
    if (entries_left && std::ranges::count(seen[index], true) + slab.shed != slab.carved)
      return "a slot is lost";
  }
  return table.index.live_entries().size() == header.pages ? "" : "the page count is off";
}

Checked check_host(HostTier& host, uint32_t begin, uint32_t end, bool repair) {
  Table& table = host.table;
  std::vector<Sighting> pages;
  table.locked(Table::kPatient, [&] {
    for (uint32_t id = begin; id < std::min(end, table.header.entries_touched); ++id) {
      if (table.is_live(id)) pages.push_back(sight(host, id));
    }
  });
  Checked checked;
  for (Sighting& page : pages) {
    ++checked.pages;
    checked.bytes += page.kind.shape.slot_bytes();
    // A guest's pin holds nothing, so the slot may have been reused while it was read. Both that
    // and a hit change the stamp, and then the page gets another look.
    for (int looks_left = 4; looks_left > 0;) {
      const bool sound = slot_is_sound(page.slot, page.kind, page.key, page.ready);
      table.unpin({&page.id, 1});
      if (sound) break;
      table.locked(Table::kPatient, [&] {
        const Entry& entry = table.entry(page.id);
        if (entry.state != EntryState::kLive || entry.key != page.key) {
          looks_left = 0;
        } else if (entry.stamp != page.stamp && --looks_left > 0) {
          page = sight(host, page.id);
        } else {
          looks_left = 0;
          ++checked.bad;
          if (repair) table.index.discard(page.id);
        }
      });
    }
  }
  return checked;
}

Checked check_disk(const Survey& survey, const std::vector<int>& folders, size_t begin,
                   size_t end) {
  Checked checked;
  std::optional<Mapping> buffer;
  const size_t recorded = survey.pages.size();
  for (size_t index = begin; index < std::min(end, recorded + survey.damaged.size()); ++index) {
    const Survey::Page& page =
        index < recorded ? survey.pages[index] : survey.damaged[index - recorded];
    const Survey::File& file = survey.files[page.file];
    const int folder = folders.at(file.folder);
    const Kind kind = survey.kind_of(page);
    const uint64_t bytes = kind.shape.slot_bytes();
    const auto read_with = [&](int flags) {
      if (!buffer || buffer->size() < bytes) buffer.emplace(-1, bytes);
      const Fd fd = open_in(folder, file.layout.slots_name(), flags);
      return fd ? read_all(fd.get(), buffer->data(), bytes, page.slot * bytes) : errno;
    };
    int error = index < recorded ? read_with(O_RDONLY | O_DIRECT) : ENODATA;
    if (error == EINVAL) error = read_with(O_RDONLY);
    // Other errors do not prove that the page is bad, so a repair must not drop it.
    if (error != 0 && error != ENOENT && error != ENODATA && error != EIO) {
      throw_errno("cannot read " + file.layout.slots_name(), error);
    }
    const bool sound = error == 0 && slot_is_sound(buffer->data(), kind, page.record.key, ~0ull);
    ++checked.pages;
    checked.bytes += index < recorded ? bytes : 0;
    if (sound || !still_recorded(folder, file.layout, page)) continue;
    ++checked.bad;
    checked.bad_on_disk.push_back(page);
  }
  return checked;
}

void repair_disk(const Survey& survey, const std::vector<int>& folders, const Checked& checked,
                 DiskTier& disk) {
  for (const Survey::Page& page : checked.bad_on_disk) {
    const Survey::File& file = survey.files[page.file];
    const int folder = folders.at(file.folder);
    disk.drop(survey.kind_of(page), page.record.key);
    if (!still_recorded(folder, file.layout, page)) continue;
    if (const int error = write_record(folder, file.layout, page.slot, nullptr)) {
      throw_errno("cannot repair " + file.layout.records_name(), error);
    }
  }
}

}  // namespace ucm
