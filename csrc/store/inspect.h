// Counting and checking what the tiers hold, for the command line.
#pragma once

#include <map>

#include "store/disk/disk.h"
#include "store/host/host.h"

namespace ucm {

// Pages and bytes, by namespace tag or by tenant.
using Counts = std::map<uint64_t, std::pair<uint64_t, uint64_t>>;
struct Usage {
  Counts namespaces, tenants, kept_by_tenant;
};
// A server asks for no tenants, since clients choose how many there are.
Usage usage(Table& table, bool by_tenant);
Usage usage(const Survey& survey);

// Empty if the derived state of the index agrees with its entries; else what is wrong. For tests.
std::string check_integrity(Table& table);

struct Checked {
  uint64_t pages = 0, bad = 0, bytes = 0;
  std::vector<Survey::Page> bad_on_disk;
};

// Checks the entries with ids in [begin, end). `repair` drops the bad ones.
Checked check_host(HostTier& host, uint32_t begin, uint32_t end, bool repair);
// Checks [begin, end) of the survey's pages followed by its damaged records.
Checked check_disk(const Survey& survey, const std::vector<int>& folders, size_t begin, size_t end);
// Drops what a check found bad.
void repair_disk(const Survey& survey, const std::vector<int>& folders, const Checked& checked,
                 DiskTier& disk);

}  // namespace ucm
