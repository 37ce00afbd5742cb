// The stored formats. Integers are little-endian.
//
// A part, in RAM, on SSD and in the remote tier:
//   | payload: part_bytes | Trailer: 32 | padding to 4096 (not sent to the remote tier) |
// A slot is the parts of one page, one after another. A slab on SSD is a file of slots, a file of
// Records and a file of StoredLabels, one of each for each slot. They are apart because a buffered
// write locks its whole file against direct reads and writes.
//
// Version 2 added the labels and changed the index. Parts and records are as in version 1, so
// either version opens the other's SSD tier.
#pragma once

#include <bit>
#include <optional>

#include "store/base.h"
#include "store/hash.h"

namespace ucm {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kPageVersion = 1;  // of parts and records
constexpr uint32_t kIndexVersion = 2;
constexpr uint32_t kMaxParts = 64;

struct Trailer {
  Key key;
  uint32_t part;      // global part number
  uint32_t magic;     // "UCM" and kPageVersion
  uint64_t checksum;  // of the payload and the fields above
};
static_assert(sizeof(Trailer) == 32);

// The size class of a page.
struct Shape {
  uint32_t part_bytes = 0;
  uint32_t parts = 0;
  bool operator==(const Shape&) const = default;
  bool valid() const { return part_bytes - 1 < (1u << 31) - 1 && parts - 1 < kMaxParts; }
  uint64_t stride() const { return align_up(uint64_t{part_bytes} + sizeof(Trailer)); }
  uint64_t slot_bytes() const { return stride() * parts; }
  uint64_t all_parts() const { return bit_run(0, parts); }
};

// What names a page in a tier, beside its key.
struct Kind {
  Shape shape;
  uint32_t first_part = 0;
  uint32_t space = 0;  // the namespace's tag, for counting and clearing
};

// `payload_hash` is the payload's XXH3-64.
void seal_part(std::byte* part, uint32_t part_bytes, Key key, uint32_t number,
               uint64_t payload_hash);
// The padding reaches the SSD, and must not carry what the slot held before.
void zero_padding(std::byte* part, uint32_t part_bytes);
bool part_is_sound(const std::byte* part, uint32_t part_bytes, Key key, uint32_t number);
// Whether `payload`, held elsewhere, has the checksum in the trailer of `part`.
bool payload_matches(const std::byte* part, uint32_t part_bytes, const std::byte* payload);

// Says which page a slot on SSD holds. It is written after the slot.
struct Record {
  Key key;
  Key parent;        // zero for none
  uint64_t used_us;  // wall-clock time of the last write or hit
  uint32_t space;
  uint16_t first_part;
  uint8_t uses;
  uint8_t version;
  uint64_t reserved;
  uint64_t checksum;  // of the above, seeded with the slab's generation and the slot

  void seal(uint64_t generation, uint32_t slot);
  bool is_sound(uint64_t generation, uint32_t slot) const;
};
static_assert(sizeof(Record) == 64);

// Whose a page is, and how long it may live. Zero means unknown or none in every field.
struct Label {
  uint64_t tenant = 0;
  uint32_t keep_until_s = 0;  // wall-clock time until which eviction spares it
  uint32_t ttl_s = 0;         // it expires when it has been unused for this long
  bool operator==(const Label&) const = default;
};

struct StoredLabel {
  Label label;
  uint64_t checksum = 0;  // seeded with the page's key, since version 1 reuses slots under a label

  StoredLabel() = default;
  StoredLabel(const Label& of_page, Key key);
  // The empty label, unless this one was written for that page.
  Label of(Key key) const;
};
static_assert(sizeof(StoredLabel) == 24);

// A slab's files are described by their names: GENERATION-PARTBYTESxPARTS.slab, .records, .labels
struct SlabFile {
  static constexpr uint32_t kMaxSlots = 1u << 22;
  uint64_t generation = 0;
  Shape shape;

  bool operator==(const SlabFile&) const = default;
  // From the name of any of its files.
  static std::optional<SlabFile> parse(const std::string& name);
  std::string slots_name() const { return stem() + ".slab"; }
  std::string records_name() const { return stem() + ".records"; }
  std::string labels_name() const { return stem() + ".labels"; }
  // What the files take.
  uint64_t bytes(uint64_t slots, uint64_t label_bytes = sizeof(StoredLabel)) const {
    return align_up(slots * sizeof(Record)) + align_up(slots * label_bytes) +
           slots * shape.slot_bytes();
  }
  uint32_t slots_within(uint64_t room_bytes) const;

 private:
  std::string stem() const;
};

}  // namespace ucm
