#include "store/host/upgrade.h"

#include <fcntl.h>

#include "store/index/table.h"

namespace ucm {
// The index as release 0.1.0 laid it out. These never change.
namespace v1 {

constexpr uint64_t kMagic = 0x5845444E494D4355, kHeaderBytes = 12'992, kPolicyStateBytes = 91'968;
constexpr uint8_t kActiveSlab = 1, kLiveEntry = 2;

struct Header {
  uint64_t magic, version, capacity_bytes, data_bytes, slab_bytes, boot, daily_write_bytes;
  uint32_t entries, slabs, slabs_per_chunk, folders;
  uint64_t checksum;
  uint32_t dirty, clock, entries_touched;
};

struct Slab {
  uint64_t generation;
  uint32_t part_bytes, parts;
  uint64_t bytes;
  uint32_t slots, carved, taken, stamp;
  uint8_t size_class, folder, state;
};

struct Entry {
  Key key;
  uint64_t pins, ready, claimed;
  uint32_t next, slot, space, stamp;
  uint16_t slab, first_part;
  uint8_t state, size_class, origin, counted;
};

struct Node {
  uint32_t older, newer, parent_plus_one, children, stamp;
  uint16_t generation, parent_generation;
  uint8_t place, uses;
  uint16_t group;
};

template <class Row>
bool read_rows(int fd, std::vector<Row>& rows, uint64_t offset) {
  return read_all(fd, rows.data(), rows.size() * sizeof(Row), offset) == 0;
}

}  // namespace v1

std::optional<Geometry> upgrade_index(int old_folder, const std::string& old_name, int folder,
                                      const std::string& name) {
  const Fd fd = open_or_throw(old_folder, old_name, O_RDONLY);
  v1::Header old;
  const bool whole = read_all(fd.get(), &old, sizeof old, 0) == 0 && old.magic == v1::kMagic &&
                     old.version == 1 && old.folders == 0 && old.entries_touched <= old.entries &&
                     old.checksum == hash64(&old, offsetof(v1::Header, checksum), 0);
  if (!whole) return std::nullopt;
  std::vector<v1::Slab> slabs(old.slabs);
  std::vector<v1::Entry> entries(old.entries_touched);
  std::vector<v1::Node> nodes(old.entries_touched);
  const uint64_t entries_at = v1::kHeaderBytes + align_up(old.slabs * sizeof(v1::Slab), 64);
  const uint64_t nodes_at = entries_at + old.entries * sizeof(v1::Entry) +
                            align_up(uint64_t{old.entries} * 3 / 2 * 4, 64) + v1::kPolicyStateBytes;
  if (!v1::read_rows(fd.get(), slabs, v1::kHeaderBytes) ||
      !v1::read_rows(fd.get(), entries, entries_at) || !v1::read_rows(fd.get(), nodes, nodes_at)) {
    return std::nullopt;
  }

  Geometry geometry;
  geometry.capacity_bytes = old.capacity_bytes;
  geometry.data_bytes = old.data_bytes;
  geometry.slab_bytes = old.slab_bytes;
  geometry.boot = old.boot;
  geometry.entries = old.entries;
  geometry.slabs = old.slabs;
  geometry.slabs_per_chunk = old.slabs_per_chunk;
  Table::create(folder, name, geometry);
  Table table(folder, name);
  const Table::Lock lock(table, Table::kPatient);
  if (!lock) throw_errno("cannot lock " + name, ETIMEDOUT);
  for (uint32_t index = 0; index < old.slabs; ++index) {
    const Shape shape{slabs[index].part_bytes, slabs[index].parts};
    if (slabs[index].state == v1::kActiveSlab && shape.valid())
      table.slabs.restore_in_ram(index, shape);
    table.all_slabs[index].has_residue = true;
  }

  std::vector<uint32_t> oldest_first, ids(entries.size(), kNone);
  for (uint32_t id = 0; id < entries.size(); ++id) {
    const v1::Entry& e = entries[id];
    const bool placed = e.slab < old.slabs && e.slot < table.all_slabs[e.slab].slots;
    if (e.state == v1::kLiveEntry && e.ready != 0 && placed) oldest_first.push_back(id);
  }
  std::ranges::stable_sort(oldest_first, std::greater{},
                           [&](uint32_t id) { return old.clock - entries[id].stamp; });
  // Version 1 noted no times, so the pages count as used now.
  const uint64_t now_us = wall_us();
  for (const uint32_t id : oldest_first) {
    const v1::Entry& e = entries[id];
    const Record record{e.key, {}, now_us, e.space, e.first_part, nodes[id].uses, 0, 0, 0};
    ids[id] = table.index.restore(e.slab, e.slot, record, {{}, now_us});
    table.entry(ids[id]).ready &= e.ready;
  }
  for (const uint32_t id : oldest_first) {
    const uint32_t parent = nodes[id].parent_plus_one - 1;
    if (parent < ids.size() && ids[parent] != kNone &&
        nodes[parent].generation == nodes[id].parent_generation)
      table.policy.adopt(ids[id], ids[parent]);
  }
  table.slabs.rebuild_slots();
  return geometry;
}

}  // namespace ucm
