// Reads that go on while their thread does something else. This is Linux's native asynchronous
// I/O, which Docker's default seccomp profile allows, whereas it refuses io_uring.
#pragma once

#include <linux/aio_abi.h>

#include <cstddef>
#include <cstdint>
#include <utility>

namespace ucm {

class ReadQueue {
 public:
  // Each queue counts this much against fs.aio-max-nr, which is 65,536 for the host by default.
  // So 64 ranks with 16 threads each take a quarter of that.
  static constexpr size_t kMostReads = 16;

  // The calling thread's queue, or null if the kernel refuses to make it.
  static ReadQueue* of_this_thread();
  ~ReadQueue();

  // False if the kernel refuses. Otherwise `request` and `data` must stay until `finish` returns
  // it.
  bool start(iocb& request, int fd, void* data, uint64_t size, uint64_t offset);
  // Waits for any read to end. Returns its request, and whether it brought all its bytes.
  std::pair<iocb*, bool> finish();

 private:
  aio_context_t context_ = 0;
};

}  // namespace ucm
