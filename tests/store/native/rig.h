// A small real store for the native tests.
#pragma once

#include <fcntl.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "store/inspect.h"
#include "store/local_tiers.h"

#define REQUIRE(condition) \
  ((condition) ? void()    \
               : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::abort()))

namespace rig {

using namespace ucm;

inline const Shape kShapes[] = {{1000, 2}, {5000, 3}, {400'000, 3}};

inline Fd fresh_folder(const std::filesystem::path& path) {
  std::filesystem::remove_all(path);
  std::filesystem::create_directories(path);
  return Fd(::open(path.c_str(), O_RDONLY | O_DIRECTORY));
}

inline void make_host(int folder, uint64_t slab_bytes, uint32_t entries) {
  Geometry g;
  g.slabs = 4;
  g.slabs_per_chunk = 2;
  g.slab_bytes = slab_bytes;
  g.data_bytes = g.capacity_bytes = g.slabs * slab_bytes;
  g.entries = entries;
  Table::create(folder, "index", g);
  REQUIRE(reserve_space(open_or_throw(folder, "pages", O_RDWR | O_CREAT).get(),
                        HostTier::pages_bytes(g)) == 0);
}

inline std::shared_ptr<DiskTier> open_disk(int index_folder, int folder, uint64_t bytes,
                                           uint32_t entries, bool direct = false) {
  Geometry g;
  g.slabs = 32;
  g.folders = 1;
  g.slab_bytes = bytes / 8;
  g.data_bytes = g.capacity_bytes = bytes;
  g.entries = entries;
  ::unlinkat(index_folder, "disk", 0);
  Table::create(index_folder, "disk", g);
  auto disk = std::make_shared<DiskTier>(index_folder, "disk", std::vector{folder}, direct);
  Survey survey({folder});
  disk->restore(survey);
  return disk;
}

inline Pages chain(Shape shape, uint64_t name, size_t count, uint32_t begin = 0,
                   uint32_t parts = 0) {
  Pages pages{
      {{shape, 0, shape.parts}, {}, begin, parts ? parts : shape.parts - begin, true}, {}, {}};
  for (uint64_t page = 0; page < count; ++page) {
    const uint64_t seed[] = {name, page, shape.part_bytes};
    pages.keys.push_back(hash128(seed, sizeof seed));
  }
  return pages;
}

inline void put(LocalTiers& local, const Pages& pages, bool commit = true) {
  Reservation reservation = local.reserve(pages, Tier::kHost, 0);
  const Shape shape = pages.shelf.kind.shape;
  for (size_t page = 0; page < reservation.held; ++page) {
    for (uint32_t part = 0; part < shape.parts; ++part) {
      if (!(reservation.claims[page] >> part & 1)) continue;
      std::byte* slot = local.host->slot(reservation.pins.ids[page]);
      std::memset(slot + part * shape.stride(), (pages.keys[page].low + part) & 0xFF,
                  shape.part_bytes);
    }
  }
  if (!commit) return;
  reservation.publish(false);
  local.write_behind(reservation);
}

// Returns how many pages were found, after comparing their first and last bytes if `compare`.
inline size_t get(LocalTiers& local, const Pages& pages, bool compare = true) {
  const auto staging = local.stage(pages);
  for (const int64_t until = now_ns() + 20 * kMillisecond; !staging->done(); ::usleep(20)) {
    if (now_ns() < until) continue;
    staging->cancel(true, SIZE_MAX);
    break;
  }
  Pins pins = Pins::lookup(local.host, pages, true);
  const Shelf& shelf = pages.shelf;
  size_t page = 0;
  for (; page < pins.ids.size() && pins.ids[page] != kNone; ++page) {
    for (uint32_t part = shelf.begin; part < shelf.begin + shelf.count; ++part) {
      const std::byte* data = local.host->slot(pins.ids[page]) + part * shelf.kind.shape.stride();
      const auto expected = static_cast<std::byte>(pages.keys[page].low + part);
      const bool right = data[0] == expected && data[shelf.kind.shape.part_bytes - 1] == expected;
      REQUIRE(right || !compare);
    }
  }
  local.mark_used(pins);
  return page;
}

inline void clear(IndexedTier& tier, uint64_t space = Selection::kAny) {
  if (Eraser eraser(tier, true); eraser) {
    const Selection chosen{space};
    eraser.hide({&chosen, 1});
    eraser.erase(Table::kPatient);
  }
}

inline void require_sound(Table& table) {
  const std::string problem = check_integrity(table);
  if (!problem.empty()) std::fprintf(stderr, "%s\n", problem.c_str());
  REQUIRE(problem.empty());
}

}  // namespace rig
