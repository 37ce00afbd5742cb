// Builds csrc/transfer/kernels.cu for the CPU: one thread after another, with checked accesses.
#include <cstdint>
#include <cstring>
#include <string_view>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

namespace {

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct Dim {
  unsigned x;
};

// Registered memory has a device address that differs from its host address: the number of the
// registration, from 1, is in the top 16 bits.
constexpr int kTagShift = 48;

struct Range {
  uint64_t begin, end;  // equal once unregistered
};

struct Counters {
  int64_t illegal, accesses_of_16_bytes, narrower_accesses;
};

Dim threadIdx, blockIdx, gridDim;
const Range* ranges;
uint64_t range_count;
Counters* counters;

// The host address of an access, or null for one that a GPU would not survive.
void* translate(const void* pointer, size_t size) {
  const auto tagged = reinterpret_cast<uint64_t>(pointer);
  const uint64_t tag = tagged >> kTagShift, address = tagged - (tag << kTagShift);
  bool legal = address % size == 0 && tag <= range_count;
  if (legal && tag) legal = ranges[tag - 1].begin <= address && address + size <= ranges[tag - 1].end;
  for (uint64_t i = 0; !tag && i < range_count; ++i) {
    legal &= address < ranges[i].begin || ranges[i].end <= address;
  }
  ++(!legal ? counters->illegal
            : size == 16 ? counters->accesses_of_16_bytes : counters->narrower_accesses);
  return legal ? reinterpret_cast<void*>(address) : nullptr;
}

template <typename Word>
Word __ldcs(const Word* pointer) {
  Word word{};
  if (const void* source = translate(pointer, sizeof word)) std::memcpy(&word, source, sizeof word);
  return word;
}

template <typename Word>
void __stcs(Word* pointer, Word word) {
  if (void* target = translate(pointer, sizeof word)) std::memcpy(target, &word, sizeof word);
}

template <typename... Parameters>
bool run(void (*kernel)(Parameters...), unsigned threads, const int64_t* words, size_t count) {
  static_assert(((sizeof(Parameters) == 8) && ...));
  if (count != sizeof...(Parameters)) return false;
  // Backwards, so that a kernel which relied on the order of its threads would go wrong.
  for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {
    for (threadIdx.x = threads; threadIdx.x-- > 0;) {
      [&]<size_t... kI>(std::index_sequence<kI...>) {
        kernel((Parameters)words[kI]...);
      }(std::index_sequence_for<Parameters...>{});
    }
  }
  return true;
}

}  // namespace

#include "kernels.cu"

extern "C" bool launch(const char* kernel, unsigned blocks, unsigned threads, const int64_t* words,
                       size_t count, const void* registered, size_t registered_count, void* totals) {
  using namespace ucm::transfer;
  gridDim.x = blocks;
  ranges = static_cast<const Range*>(registered);
  range_count = registered_count;
  counters = static_cast<Counters*>(totals);
  const std::string_view name = kernel;
  if (threads != kThreads || blocks == 0) return false;
  if (name == "resolve") return run(resolve, threads, words, count);
  if (name == "scatter") return run(scatter, threads, words, count);
  return name == "gather" && run(gather, threads, words, count);
}
