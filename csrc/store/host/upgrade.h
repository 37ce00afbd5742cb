// Takes over the RAM tier of format version 1, so that an upgrade moves none of its pages.
#pragma once

#include <string>

#include "store/index/layout.h"

namespace ucm {

// Makes an index of the current format for the pages that the old one names, and returns its
// geometry. Returns nothing if the old file is no whole RAM index. Nobody may be using that.
std::optional<Geometry> upgrade_index(int old_folder, const std::string& old_name, int folder,
                                      const std::string& name);

}  // namespace ucm
