// Files: whole reads and writes, shared mappings, and locks that die with their process.
#pragma once

#include <atomic>
#include <cstddef>

#include "store/base.h"
#include "store/os/workers.h"

namespace ucm {

// Never follows a link. Check the result; errno says why.
Fd open_in(int folder, const std::string& name, int flags);
Fd open_or_throw(int folder, const std::string& name, int flags);
uint64_t file_size(int fd);

// These return 0 or an errno. A file that ends early is ENODATA.
int read_all(int fd, void* data, uint64_t size, uint64_t offset);
int write_all(int fd, const void* data, uint64_t size, uint64_t offset);
int reserve_space(int fd, uint64_t size, uint64_t from = 0);

class Mapping {
 public:
  // A shared mapping of `fd`, or private zeroed memory when `fd` is -1.
  Mapping(int fd, uint64_t size);
  Mapping(const Mapping&) = delete;
  ~Mapping();
  std::byte* data() const { return data_; }
  uint64_t size() const { return size_; }

  // Spreads pages allocated from now on over those of `nodes` that the cpuset allows. False if
  // there is none, or if the process may not choose.
  bool interleave(std::span<const uint32_t> nodes) const;
  // Backs bytes `begin` to `end` with zeroed memory, and says whether all of them got some. It
  // takes huge pages as far as the kernel gives them quickly, whatever its shared-memory setting.
  // That moves pages, so nobody else may have the file in use.
  bool populate(uint64_t begin, uint64_t end, Workers& helpers) const;
  void prefault() const;

 private:
  std::byte* data_;
  uint64_t size_;
};

// Open-file-description locks on single bytes. Unlike process ids they mean the same in every
// container. A forked child drops its copy at once, or it would keep a dead parent's locks alive.
// The description is never mapped, because a mapping would keep it alive too.
class LockFile {
 public:
  LockFile(int folder, const std::string& name, bool create);
  LockFile(const LockFile&) = delete;
  ~LockFile();

  bool try_lock(uint32_t byte, bool shared = false);
  void unlock(uint32_t byte);
  // True also when the answer is unknown.
  bool held_by_others(uint32_t byte, uint32_t count = 1) const;
  // Returns another descriptor, which holds this byte's lock too, until its last copy is closed.
  int share(uint32_t byte);
  bool deleted() const;
  bool is_open() const { return fd_.load(std::memory_order_relaxed) >= 0; }
  void close();

 private:
  static void close_all_in_child();
  std::atomic<int> fd_{-1};
};

}  // namespace ucm
