#include "store/format.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstring>

namespace ucm {
namespace {

constexpr uint32_t kTrailerMagic = 0x4D4355u | kPageVersion << 24;

uint64_t checksum(uint64_t payload_hash, const Trailer& trailer) {
  return hash64(&trailer, offsetof(Trailer, checksum), payload_hash);
}

Trailer trailer_of(const std::byte* part, uint32_t part_bytes) {
  Trailer trailer;
  std::memcpy(&trailer, part + part_bytes, sizeof trailer);
  return trailer;
}

}  // namespace

void seal_part(std::byte* part, uint32_t part_bytes, Key key, uint32_t number,
               uint64_t payload_hash) {
  Trailer trailer{key, number, kTrailerMagic, 0};
  trailer.checksum = checksum(payload_hash, trailer);
  std::memcpy(part + part_bytes, &trailer, sizeof trailer);
}

void zero_padding(std::byte* part, uint32_t part_bytes) {
  const uint64_t end = uint64_t{part_bytes} + sizeof(Trailer);
  std::memset(part + end, 0, align_up(end) - end);
}

bool part_is_sound(const std::byte* part, uint32_t part_bytes, Key key, uint32_t number) {
  const Trailer trailer = trailer_of(part, part_bytes);
  return trailer.key == key && trailer.part == number && trailer.magic == kTrailerMagic &&
         trailer.checksum == checksum(hash64(part, part_bytes, 0), trailer);
}

bool payload_matches(const std::byte* part, uint32_t part_bytes, const std::byte* payload) {
  const Trailer trailer = trailer_of(part, part_bytes);
  return trailer.checksum == checksum(hash64(payload, part_bytes, 0), trailer);
}

void Record::seal(uint64_t generation, uint32_t slot) {
  version = kPageVersion;
  checksum = hash64(this, offsetof(Record, checksum), generation + slot);
}

bool Record::is_sound(uint64_t generation, uint32_t slot) const {
  return version == kPageVersion &&
         checksum == hash64(this, offsetof(Record, checksum), generation + slot);
}

StoredLabel::StoredLabel(const Label& of_page, Key key)
    : label(of_page), checksum(hash64(&label, sizeof label, key.low)) {}

Label StoredLabel::of(Key key) const {
  return StoredLabel(label, key).checksum == checksum ? label : Label{};
}

std::optional<SlabFile> SlabFile::parse(const std::string& name) {
  SlabFile file;
  const int fields = std::sscanf(name.c_str(), "%16" SCNx64 "-%10ux%2u", &file.generation,
                                 &file.shape.part_bytes, &file.shape.parts);
  const bool ours =
      name == file.slots_name() || name == file.records_name() || name == file.labels_name();
  return fields == 3 && file.shape.valid() && ours ? std::optional(file) : std::nullopt;
}

std::string SlabFile::stem() const {
  char text[48];
  std::snprintf(text, sizeof text, "%016" PRIx64 "-%ux%u", generation, shape.part_bytes,
                shape.parts);
  return text;
}

uint32_t SlabFile::slots_within(uint64_t room_bytes) const {
  const uint64_t each = shape.slot_bytes() + sizeof(Record) + sizeof(StoredLabel);
  uint32_t slots = std::min<uint64_t>(room_bytes / each, kMaxSlots);
  while (bytes(slots) > room_bytes) --slots;
  return slots;
}

}  // namespace ucm
