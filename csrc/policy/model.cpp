#include "policy/model.h"

#include <cstring>
#include <numeric>
#include <utility>

namespace ucm::eviction {
namespace {

// Return rates are remembered for twice the horizon, the score against LRU for half of it.
constexpr float kRateMemory = 1 - 0.5f / kHorizon;
constexpr float kScoreMemory = 1 - 2.0f / kHorizon;
// Streaks of evidence at which a group is half believed to differ from the others around an age,
// and at which one bin is half believed to differ from its neighbours.
constexpr float kGroupPrior = 2, kBinPrior = 8;
constexpr float kNeighbourWeight = 0.7f;
// A plan is followed fully when it leads LRU by this many standard deviations,
constexpr float kConvincingLead = 2;
// and without a lead until it has lost this share of the cache's pages to LRU.
constexpr float kHarmlessLoss = 0.002f;
constexpr float kShortestKeep = 0.1f;

// Stops short of denormal numbers, which are slow.
float fade(float value, float memory) { return value > 1e-6f ? value * memory : 0; }

// A wait begins in the middle of its first epoch on average.
constexpr float bin_epochs(uint32_t bin) {
  return bin ? bin_start(bin + 1) - bin_start(bin) : 0.5f;
}

float sum(const float (&bins)[kBins]) { return std::accumulate(bins, bins + kBins, 0.0f); }

// Adds to each bin its neighbours, the weight falling with distance.
void spread(float (&bins)[kBins]) {
  float from_above[kBins] = {};
  for (uint32_t bin = kBins - 1; bin-- > 0;) {
    from_above[bin] = (from_above[bin + 1] + bins[bin + 1]) * kNeighbourWeight;
  }
  float from_below = 0;
  for (uint32_t bin = 0; bin < kBins; ++bin) {
    from_below = from_below * kNeighbourWeight + bins[bin];
    bins[bin] = from_below + from_above[bin];
  }
}

// Turns return rates into hits per page-epoch of space. An age can only be reached through the
// earlier ones, so a rise is averaged with what precedes it, and the result never rises.
void to_worth(float (&bins)[kBins]) {
  struct Span {
    float hits, space;
    uint32_t end;
  } spans[kBins];
  uint32_t count = 0;
  float still_waiting = 1;
  for (uint32_t bin = 0; bin < kBins; ++bin) {
    const float space = still_waiting * bin_epochs(bin) / (1 + bins[bin] * bin_epochs(bin));
    Span span{bins[bin] * space, space, bin + 1};
    still_waiting = std::max(still_waiting - span.hits, 1e-6f);
    while (count && span.hits * spans[count - 1].space >= spans[count - 1].hits * span.space) {
      span.hits += spans[--count].hits;
      span.space += spans[count].space;
    }
    spans[count++] = span;
  }
  for (uint32_t index = 0, bin = 0; index < count; ++index) {
    for (; bin < spans[index].end; ++bin) bins[bin] = spans[index].hits / spans[index].space;
  }
}

}  // namespace

void Model::end_epoch(uint32_t residents) {
  record_epoch();
  plan_lru(residents);
  plan(residents);
  const float followed = trust(residents);
  for (uint32_t group = 0; group < kGroups; ++group) {
    const float planned = lru_keep_ / std::max(keep_[group], kShortestKeep);
    extra_haste_[group] = std::pow(planned, followed) - 1;
  }
  --now_;
  for (uint32_t group = 0; group < kGroups; ++group) waiting(group, 0) = 0;
}

void Model::double_epochs() {
  Model old = *this;
  std::memset(waiting_, 0, sizeof waiting_);
  std::memset(returns_, 0, sizeof returns_);
  std::memset(exposure_, 0, sizeof exposure_);
  for (uint32_t group = 0; group < kGroups; ++group) {
    for (uint32_t age = 0; age < kHorizon; ++age) {
      waiting(group, (age + 1) / 2) += old.waiting(group, age);
    }
    for (uint32_t bin = 0; bin < kBins; ++bin) {
      const uint32_t halved = bin_of((bin_start(bin) + 1) / 2);
      returns_[group][halved] += old.returns_[group][bin];
      exposure_[group][halved] += old.exposure_[group][bin] / 2;
    }
    keep_[group] /= 2;
  }
  lru_keep_ /= 2;
}

void Model::record_epoch() {
  wins_ = fade(wins_, kScoreMemory);
  losses_ = fade(losses_, kScoreMemory);
  variance_ = fade(variance_, kScoreMemory * kScoreMemory);
  for (uint32_t group = 0; group < kGroups; ++group) {
    streaks_[group] = fade(streaks_[group], kRateMemory);
    for (uint32_t bin = 0, age = 0; bin < kBins; ++bin) {
      const uint32_t returns = std::exchange(new_returns_[group][bin], 0);
      uint32_t exposed = returns;
      for (; age < bin_start(bin + 1); ++age) exposed += waiting(group, age);
      const float epochs = exposed * std::min(bin_epochs(bin), 1.0f);
      returns_[group][bin] = fade(returns_[group][bin] + returns, kRateMemory);
      exposure_[group][bin] = fade(exposure_[group][bin] + epochs, kRateMemory);
    }
  }
}

// Returns per page-epoch over all groups. Where nothing was seen, the rate falls with age.
void Model::pooled_rates(uint32_t residents, Bins& rates) const {
  Bins returns = {}, exposure = {};
  for (uint32_t group = 0; group < kGroups; ++group) {
    for (uint32_t bin = 0; bin < kBins; ++bin) {
      returns[bin] += returns_[group][bin];
      exposure[bin] += exposure_[group][bin];
    }
  }
  const float streak = (sum(returns) + 1) / std::accumulate(streaks_, streaks_ + kGroups, 1.0f);
  for (uint32_t bin = 0; bin < kBins; ++bin) {
    rates[bin] = (returns[bin] + streak / (bin_start(bin) + 1)) / (exposure[bin] + residents);
  }
}

// A group's rates differ from the pooled ones only as far as its own evidence goes.
void Model::group_rates(uint32_t group, const Bins& pooled, Bins& rates) const {
  const Bins &returns = returns_[group], &exposure = exposure_[group];
  Bins seen, expected;
  for (uint32_t bin = 0; bin < kBins; ++bin) {
    seen[bin] = returns[bin];
    expected[bin] = exposure[bin] * pooled[bin];
  }
  spread(seen);
  spread(expected);
  const float streak = (sum(returns) + 1) / (streaks_[group] + 1);
  const float group_prior = kGroupPrior * streak, bin_prior = kBinPrior * streak;
  // Until shown otherwise, a page that has returned is the likelier to return again.
  const float presumed = group_prior * (1 + 2 * uses_of_group(group));
  for (uint32_t bin = 0; bin < kBins; ++bin) {
    const float guess = pooled[bin] * (seen[bin] + presumed) / (expected[bin] + group_prior);
    rates[bin] = (returns[bin] + bin_prior) / (exposure[bin] + bin_prior / guess);
  }
}

// Hands out the cache's space to the waiting pages, the worthiest first.
void Model::plan(uint32_t residents) {
  Bins pooled, worth[kGroups];
  pooled_rates(residents, pooled);
  float next_worth[kGroups];
  for (uint32_t group = 0; group < kGroups; ++group) {
    group_rates(group, pooled, worth[group]);
    to_worth(worth[group]);
    for (uint32_t bin = 0; bin < kBins; ++bin) {
      worth[group][bin] = std::min(worth[group][bin], worth[group_above(group)][bin]);
    }
    next_worth[group] = worth[group][0];
  }
  uint32_t ages[kGroups] = {};
  std::fill_n(keep_, kGroups, 0);
  for (uint32_t room = residents;;) {
    uint32_t group = 0;
    for (uint32_t other = 1; other < kGroups; ++other) {
      const bool tied = next_worth[other] == next_worth[group];
      if (tied ? ages[other] < ages[group] : next_worth[other] > next_worth[group]) group = other;
    }
    uint32_t& age = ages[group];
    if (age == kHorizon) return;
    for (const uint32_t end = bin_start(bin_of(age) + 1); age < end; ++age) {
      if (waiting(group, age) >= room) {
        keep_[group] = age + float(room) / waiting(group, age);
        return;
      }
      room -= waiting(group, age);
    }
    keep_[group] = age;
    next_worth[group] = age < kHorizon ? worth[group][bin_of(age)] : -1;
  }
}

void Model::plan_lru(uint32_t residents) {
  lru_keep_ = kHorizon;
  for (uint32_t age = 0, room = residents; age < kHorizon; ++age) {
    uint32_t pages = 0;
    for (uint32_t group = 0; group < kGroups; ++group) pages += waiting(group, age);
    if (pages >= room) {
      lru_keep_ = age + float(room) / pages;
      return;
    }
    room -= pages;
  }
}

// From 0, which is LRU exactly, to 1. A harmless plan is followed before it has won anything, or
// the first scan would flush the cache.
float Model::trust(uint32_t residents) const {
  const float lead = (wins_ - losses_) / std::sqrt(variance_ + 1);
  const float harmless = 1 - losses_ / (kHarmlessLoss * residents);
  return std::clamp(std::max(lead / kConvincingLead, harmless), 0.0f, 1.0f);
}

}  // namespace ucm::eviction
