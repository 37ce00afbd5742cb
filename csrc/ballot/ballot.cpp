// ucm.integration.sglang._ballot: an all-reduce of a few integers, for processes that share memory.
//
// In each round every rank writes its votes into a slot of its own. The last to arrive closes the
// round, and then each reads all slots. A rank that has waited for long calls the round off,
// and all ranks are told to repeat it over the network. So a dead or stuck rank is found out by the
// engine's own collective, with that one's timeout and message.
#include <linux/futex.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <ctime>

namespace nb = nanobind;

namespace ucm {
namespace {

constexpr time_t kPatienceS = 1;

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

// Shared memory starts as zeros. It holds a Header, and then two slots for each rank.
struct alignas(64) Header {
  std::atomic<uint64_t> arrivals;  // in all rounds so far
  std::atomic<uint32_t> verdict;   // twice the last decided round, plus 1 if it was called off
};

// Rounds use a rank's two slots in turn, since no rank can get two rounds ahead of another.
struct alignas(64) Slot {
  uint64_t size_bytes;
  std::byte votes[(32 << 10) - sizeof(uint64_t)];
};

class Ballot {
 public:
  static size_t size_bytes(size_t ranks) { return sizeof(Header) + 2 * ranks * sizeof(Slot); }

  Ballot(Array<uint8_t> memory, size_t rank, size_t ranks)
      : memory_(memory), rank_(rank), ranks_(ranks) {
    if (rank >= ranks || memory.size() != size_bytes(ranks)) {
      throw nb::value_error("the memory does not suit these ranks");
    }
  }

  // Replaces each vote with the least of all ranks. False, on every rank, leaves them unchanged.
  template <class T>
  bool minimum(Array<T> votes) {
    closed_ += 2;
    Slot* slots = reinterpret_cast<Slot*>(&header() + 1) + (closed_ & 2 ? ranks_ : 0);
    const size_t size = slots[rank_].size_bytes = votes.nbytes();
    const bool fits = size <= sizeof slots->votes;
    if (fits) std::copy_n(votes.data(), votes.size(), reinterpret_cast<T*>(slots[rank_].votes));
    const auto differs = [size](const Slot& slot) { return slot.size_bytes != size; };
    if (!meet() || !fits || std::any_of(slots, slots + ranks_, differs)) return false;
    for (size_t rank = 0; rank < ranks_; ++rank) {
      const T* theirs = reinterpret_cast<const T*>(slots[rank].votes);
      std::transform(theirs, theirs + votes.size(), votes.data(), votes.data(), std::ranges::min);
    }
    return true;
  }

 private:
  Header& header() { return *reinterpret_cast<Header*>(memory_.data()); }
  bool is_open(uint32_t verdict) const { return (verdict | 1) == closed_ - 1; }

  // Whether the round was closed. A verdict on the next round shows that too: had this one been
  // called off, no rank could have gone on without this one.
  bool meet() {
    if (++header().arrivals % ranks_ == 0) {
      decide(closed_);
    } else {
      wait();
    }
    return header().verdict != closed_ + 1;
  }

  void wait() {
    const nb::gil_scoped_release release;
    timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += kPatienceS;
    for (uint32_t seen; is_open(seen = header().verdict);) {
      if (futex(FUTEX_WAIT_BITSET, seen, &deadline) < 0 && errno != EAGAIN && errno != EINTR) {
        decide(closed_ + 1);
      }
    }
  }

  // Only the first decision on a round counts.
  void decide(uint32_t verdict) {
    uint32_t seen = header().verdict;
    if (is_open(seen) && header().verdict.compare_exchange_strong(seen, verdict)) {
      futex(FUTEX_WAKE, INT_MAX, nullptr);
    }
  }

  long futex(int operation, uint32_t value, const timespec* deadline) {
    return syscall(SYS_futex, &header().verdict, operation, value, deadline, nullptr,
                   FUTEX_BITSET_MATCH_ANY);
  }

  Array<uint8_t> memory_;
  size_t rank_, ranks_;
  uint32_t closed_ = 0;  // the verdict that closes the current round
};

}  // namespace
}  // namespace ucm

NB_MODULE(_ballot, module) {
  using ucm::Ballot;
  nb::class_<Ballot>(module, "Ballot")
      .def(nb::init<ucm::Array<uint8_t>, size_t, size_t>(), nb::arg().noconvert(), nb::arg(),
           nb::arg())
      .def_static("size_bytes", &Ballot::size_bytes)
      .def("minimum", &Ballot::minimum<int32_t>, nb::arg().noconvert())
      .def("minimum", &Ballot::minimum<int64_t>, nb::arg().noconvert())
      .def("minimum", [](Ballot&, nb::handle) { return false; });  // any other kind of number
}
