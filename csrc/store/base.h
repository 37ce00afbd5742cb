// Small things that the whole store uses.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <span>
#include <string>
#include <system_error>
#include <utility>

#include "store/os/clock.h"

namespace ucm {

constexpr uint32_t kNone = 0xFFFFFFFFu;
constexpr uint64_t kAlignment = 4096;

constexpr uint64_t align_up(uint64_t value, uint64_t unit = kAlignment) {
  return (value + unit - 1) / unit * unit;
}

// `count` set bits, from bit `first`.
constexpr uint64_t bit_run(uint32_t first, uint32_t count) {
  return (count >= 64 ? ~0ull : (1ull << count) - 1) << first;
}

[[noreturn]] inline void throw_errno(const std::string& what, int code = errno) {
  throw std::system_error(code, std::generic_category(), what);
}

class Fd {
 public:
  explicit Fd(int fd = -1) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    const int saved = errno;
    if (fd_ >= 0) ::close(fd_);
    errno = saved;
  }
  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

}  // namespace ucm
