// Learns, for each group of pages, how long after a use the next one comes, and from that how long
// the group is worth keeping. A page "waits" from one use to the next, resident or remembered.
//
// Each epoch makes a plan. Every later return scores that plan against LRU, whether it was being
// followed or not, and it is followed only as far as that score warrants.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "policy/groups.h"

namespace ucm::eviction {

// Waits are followed for this many epochs.
constexpr uint32_t kHorizon = 128;

// Ages below 8 epochs have a bin each; then there are four bins to a doubling.
constexpr uint32_t kBins = 24;
constexpr uint32_t bin_of(uint32_t age) {
  if (age < 8) return age;
  const uint32_t shift = std::bit_width(age) - 3;
  return 4 * shift + (age >> shift);
}
constexpr uint32_t bin_start(uint32_t bin) {
  return bin < 8 ? bin : (4 + bin % 4) << (bin / 4 - 1);
}
static_assert(bin_start(kBins) == kHorizon && bin_of(kHorizon - 1) == kBins - 1);

// Ages are in epochs. Zeroed memory is a model that asks for LRU.
class Model {
 public:
  void began(uint32_t group) { ++waiting(group, 0); }

  // The page is lost from sight, which says nothing on whether it will return.
  void lost(uint32_t group, uint32_t age) { end_wait(group, age); }

  // Pages that return with their parent are one piece of evidence, not many.
  void returned(uint32_t group, uint32_t age, bool with_parent) {
    if (!end_wait(group, age)) return;
    ++new_returns_[group][bin_of(age)];
    streak_ = with_parent && group == streak_group_ ? streak_ + 1 : 1;
    streak_group_ = group;
    streaks_[group] += streak_ == 1;
    const float gain = kept(keep_[group], age) - kept(lru_keep_, age);
    (gain > 0 ? wins_ : losses_) += std::abs(gain);
    variance_ += gain * gain * (2.0f * streak_ - 1);  // sums to the square of a streak's gain
  }

  // The group of a new page that has `depth` pages of its run above it.
  uint32_t group_in_run(uint32_t depth) {
    depth_samples_ += depth_samples_ < kDepthSamples;
    mean_depth_ += (depth - mean_depth_) / depth_samples_;
    return depth > mean_depth_ ? kRunDepths : depth > mean_depth_ / 10 ? kRunMiddle : kRunStart;
  }

  // Of two pages, the one with the greater age times haste leaves first.
  float haste(uint32_t group) const { return 1 + extra_haste_[group]; }

  bool has_begun() const { return now_ != 0; }
  void end_epoch(uint32_t residents);

  // Restates all ages in epochs of twice the length. Valid just after `end_epoch`.
  void double_epochs();

 private:
  static constexpr uint32_t kDepthSamples = 4096;
  using Bins = float[kBins];

  static float kept(float keep, uint32_t age) { return std::clamp(keep - age, 0.0f, 1.0f); }

  uint32_t& waiting(uint32_t group, uint32_t age) {
    return waiting_[group][(now_ + age) % kHorizon];
  }

  // False for a wait that began before the model did, or that a mistaken ghost claims.
  bool end_wait(uint32_t group, uint32_t age) {
    if (age >= kHorizon || group >= kGroups || waiting(group, age) == 0) return false;
    --waiting(group, age);
    return true;
  }

  void record_epoch();
  void pooled_rates(uint32_t residents, Bins& rates) const;
  void group_rates(uint32_t group, const Bins& pooled, Bins& rates) const;
  void plan(uint32_t residents);
  void plan_lru(uint32_t residents);
  float trust(uint32_t residents) const;

  uint32_t now_;  // counts down
  float extra_haste_[kGroups];
  float keep_[kGroups], lru_keep_;  // the age up to which the plan, and LRU, hold a page
  float wins_, losses_, variance_;  // of the plans against LRU, in pages
  float mean_depth_;
  uint32_t depth_samples_;
  uint32_t streak_, streak_group_;
  float streaks_[kGroups];
  uint32_t waiting_[kGroups][kHorizon];   // by the epoch in which the wait began
  uint32_t new_returns_[kGroups][kBins];  // in this epoch
  Bins returns_[kGroups];
  Bins exposure_[kGroups];  // page-epochs spent waiting at that age
};

}  // namespace ucm::eviction
