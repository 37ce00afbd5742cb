// Preloaded into a process, makes the files under $UCM_TEST_FAULT_DIR misbehave as the file
// $UCM_TEST_FAULT_DIR.fault says: "MODE" for every process, or "MODE PID" for one.
// With $UCM_TEST_NO_AIO set to an errno, the kernel refuses queues for reads with it.
// With $UCM_TEST_LOOPBACK_ONLY set, a socket that is bound to every address gets loopback only.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;

std::string mode_for(int fd) {
  const char* folder = std::getenv("UCM_TEST_FAULT_DIR");
  if (!folder || fd < 0) return "";
  char text[4096] = {};
  const std::string link = "/proc/self/fd/" + std::to_string(fd);
  if (readlink(link.c_str(), text, sizeof text - 1) < 0) return "";
  if (std::string(text).rfind(folder, 0) != 0) return "";
  const std::string path = std::string(folder) + ".fault";
  const int control = syscall(SYS_openat, AT_FDCWD, path.c_str(), O_RDONLY | O_CLOEXEC);
  if (control < 0) return "";
  char line[64] = {}, mode[32] = {};
  int pid = 0;
  if (read(control, line, sizeof line - 1) > 0) std::sscanf(line, "%31s %d", mode, &pid);
  close(control);
  return pid == 0 || pid == getpid() ? mode : "";
}

// The errno that the access ends with, or 0 to let it through.
int fault(int fd, bool writing, Clock::time_point began = Clock::now()) {
  std::string mode;
  while ((mode = mode_for(fd)) == "stalled" || (mode == "stalled-writes" && writing))
    usleep(10'000);
  if (mode == (writing ? "slow-writes" : "slow-reads"))
    std::this_thread::sleep_until(began + std::chrono::milliseconds(5));
  if (mode == "failing") return EIO;
  if (mode == "full" && writing) return ENOSPC;
  if (mode == "read-only" && writing) return EROFS;
  return 0;
}

long result(int error, long number, long a, long b, long c, long d) {
  if (error == 0) return syscall(number, a, b, c, d);
  errno = error;
  return -1;
}

// Queued reads of a faulty file. Each is made only when its thread waits for one.
thread_local std::deque<std::pair<iocb*, Clock::time_point>> held_reads;

}  // namespace

extern "C" {

ssize_t pread(int fd, void* data, size_t size, off_t at) {
  return result(fault(fd, false), SYS_pread64, fd, long(data), size, at);
}

ssize_t pwrite(int fd, const void* data, size_t size, off_t at) {
  return result(fault(fd, true), SYS_pwrite64, fd, long(data), size, at);
}

long syscall(long number, ...) noexcept {
  va_list rest;
  va_start(rest, number);
  long with[6];
  for (long& each : with) each = va_arg(rest, long);
  va_end(rest);
  const char* refused = number == SYS_io_setup ? std::getenv("UCM_TEST_NO_AIO") : nullptr;
  if (refused) return errno = std::atoi(refused), -1;
  if (number == SYS_io_submit) {
    iocb* const read = *reinterpret_cast<iocb**>(with[2]);
    if (!mode_for(read->aio_fildes).empty()) return held_reads.emplace_back(read, Clock::now()), 1;
  }
  if (number == SYS_io_getevents && !held_reads.empty()) {
    const auto [read, began] = held_reads.front();
    held_reads.pop_front();
    const long size = result(fault(read->aio_fildes, false, began), SYS_pread64, read->aio_fildes,
                             read->aio_buf, read->aio_nbytes, read->aio_offset);
    *reinterpret_cast<io_event*>(with[3]) = {0, __u64(read), size < 0 ? -errno : size, 0};
    return 1;
  }
  static void* next;  // A guarded initialiser would wait through this very function.
  if (!next) next = dlsym(RTLD_NEXT, "syscall");
  return reinterpret_cast<long (*)(long, ...)>(next)(number, with[0], with[1], with[2], with[3],
                                                     with[4], with[5]);
}

int fallocate(int fd, int mode, off_t at, off_t size) {
  return result(fault(fd, true), SYS_fallocate, fd, mode, at, size);
}

int openat(int folder, const char* name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int permissions = va_arg(rest, int);
  va_end(rest);
  const std::string mode = mode_for(folder);
  int error = 0;
  if (mode == "no-direct" && (flags & O_DIRECT)) error = EINVAL;
  if (mode == "read-only" && (flags & O_ACCMODE) != O_RDONLY) error = EROFS;
  return result(error, SYS_openat, folder, long(name), flags, permissions);
}

int bind(int fd, const sockaddr* given, socklen_t size) noexcept {
  sockaddr_storage address;
  if (!std::getenv("UCM_TEST_LOOPBACK_ONLY") || size > sizeof address) {
    return syscall(SYS_bind, fd, given, size);
  }
  std::memcpy(&address, given, size);
  auto& v4 = reinterpret_cast<sockaddr_in&>(address).sin_addr;
  auto& v6 = reinterpret_cast<sockaddr_in6&>(address).sin6_addr;
  if (address.ss_family == AF_INET && v4.s_addr == INADDR_ANY) inet_pton(AF_INET, "127.0.0.1", &v4);
  if (address.ss_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&v6)) {
    inet_pton(AF_INET6, "::ffff:127.0.0.1", &v6);
  }
  return syscall(SYS_bind, fd, &address, size);
}

ssize_t pread64(int, void*, size_t, off_t) __attribute__((alias("pread")));
ssize_t pwrite64(int, const void*, size_t, off_t) __attribute__((alias("pwrite")));
int fallocate64(int, int, off_t, off_t) __attribute__((alias("fallocate")));
int openat64(int, const char*, int, ...) __attribute__((alias("openat")));
}
