// How a read of a prefix into RAM stands or has ended, from the native threads to the log.
#pragma once

#include <cstdint>

namespace ucm {

// Of several outcomes, the lowest counts. Only Python sets the first four.
enum class Outcome : uint8_t {
  kGivenUp,
  kTimeout,
  kPending,
  kSlower,     // reading would take longer than recomputing
  kIoError,    // a page could not be read
  kCorrupt,    // a page failed its checksum, or its file is missing
  kAbandoned,  // another request was reading a page, and gave up or died
  kEvicted,    // a page left its tier before it was read
  kNoRoom,     // RAM had no room for a page
  kWhole,
};

}  // namespace ucm
