#include "store/host/host.h"

#include <fcntl.h>

#include <cstring>

namespace ucm {
namespace {

// The threads to start beside the caller, for at most `most` in all and one a core.
size_t helpers(size_t most) { return std::min(cores(), most) - 1; }

}  // namespace

uint64_t HostTier::pages_bytes(const Geometry& g) {
  const uint64_t chunks = (g.slabs + g.slabs_per_chunk - 1) / g.slabs_per_chunk;
  return chunks * kScratchBytes + g.slabs * g.slab_bytes;
}

HostTier::HostTier(int folder, const std::string& index_name, const std::string& pages_name,
                   Role role)
    : IndexedTier(folder, index_name, role),
      file_(open_or_throw(folder, pages_name, O_RDWR)),
      memory(file_.get(), pages_bytes(table.geometry)),
      hashers("ucm-hash", helpers(4)) {
  if (file_size(file_.get()) != memory.size())
    throw_errno(pages_name + " has the wrong size", EBADMSG);
  const Geometry& g = table.geometry;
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
  std::vector<uint32_t> ids = table.index.live_entries();
  std::ranges::sort(ids, {}, [&](uint32_t id) { return offset(id); });
  uint64_t unused_from = 0;
  for (const uint32_t id : ids) {
    if (offset(id) > unused_from) punch(unused_from, offset(id));
    unused_from = offset(id) + table.shape_of(id).slot_bytes();
  }
  punch(unused_from, memory.size());
}

void HostTier::absorb(HostTier& old) {
  // Nobody else is attached to either table, so the locks keep nobody waiting.
  const Table::Lock old_lock(old.table, Table::kPatient);
  if (!old_lock) return;
  std::vector<uint32_t> order = old.table.index.live_entries();
  std::ranges::stable_sort(order, std::greater{},
                           [&](uint32_t id) { return old.table.age(old.table.entry(id).stamp); });
  const auto move_in = [&](Room& room, uint32_t id) {
    const Entry& from = old.table.entry(id);
    const Kind kind = old.table.kind_of(id);
    const uint32_t old_parent = old.table.policy.parent(id);
    const uint32_t parent =
        old_parent == kNone ? kNone : table.index.find(kind, old.table.entry(old_parent).key);
    if (old_parent != kNone && parent == kNone) return;  // its head did not fit
    table.pin({&parent, 1});
    const uint32_t to = room.insert({kind, from.key, parent, old.table.policy.uses(id)}).id;
    table.unpin({&parent, 1});
    if (to == kNone) return;
    table.retention.set_life(to, old.table.life(id));
    // Through the file, not the mapping: a lack of memory is then an error and not a SIGBUS.
    const bool copied =
        write_all(file_.get(), old.slot(id), kind.shape.slot_bytes(), offset(to)) == 0;
    copied ? table.settle(to, 0, from.ready) : table.index.discard(to);
  };
  std::vector<bool> visited(old.table.geometry.entries);
  for (const uint32_t page : order) {
    std::vector<uint32_t> chain;
    for (uint32_t id = page; id != kNone && !visited[id]; id = old.table.policy.parent(id)) {
      visited[id] = true;
      chain.push_back(id);
    }
    std::for_each(chain.rbegin(), chain.rend(), [&](uint32_t id) {
      Room::make(table, Table::kPatient, [&](Room& room) { move_in(room, id); });
      old.punch(old.offset(id), old.offset(id) + old.table.shape_of(id).slot_bytes());
    });
  }
}

// Punching a hole would be quicker, but would take memory away from under a GPU that has it mapped.
int HostTier::zero_slots(uint32_t slab, uint32_t begin, uint32_t end) {
  const uint64_t slot_bytes =
      end == kNone && begin == 0 ? 0 : table.all_slabs[slab].file.shape.slot_bytes();
  const uint64_t from = begin * slot_bytes;
  const uint64_t bytes = (end == kNone ? table.geometry.slab_bytes : end * slot_bytes) - from;
  std::memset(memory.data() + slab_offsets_[slab] + from, 0, bytes);
  return 0;
}

void HostTier::zero_unfilled_parts(uint32_t id) {
  const Shape shape = table.shape_of(id);
  for (uint64_t parts = table.unfilled(id, shape.all_parts()); parts != 0; parts &= parts - 1)
    std::memset(slot(id) + std::countr_zero(parts) * shape.stride(), 0, shape.stride());
}

}  // namespace ucm
