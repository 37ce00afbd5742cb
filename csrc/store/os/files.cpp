#include "store/os/files.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <mutex>
#include <set>

namespace ucm {
namespace {

const uint64_t kPage = ::getpagesize();
// What one page of 8-byte page-table entries covers: 2 MiB with pages of 4 KiB, 512 MiB with 64
// KiB.
const uint64_t kHugePage = kPage / 8 * kPage;
// MADV_POPULATE_WRITE (Linux 5.14) and MADV_COLLAPSE (6.1). Older kernels refuse them harmlessly.
constexpr int kPopulateWrite = 23, kCollapse = 25;

struct OpenLocks {
  std::mutex mutex;
  std::set<LockFile*> files;
};

// Never destroyed: a detached I/O thread may outlive static destructors.
OpenLocks& open_locks() {
  static auto* locks = new OpenLocks;
  return *locks;
}

struct flock byte_range(short type, uint32_t byte, uint32_t count) {
  struct flock range{};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = byte;
  range.l_len = count;
  return range;
}

template <class Step>
int repeat_io(uint64_t size, int error_at_zero, Step step) {
  for (uint64_t done = 0; done < size;) {
    const ssize_t moved = step(done);
    if (moved > 0) done += moved;
    if (moved == 0) return error_at_zero;
    if (moved < 0 && errno != EINTR) return errno;
  }
  return 0;
}

}  // namespace

Fd open_in(int folder, const std::string& name, int flags) {
  return Fd(::openat(folder, name.c_str(), flags | O_NOFOLLOW | O_CLOEXEC, 0600));
}

Fd open_or_throw(int folder, const std::string& name, int flags) {
  Fd fd = open_in(folder, name, flags);
  if (!fd) throw_errno("cannot open " + name);
  return fd;
}

uint64_t file_size(int fd) {
  struct stat status{};
  return ::fstat(fd, &status) == 0 ? status.st_size : 0;
}

int read_all(int fd, void* data, uint64_t size, uint64_t offset) {
  return repeat_io(size, ENODATA, [&](uint64_t done) {
    return ::pread(fd, static_cast<char*>(data) + done, size - done, offset + done);
  });
}

int write_all(int fd, const void* data, uint64_t size, uint64_t offset) {
  return repeat_io(size, ENOSPC, [&](uint64_t done) {
    return ::pwrite(fd, static_cast<const char*>(data) + done, size - done, offset + done);
  });
}

int reserve_space(int fd, uint64_t size, uint64_t from) {
  // In steps, because tmpfs undoes a whole call when a signal interrupts it.
  constexpr uint64_t kStep = 256ull << 20;
  for (uint64_t done = from; done < size;) {
    const uint64_t step = std::min(kStep, size - done);
    if (::fallocate(fd, 0, done, step) == 0) {
      done += step;
    } else if (errno == EOPNOTSUPP) {
      return file_size(fd) >= size || ::ftruncate(fd, size) == 0 ? 0 : errno;
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

Mapping::Mapping(int fd, uint64_t size) : size_(size) {
  const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
  // Huge pages can be mapped only at an aligned address, so cut one out of a larger range.
  const uint64_t spare = align_up(size, kPage) + kHugePage;
  void* range =
      ::mmap(nullptr, spare, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) throw_errno("cannot map " + std::to_string(size) + " bytes");
  const uint64_t lead = -reinterpret_cast<uintptr_t>(range) % kHugePage;
  data_ = static_cast<std::byte*>(range) + lead;
  void* data = ::mmap(data_, size, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, 0);
  if (data == MAP_FAILED) {
    const int error = errno;
    ::munmap(range, spare);
    throw_errno("cannot map " + std::to_string(size) + " bytes", error);
  }
  if (lead > 0) ::munmap(range, lead);
  const uint64_t used = lead + align_up(size, kPage);
  if (used < spare) ::munmap(static_cast<std::byte*>(range) + used, spare - used);
  ::madvise(data, size, MADV_HUGEPAGE);
  ::madvise(data, size, MADV_DONTDUMP);
}

Mapping::~Mapping() { ::munmap(data_, size_); }

bool Mapping::interleave(std::span<const uint32_t> nodes) const {
  unsigned long mask[16] = {};
  constexpr unsigned long kBits = sizeof mask * 8;
  for (const uint32_t node : nodes) {
    if (node < kBits) mask[node / 64] |= 1ul << node % 64;
  }
  // The kernel itself leaves out the nodes that the cpuset forbids.
  return ::syscall(SYS_mbind, data_, size_, MPOL_INTERLEAVE, mask, kBits + 1, 0) == 0;
}

bool Mapping::populate(uint64_t begin, uint64_t end, Workers& helpers) const {
  // A kernel that refuses this many huge pages in a row, or compacts memory for them, has run out.
  constexpr int kMostMisses = 8;
  const int64_t slow_ns = static_cast<int64_t>(kHugePage >> 20) * 4 * kMillisecond;
  std::atomic<int> misses{0};
  std::atomic<bool> whole{true};
  const uint64_t first = begin / kHugePage;
  helpers.for_each(align_up(end, kHugePage) / kHugePage - first, [&](size_t step) {
    const uint64_t index = first + step, size = std::min(kHugePage, size_ - index * kHugePage);
    std::byte* const huge = data_ + index * kHugePage;
    if (size == kHugePage && misses < kMostMisses) {
      // A huge page is grown from one small page, on that page's NUMA node. Moving the seed along
      // keeps the interleaving, which goes by page number.
      const int64_t started = now_ns();
      const bool grown = ::madvise(huge + index * kPage % kHugePage, kPage, kPopulateWrite) == 0 &&
                         ::madvise(huge, kHugePage, kCollapse) == 0;
      if (grown && now_ns() - started < slow_ns) {
        misses = 0;
        return;
      }
      ++misses;
    }
    if (whole && ::madvise(huge, size, kPopulateWrite) != 0) whole = false;
  });
  // The file keeps the memory. Unmapping it here, a step at a time, spares a long pause later.
  ::madvise(data_ + first * kHugePage, end - first * kHugePage, MADV_DONTNEED);
  return whole;
}

void Mapping::prefault() const { ::madvise(data_, size_, kPopulateWrite); }

LockFile::LockFile(int folder, const std::string& name, bool create) {
  static const int registered =
      ::pthread_atfork([] { open_locks().mutex.lock(); }, [] { open_locks().mutex.unlock(); },
                       &LockFile::close_all_in_child);
  if (registered != 0) throw_errno("cannot register a fork handler", registered);
  // Opening may stall on a sick disk, so it stays outside the mutex that fork takes. The
  // description is then reopened under it: a child forked in between holds only the first one.
  const Fd first = open_or_throw(folder, name, O_RDWR | (create ? O_CREAT : 0));
  const std::string again = "/proc/self/fd/" + std::to_string(first.get());
  std::lock_guard guard(open_locks().mutex);
  fd_ = ::open(again.c_str(), O_RDWR | O_CLOEXEC);
  if (fd_ < 0) fd_ = ::fcntl(first.get(), F_DUPFD_CLOEXEC, 0);
  if (fd_ < 0) throw_errno("cannot open " + name);
  open_locks().files.insert(this);
}

LockFile::~LockFile() { close(); }

void LockFile::close() {
  std::lock_guard guard(open_locks().mutex);
  open_locks().files.erase(this);
  Fd closing(fd_.exchange(-1));
}

void LockFile::close_all_in_child() {
  for (LockFile* file : open_locks().files) Fd closing(file->fd_.exchange(-1));
  open_locks().mutex.unlock();
}

bool LockFile::try_lock(uint32_t byte, bool shared) {
  struct flock range = byte_range(shared ? F_RDLCK : F_WRLCK, byte, 1);
  return ::fcntl(fd_, F_OFD_SETLK, &range) == 0;
}

void LockFile::unlock(uint32_t byte) {
  struct flock range = byte_range(F_UNLCK, byte, 1);
  ::fcntl(fd_, F_OFD_SETLK, &range);
}

bool LockFile::held_by_others(uint32_t byte, uint32_t count) const {
  struct flock range = byte_range(F_WRLCK, byte, count);
  return ::fcntl(fd_, F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

int LockFile::share(uint32_t byte) {
  // A duplicate would carry all our locks, so the file is opened again.
  const std::string again = "/proc/self/fd/" + std::to_string(fd_);
  const int other = ::open(again.c_str(), O_RDONLY | O_CLOEXEC);
  if (other < 0) throw_errno("cannot open " + again);
  struct flock range = byte_range(F_RDLCK, byte, 1);
  if (try_lock(byte, true) && ::fcntl(other, F_OFD_SETLK, &range) == 0) return other;
  const Fd closing(other);
  throw_errno("cannot share a lock");
}

bool LockFile::deleted() const {
  struct stat status{};
  return ::fstat(fd_, &status) != 0 || status.st_nlink == 0;
}

}  // namespace ucm
