#include "policy/model.h"

namespace ucm::eviction {

void Model::end_epoch(uint32_t) {
  ++now_;
  for (uint32_t group = 0; group < kGroups; ++group) waiting(group, 0) = 0;
}

}  // namespace ucm::eviction
