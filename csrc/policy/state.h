// The policy's memory:  State | Node[entries] | history buckets.
// It is shared between processes, so a change here is a change of the store's format.
#pragma once

#include <cstdint>

#include "policy/model.h"
#include "policy/policy.h"

namespace ucm::eviction {

// Links hold id + 1, so that zeroed memory is empty and kNone is stored as 0.
class Link {
 public:
  operator uint32_t() const { return stored_ - 1; }
  Link& operator=(uint32_t id) {
    stored_ = id + 1;
    return *this;
  }

 private:
  uint32_t stored_;
};

enum class Place : uint8_t {
  kAbsent,
  kQueued,   // in its group's list, which is in order of last use
  kParked,   // in no list: its turn came while it had children, and comes again when they are gone
  kRefused,  // in its class's refused list: its turn came while it was pinned
};

struct Node {
  Link older, newer;
  Link parent;  // counts only while the parent's generation is `parent_generation`
  uint32_t children;
  uint32_t stamp;  // the clock at the last use
  uint16_t generation, parent_generation;
  Place place : 2;
  uint8_t size_class : 6;
  uint8_t uses;
  uint16_t group : 5;
  uint16_t depth : 11;  // pages above it that had not returned either; saturates
};
static_assert(sizeof(Node) == 28);

struct List {
  Link oldest, newest;
};

struct SizeClass {
  List queues[kGroups];
  List refused;
};

// Size classes beyond this many share what is learned.
constexpr uint32_t kModels = 8;

struct alignas(64) State {
  uint32_t clock;        // admissions so far; wraps
  uint32_t epoch_shift;  // an epoch is kMinEpoch << epoch_shift admissions
  uint32_t has_history;  // nothing has been put into the history while this is 0
  Link last_returned;
  uint32_t residents[kModels];
  SizeClass classes[Policy::kClasses];
  Model models[kModels];

  static constexpr uint32_t kMinEpochBits = 3;
  uint32_t epoch_bits() const { return kMinEpochBits + epoch_shift; }
  uint32_t epoch() const { return clock >> epoch_bits(); }
};

}  // namespace ucm::eviction
