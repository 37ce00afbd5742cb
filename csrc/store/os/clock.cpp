#include "store/os/clock.h"

#include <fcntl.h>

#include <atomic>

#include "store/os/files.h"

namespace ucm {
namespace {

using Shift = std::atomic<int64_t>;

const Shift kNoShift{0};
std::atomic<const Shift*> followed_shift{&kNoShift};

int64_t shift_us() { return *followed_shift.load(); }

}  // namespace

uint64_t wall_us() {
  const auto since = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(since).count() + shift_us();
}

int64_t uptime_ns() { return now_ns() + 1000 * shift_us(); }

void follow_clock(const std::optional<std::string>& path) {
  if (!path) {
    followed_shift = &kNoShift;
    return;
  }
  const Fd fd = open_or_throw(AT_FDCWD, *path, O_RDWR);
  if (file_size(fd.get()) != sizeof(Shift)) throw_errno(*path + " must hold 8 bytes", EINVAL);
  // Never unmapped, because another thread may be reading the time.
  const auto* file = new Mapping(fd.get(), sizeof(Shift));
  followed_shift = reinterpret_cast<const Shift*>(file->data());
}

}  // namespace ucm
