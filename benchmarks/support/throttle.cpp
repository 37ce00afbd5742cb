// Preloaded into a process, makes the files under $THROTTLED_DIR one device of a fixed speed.
// The file $THROTTLED_DIR/speed holds a Device, which all processes share.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdarg>
#include <cstdlib>
#include <string>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;

struct Device {
  std::atomic<int64_t> bytes_per_s;  // 0 is unlimited
  std::atomic<int64_t> free_at_ns;
};

Device* map_device(const std::string& folder) {
  const int fd = open((folder + "/speed").c_str(), O_RDWR | O_CLOEXEC);
  void* data = mmap(nullptr, sizeof(Device), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (data == MAP_FAILED) std::abort();
  close(fd);
  return static_cast<Device*>(data);
}

// When a read that starts now has had its turn.
Clock::time_point take_turn(int fd, size_t size) {
  const char* folder = size >= 8192 ? std::getenv("THROTTLED_DIR") : nullptr;
  char path[4096] = {};
  const std::string link = "/proc/self/fd/" + std::to_string(fd);
  if (!folder || readlink(link.c_str(), path, sizeof path - 1) < 0) return {};
  if (std::string(path).rfind(folder, 0) != 0) return {};
  static Device* const device = map_device(folder);
  const int64_t speed = device->bytes_per_s, now = Clock::now().time_since_epoch().count();
  if (speed == 0) return {};
  int64_t free_at = device->free_at_ns, end;
  do {
    end = std::max(free_at, now) + static_cast<int64_t>(size * 1e9 / speed);
  } while (!device->free_at_ns.compare_exchange_weak(free_at, end));
  return Clock::time_point(Clock::duration(end));
}

template <typename... Rest>
ssize_t slowly(void* function, size_t size, int fd, Rest... rest) {
  const Clock::time_point end = take_turn(fd, size);
  const ssize_t result = reinterpret_cast<ssize_t (*)(int, Rest...)>(function)(fd, rest...);
  if (result > 0) std::this_thread::sleep_until(end);
  return result;
}

size_t total(const iovec* parts, int count) {
  size_t size = 0;
  for (int index = 0; index < count; ++index) size += parts[index].iov_len;
  return size;
}

}  // namespace

extern "C" {

ssize_t pread(int fd, void* data, size_t size, off_t at) {
  static void* const next = dlsym(RTLD_NEXT, "pread");
  return slowly(next, size, fd, data, size, at);
}

ssize_t readv(int fd, const iovec* parts, int count) {
  static void* const next = dlsym(RTLD_NEXT, "readv");
  return slowly(next, total(parts, count), fd, parts, count);
}

// A queued read carries the end of its turn in a field that the kernel only hands back.
long syscall(long number, ...) noexcept {
  va_list rest;
  va_start(rest, number);
  long with[6];
  for (long& each : with) each = va_arg(rest, long);
  va_end(rest);
  if (number == SYS_io_submit) {
    iocb& read = **reinterpret_cast<iocb**>(with[2]);
    read.aio_data = take_turn(read.aio_fildes, read.aio_nbytes).time_since_epoch().count();
  }
  static void* next;  // A guarded initialiser would wait through this very function.
  if (!next) next = dlsym(RTLD_NEXT, "syscall");
  const long result = reinterpret_cast<long (*)(long, ...)>(next)(number, with[0], with[1], with[2],
                                                                  with[3], with[4], with[5]);
  if (number == SYS_io_getevents && result == 1) {
    const Clock::duration end(reinterpret_cast<io_event*>(with[3])->data);
    std::this_thread::sleep_until(Clock::time_point(end));
  }
  return result;
}

ssize_t pread64(int, void*, size_t, off_t) __attribute__((alias("pread")));
}
