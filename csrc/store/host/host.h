// The RAM tier: slots in one shared mapping.
#pragma once

#include "store/index/eraser.h"
#include "store/index/room.h"

namespace ucm {

class HostTier final : public IndexedTier, public std::enable_shared_from_this<HostTier> {
 public:
  // Each chunk starts with a page for every owner, for testing the copy path.
  static constexpr uint64_t kScratchBytes = kMaxOwners * kAlignment;
  static uint64_t pages_bytes(const Geometry& geometry);

  HostTier(int folder, const std::string& index_name, const std::string& pages_name,
           Role role = Role::kOwner);

  // Backs these bytes of the file with memory, on several threads.
  void reserve_memory(uint64_t begin, uint64_t end);
  // Frees the memory of all that holds no page, in a tier that nobody else uses, before `absorb`.
  void trim();
  // Moves in what fits of a tier that nobody else uses, freeing its memory on the way.
  void absorb(HostTier& old);
  int zero_slots(uint32_t slab, uint32_t begin, uint32_t end) override;
  void zero_unfilled_parts(uint32_t id) override;

  uint64_t offset(uint32_t id) const {
    const Entry& e = table.entry(id);
    return slab_offsets_[e.slab] + e.slot * table.shape_of(id).slot_bytes();
  }
  std::byte* slot(uint32_t id) const { return memory.data() + offset(id); }

 private:
  void punch(uint64_t begin, uint64_t end);

  Fd file_;
  std::vector<uint64_t> slab_offsets_;

 public:
  Mapping memory;
  Workers hashers;
};

}  // namespace ucm
