#include "store/survey.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <memory>

#include "store/files.h"

namespace ucm {
namespace {

std::vector<SlabFile> list_slabs(int folder) {
  const int fd = ::openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(fd < 0 ? nullptr : ::fdopendir(fd), ::closedir);
  if (!listing) throw_errno("cannot list the SSD folder");
  std::vector<SlabFile> slabs;
  while (const dirent* item = ::readdir(listing.get())) {
    if (const auto slab = SlabFile::parse(item->d_name)) slabs.push_back(*slab);
  }
  return slabs;
}

}  // namespace

Survey::Survey(const std::vector<int>& folders) {
  for (uint32_t lane = 0; lane < folders.size(); ++lane) {
    for (const SlabFile& layout : list_slabs(folders[lane])) {
      struct stat status{};
      if (::fstatat(folders[lane], layout.name().c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0)
        continue;
      const uint64_t bytes = status.st_size;
      if (S_ISREG(status.st_mode))
        files.push_back({layout, lane, layout.slots_within(bytes), bytes, 0});
    }
  }
  uint64_t slots = 0;
  for (const File& file : files) slots += file.slots;
  pages.reserve(std::min<uint64_t>(slots, 1 << 22));

  std::vector<Record> records;
  for (uint32_t index = 0; index < files.size(); ++index) {
    File& file = files[index];
    const Fd fd = open_in(folders[file.lane], file.layout.name(), O_RDONLY);
    if (!fd && errno != ENOENT) throw_errno("cannot open " + file.layout.name());
    ::posix_fadvise(fd.get(), 0, 0, POSIX_FADV_RANDOM);  // no read-ahead into the slots
    if (file.bytes > 0 && file.bytes < file.layout.slot_offset(0))
      damaged.push_back({{}, index, kNone});
    records.resize(std::min<uint64_t>(file.layout.records, file.bytes / sizeof(Record)));
    if (read_all(fd.get(), records.data(), records.size() * sizeof(Record), 0) != 0) continue;
    for (uint32_t slot = 0; slot < records.size(); ++slot) {
      if (slot >= file.slots || !records[slot].is_sound(file.layout.generation, slot)) {
        if (records[slot].key || records[slot].checksum != 0)
          damaged.push_back({records[slot], index, slot});
        continue;
      }
      pages.push_back({records[slot], index, slot});
      file.newest_us = std::max(file.newest_us, records[slot].used_us);
    }
  }
}

}  // namespace ucm
