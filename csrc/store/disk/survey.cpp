#include "store/disk/survey.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <unordered_map>

#include "store/os/files.h"

namespace ucm {
namespace {

std::vector<SlabFile> list_slabs(int folder) {
  const int fd = ::openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(fd < 0 ? nullptr : ::fdopendir(fd), ::closedir);
  if (!listing) throw_errno("cannot list the SSD folder");
  std::vector<SlabFile> slabs;
  while (const dirent* item = ::readdir(listing.get())) {
    const auto slab = SlabFile::parse(item->d_name);
    if (slab && std::ranges::find(slabs, *slab) == slabs.end()) slabs.push_back(*slab);
  }
  return slabs;
}

// How many whole units a file holds; none if it is missing or not a plain file.
uint32_t units_in(int folder, const std::string& name, uint64_t unit_bytes) {
  struct stat status{};
  if (::fstatat(folder, name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0 && errno != ENOENT) {
    throw_errno("cannot look at " + name);
  }
  const uint64_t units = S_ISREG(status.st_mode) ? status.st_size / unit_bytes : 0;
  return std::min<uint64_t>(units, SlabFile::kMaxSlots);
}

template <class Row>
std::vector<Row> read_rows(int folder, const std::string& name) {
  std::vector<Row> records(units_in(folder, name, sizeof(Row)));
  if (records.empty()) return {};
  const Fd fd = open_in(folder, name, O_RDONLY);
  const int error =
      fd ? read_all(fd.get(), records.data(), records.size() * sizeof(Row), 0) : errno;
  if (error == ENOENT || error == ENODATA) return {};
  // A read error must not look like an empty slab, because empty slabs are deleted.
  if (error != 0) throw_errno("cannot read " + name, error);
  return records;
}

}  // namespace

Survey::Survey(const std::vector<int>& folders) {
  for (uint32_t folder = 0; folder < folders.size(); ++folder) {
    for (const SlabFile& layout : list_slabs(folders[folder])) {
      // Records first: beside a running server, a slot is there before its record.
      const auto records = read_rows<Record>(folders[folder], layout.records_name());
      const auto labels = read_rows<StoredLabel>(folders[folder], layout.labels_name());
      const uint32_t slots =
          units_in(folders[folder], layout.slots_name(), layout.shape.slot_bytes());
      const uint32_t index = files.size();
      File& file = files.emplace_back(File{layout, folder, slots, 0});
      // A page that a server has erased since its record was read has no label either.
      std::optional<std::vector<Record>> later;
      const auto is_erased = [&](uint32_t slot) {
        if (!later) later = read_rows<Record>(folders[folder], layout.records_name());
        return slot >= later->size() || (*later)[slot].key != records[slot].key;
      };
      for (uint32_t slot = 0; slot < records.size(); ++slot) {
        const Record& record = records[slot];
        if (slot < slots && record.is_sound(layout.generation, slot)) {
          const Label label = slot < labels.size() ? labels[slot].of(record.key) : Label{};
          if (label.tenant == 0 && is_erased(slot)) continue;
          pages.push_back({record, index, slot, label});
          file.newest_us = std::max(file.newest_us, record.used_us);
        } else if (record.key || record.checksum != 0) {
          damaged.push_back({record, index, slot});
        }
      }
    }
  }
}

void Survey::credit_heads() {
  std::unordered_map<uint64_t, Page*> by_key;
  std::vector<Page*> newest_first;
  for (Page& page : pages) by_key[page.record.key.low] = newest_first.emplace_back(&page);
  std::ranges::sort(newest_first, std::greater{}, [](Page* page) { return page->record.used_us; });
  for (const Page* page : newest_first) {
    const uint64_t used_us = page->record.used_us;
    for (auto up = by_key.find(page->record.parent.low); up != by_key.end();) {
      Page& parent = *up->second;
      if (parent.record.used_us >= used_us) break;
      parent.record.used_us = used_us;
      files[parent.file].newest_us = std::max(files[parent.file].newest_us, used_us);
      up = by_key.find(parent.record.parent.low);
    }
  }
}

}  // namespace ucm
