// The bytes of a mapped index. Index, Slabs and Retention each keep their own part of them true.
#pragma once

#include <algorithm>

#include "store/index/layout.h"

namespace ucm {

// Where each part of an index file begins.
struct IndexOffsets {
  explicit IndexOffsets(const Geometry& geometry) : g(geometry) {}
  const Geometry g;
  const uint64_t bucket_count = uint64_t{g.entries} * 3 / 2;
  const uint64_t tenant_columns = std::clamp(g.entries / 16, 64u, 1024u);
  const uint64_t slabs = align_up(sizeof(Header), 64);
  const uint64_t entries = slabs + align_up(g.slabs * sizeof(Slab), 64);
  const uint64_t lives = entries + g.entries * sizeof(Entry);
  const uint64_t buckets = lives + align_up(g.entries * sizeof(Life), 64);
  const uint64_t departures = buckets + align_up(bucket_count * sizeof(uint32_t), 64);
  // Release 0.2 keeps departures in both arrays. Every word of either is checked before it is used,
  // so it can share an index with later releases.
  const uint64_t child_hints = departures + g.entries * sizeof(uint32_t);
  const uint64_t tenants = departures + align_up(2 * sizeof(uint32_t) * g.entries, 64);
  const uint64_t policy = tenants + align_up(2 * tenant_columns * sizeof(uint64_t), 64);
  const uint64_t end = align_up(policy + Policy::bytes(g.entries));
};

// Without the table's lock, only atomic fields and those of a pinned entry may be read.
class IndexView {
 public:
  IndexView(std::byte* file, const IndexOffsets& at)
      : geometry(at.g),
        header(*reinterpret_cast<Header*>(file)),
        policy(file + at.policy, at.g.entries, reinterpret_cast<uint32_t*>(file + at.child_hints)),
        all_slabs(reinterpret_cast<Slab*>(file + at.slabs), geometry.slabs),
        buckets(reinterpret_cast<uint32_t*>(file + at.buckets), at.bucket_count),
        entries_(reinterpret_cast<Entry*>(file + at.entries)),
        lives_(reinterpret_cast<Life*>(file + at.lives)),
        departures_(reinterpret_cast<uint32_t*>(file + at.departures), at.g.entries),
        tenant_bytes_(reinterpret_cast<uint64_t*>(file + at.tenants), 2 * at.tenant_columns) {}

  Entry& entry(uint32_t id) const { return entries_[id]; }
  const Life& life(uint32_t id) const { return lives_[id]; }
  const Label& label(uint32_t id) const { return lives_[id].label; }
  Slab& slab_of(uint32_t id) const { return all_slabs[entry(id).slab]; }
  SizeClass& class_of(uint32_t id) const { return header.classes[entry(id).size_class]; }
  Shape shape_of(uint32_t id) const { return slab_of(id).file.shape; }
  Kind kind_of(uint32_t id) const { return {shape_of(id), entry(id).first_part, entry(id).space}; }
  bool is_live(uint32_t id) const { return entry(id).state == EntryState::kLive; }
  bool has_parts(uint32_t id, uint64_t parts) const { return (entry(id).ready & parts) == parts; }
  uint32_t age(uint32_t stamp) const { return header.clock - stamp; }

  const Geometry geometry;
  Header& header;
  Policy policy;
  const std::span<Slab> all_slabs;
  const std::span<uint32_t> buckets;

 protected:
  // Puts an entry at the head of a bucket or a list.
  void push(uint32_t& head, uint32_t id) { entry(id).next = std::exchange(head, id); }

  Entry* const entries_;
  Life* const lives_;
  const std::span<uint32_t> departures_;  // fingerprints, with the Departure in two bits
  // Two rows of counters that tenants share by hash. A tenant holds at most the smaller of its two.
  const std::span<uint64_t> tenant_bytes_;
};

}  // namespace ucm
