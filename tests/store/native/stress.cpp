// Every operation of the core from several threads at once, for the sanitizers to watch.
// Usage: stress FOLDER STEPS
#include <random>
#include <thread>

#include "rig.h"

using namespace rig;

namespace {

size_t work(LocalTiers& local, DiskTier& disk, uint64_t seed, int steps) {
  std::mt19937_64 random(seed);
  size_t found = 0;
  for (int step = 0; step < steps; ++step) {
    const Shape shape = kShapes[random() % 50 == 0 ? 2 : random() % 2];
    const Pages pages = chain(shape, random() % 60, 1 + random() % 8, random() % 3 == 0);
    const uint64_t action = random() % 200;
    if (action < 80) put(local, pages, action > 8);
    if (action >= 80 && action < 180) found += get(local, pages);
    if (action >= 180 && action < 190) local.stage(pages);
    if (action >= 190 && action < 196) local.locate(pages);
    if (action == 196) clear(*local.host, shape.parts);
    if (action == 197) clear(disk, shape.parts);
    if (action == 198) REQUIRE(check_host(*local.host, 0, 64, false).bad == 0);
    if (action == 199) require_sound(local.host->table);
  }
  return found;
}

}  // namespace

int main(int, char** argv) {
  const std::filesystem::path root = argv[1];
  const Fd ram = fresh_folder(root / "ram"), ssd = fresh_folder(root / "ssd");
  make_host(ram.get(), 1'228'800, 512);
  for (int round = 0; round < 2; ++round) {
    LocalTiers local(std::make_shared<HostTier>(ram.get(), "index", "pages"), 3);
    const auto disk = open_disk(ram.get(), ssd.get(), 8 << 20, 1024, round == 1);
    local.set_disk(disk);
    std::atomic<size_t> found{0};
    {
      std::vector<std::jthread> threads;
      for (int seed = 0; seed < 4; ++seed) {
        threads.emplace_back(
            [&, seed] { found += work(local, *disk, round * 4 + seed, std::atoi(argv[2])); });
      }
    }
    while (!local.flush(0) ||
           local.host->table.total(&Load::pinned_pages) + disk->table.total(&Load::pinned_pages) >
               0)
      ::usleep(1000);
    require_sound(local.host->table);
    require_sound(disk->table);
    const Survey survey({ssd.get()});
    REQUIRE(check_disk(survey, {ssd.get()}, 0, kNone).bad == 0);
    REQUIRE(found > 0 && disk->table.counters.read_bytes > 0 && disk->table.counters.corrupt == 0);
    REQUIRE(local.host->table.counters.evictions > 0);
  }
  const Fd resized = fresh_folder(root / "resized");
  make_host(resized.get(), 65'536, 64);
  HostTier from(ram.get(), "index", "pages"), to(resized.get(), "index", "pages");
  to.absorb(from);
  require_sound(to.table);
  REQUIRE(check_host(to, 0, 64, false).bad == 0);
  std::puts("sound");
}
