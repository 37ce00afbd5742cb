// Whose pages are, which of them are kept, when they expire, and which a clear forbids.
#pragma once

#include <array>

#include "store/index/view.h"

namespace ucm {

// What one process applies when it uses and evicts pages.
struct Rules {
  uint32_t ttl_s = 0;       // 0 for none
  double keep_share = 1;    // of the tier
  double tenant_share = 1;  // of the tier
};

// Every call needs the table's lock.
class Retention : IndexView {
 public:
  explicit Retention(const IndexView& view) : IndexView(view) {}

  // Adds a page that has entered to the sums, or with a `sign` of -1 takes it off.
  void count(uint32_t id, int sign);
  void set_life(uint32_t id, const Life& life);
  // The page is written or hit at `now_us`. It takes from `wished` what its label lacks, and a
  // later time to be kept until if the share of kept pages allows.
  void note_use(uint32_t id, const Label& wished, uint64_t now_us);
  // A new page takes the life of its copy in another tier, and is kept if the share allows. Any
  // other takes only the tenant, if it has none.
  void inherit(uint32_t id, Life copy, bool is_new);

  bool may_expire() const { return rules.ttl_s != 0 || header.has_ttls != 0; }
  bool has_expired(uint32_t id, uint64_t now_us) const;
  // Whether eviction must spare the page.
  bool is_kept(uint32_t id) const {
    return header.kept_pages != 0 && label(id).keep_until_s != 0 && fits_keep_share(0, 0);
  }
  // These are asked only when the tier is full, so what is in use is what the tier can hold.
  bool is_over_share(uint64_t tenant) const;
  bool is_any_over_share() const;

  // Forbids storing the selected pages to every request that arrives before `lift_bars`.
  void bar(std::span<const Selection> selections);
  void lift_bars();
  bool is_barred(uint32_t space, uint64_t tenant, uint64_t asked_us) const;

  void rebuild();

  Rules rules;  // set before any other thread uses the table
  std::atomic<uint64_t> ignored_keeps{0};

 private:
  bool fits_keep_share(uint64_t more_pages, uint64_t more_bytes) const;
  std::array<uint64_t*, 2> tenant_counters(uint64_t tenant) const;
  uint64_t share_bytes() const { return rules.tenant_share * header.used_bytes; }
};

}  // namespace ucm
