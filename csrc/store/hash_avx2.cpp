// Built with -mavx2 on x86-64, and called only where the processor has it.
#define XXH_INLINE_ALL
#define XXH_PREFETCH_DIST 4096
#include <xxhash.h>

namespace ucm {

uint64_t hash64_avx2(const void* data, size_t size, uint64_t seed) {
  return XXH3_64bits_withSeed(data, size, seed);
}

}  // namespace ucm
