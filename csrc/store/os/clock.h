// The store's clocks. Tests can move the two that say how old something is, but never a timeout.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace ucm {

constexpr int64_t kMillisecond = 1'000'000;
constexpr uint64_t kSecondUs = 1'000'000;

// For timeouts and pauses. It is monotonic.
inline int64_t now_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

// For times that are stored: microseconds since 1970.
uint64_t wall_us();
// For waits that are noted in an index, and so end with it. It is monotonic.
int64_t uptime_ns();

// From now on, this process adds to `wall_us` and `uptime_ns` the microseconds that the file holds
// at that moment, as a signed 64-bit number. Without a path it adds nothing.
void follow_clock(const std::optional<std::string>& path);

}  // namespace ucm
