// Whole-tier work on SSD: reopening and erasing.
#include <fcntl.h>

#include <numeric>

#include "store/disk/disk.h"

namespace ucm {
namespace {

void cut_to(int folder, const std::string& name, uint64_t bytes) {
  const Fd fd = open_in(folder, name, O_WRONLY);
  if (!fd && errno == ENOENT) return;
  if (!fd || (file_size(fd.get()) > bytes && ::ftruncate(fd.get(), bytes) != 0))
    throw_errno("cannot shorten " + name);
}

// Returns 0 or an errno. The file keeps its size, and its room if the file system allows.
int zero_range(int folder, const std::string& name, uint64_t begin, uint64_t end) {
  const Fd fd = open_in(folder, name, O_WRONLY);
  if (!fd) return errno == ENOENT ? 0 : errno;
  end = std::min(end, file_size(fd.get()));
  if (begin >= end) return 0;
  if (::fallocate(fd.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, begin, end - begin) == 0) {
    reserve_space(fd.get(), end, begin);
    return 0;
  }
  const Mapping zeros(-1, 1 << 20);
  for (; begin < end; begin += zeros.size()) {
    if (const int error =
            write_all(fd.get(), zeros.data(), std::min(zeros.size(), end - begin), begin))
      return error;
  }
  return 0;
}

}  // namespace

bool DiskTier::restore(Survey& survey) {
  // Nobody can join until this returns, so the lock keeps nobody waiting.
  const Table::Lock lock(table, Table::kPatient);
  if (!lock) throw_errno("cannot lock the SSD index", ETIMEDOUT);

  uint64_t found_bytes = 0;
  for (const Survey::File& file : survey.files) found_bytes += file.layout.bytes(file.slots, 0);
  // A tier that version 1 filled to its cap has no room for labels, and must still open whole.
  const bool all_fit = found_bytes <= table.geometry.data_bytes;
  std::vector<uint32_t> files(survey.files.size());
  std::iota(files.begin(), files.end(), 0);
  // Ties go by file: those written first hold the first pages of their prefixes.
  std::vector<uint64_t> oldest_us(files.size(), ~0ull);
  for (const Survey::Page& page : survey.pages)
    oldest_us[page.file] = std::min(oldest_us[page.file], page.record.used_us);
  if (survey.pages.size() > table.geometry.entries) survey.credit_heads();
  std::ranges::sort(
      files, {}, [&](uint32_t i) { return std::pair(~survey.files[i].newest_us, oldest_us[i]); });
  std::vector<uint32_t> slabs(files.size(), kNone);
  for (const uint32_t index : files) {
    const Survey::File& file = survey.files[index];
    const int folder = folders_[file.folder].get();
    const uint32_t slots = file.newest_us == 0 ? 0 : file.slots;
    if (slots > 0) slabs[index] = table.slabs.restore(file.layout, file.folder, slots);
    if (slabs[index] == kNone) {
      delete_slab(folder, file.layout);
      continue;
    }
    cut_to(folder, file.layout.records_name(), slots * sizeof(Record));
    cut_to(folder, file.layout.labels_name(), slots * sizeof(StoredLabel));
    cut_to(folder, file.layout.slots_name(), slots * file.layout.shape.slot_bytes());
  }

  // Oldest first, so that the policy sees the pages in the order in which they were last used.
  std::vector<std::pair<uint64_t, uint32_t>> order;
  order.reserve(survey.pages.size());
  for (uint32_t index = 0; index < survey.pages.size(); ++index) {
    const Survey::Page& page = survey.pages[index];
    const uint32_t slab = slabs[page.file];
    if (slab != kNone && page.slot < table.all_slabs[slab].slots)
      order.emplace_back(page.record.used_us, index);
  }
  std::ranges::stable_sort(order, {}, &std::pair<uint64_t, uint32_t>::first);
  const auto kept = std::span(order).last(std::min<size_t>(order.size(), table.geometry.entries));
  std::vector<uint32_t> ids(kept.size());
  const auto page_at = [&](size_t i) -> const Survey::Page& {
    return survey.pages[kept[std::min(i, kept.size() - 1)].second];
  };
  for (size_t i = 0; i < kept.size(); ++i) {
    __builtin_prefetch(&page_at(i + 32));
    table.index.prefetch(page_at(i + 16).record.key);
    ids[i] = table.index.restore(slabs[page_at(i).file], page_at(i).slot, page_at(i).record,
                                 {page_at(i).label, page_at(i).own_used_us});
  }
  for (size_t i = 0; i < kept.size(); ++i) {
    const Key wanted = page_at(i).record.parent;
    if (!wanted || !table.is_live(ids[i])) continue;
    const bool follows = i > 0 && page_at(i - 1).record.key == wanted &&
                         table.is_live(ids[i - 1]) &&
                         table.entry(ids[i - 1]).size_class == table.entry(ids[i]).size_class;
    const uint32_t parent = follows ? ids[i - 1] : table.index.find(table.kind_of(ids[i]), wanted);
    if (parent != kNone) table.policy.adopt(ids[i], parent);
  }
  table.slabs.rebuild_slots();
  return all_fit;
}

// The records go first, so that a process that is killed here leaves no page half erased.
int DiskTier::zero_slots(uint32_t index, uint32_t begin, uint32_t end) {
  const Slab& slab = table.all_slabs[index];
  const std::pair<std::string, uint64_t> files[] = {
      {slab.file.records_name(), sizeof(Record)},
      {slab.file.labels_name(), sizeof(StoredLabel)},
      {slab.file.slots_name(), slab.file.shape.slot_bytes()}};
  end = std::min(end, slab.slots);
  for (const auto& [name, unit] : files) {
    if (const int error = zero_range(folders_[slab.folder].get(), name, begin * unit, end * unit))
      return error;
  }
  return 0;
}

}  // namespace ucm
