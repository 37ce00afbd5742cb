// What the SSD folders hold, read from file names and records alone. It changes nothing, so it is
// safe beside running servers.
#pragma once

#include <deque>
#include <vector>

#include "store/format.h"

namespace ucm {

struct Survey {
  struct File {
    SlabFile layout;
    uint32_t folder;
    uint32_t slots;  // whole ones
    uint64_t newest_us;
  };
  struct Page {
    Record record;
    uint32_t file;
    uint32_t slot;
    Label label{};
    uint64_t own_used_us = record.used_us;  // before `credit_heads`
  };

  explicit Survey(const std::vector<int>& folders);
  // Makes each page as recent as the newest that follows it in a prefix: a shared head that is
  // only ever hit on the device has the oldest record, and is worth the most.
  void credit_heads();
  Kind kind_of(const Page& page) const {
    return {files[page.file].layout.shape, page.record.first_part, page.record.space};
  }

  std::vector<File> files;
  std::deque<Page> pages;
  // Records that are garbled or have no slot.
  std::vector<Page> damaged;
};

}  // namespace ucm
