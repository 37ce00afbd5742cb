#include "store/os/read_queue.h"

#include <sys/syscall.h>

#include "store/base.h"

namespace ucm {

// Destroying a queue takes milliseconds, so it lasts as long as its thread.
ReadQueue* ReadQueue::of_this_thread() {
  thread_local ReadQueue queue;
  if (queue.context_ == 0) ::syscall(SYS_io_setup, kMostReads, &queue.context_);
  return queue.context_ != 0 ? &queue : nullptr;
}

ReadQueue::~ReadQueue() {
  if (context_ != 0) ::syscall(SYS_io_destroy, context_);
}

bool ReadQueue::start(iocb& request, int fd, void* data, uint64_t size, uint64_t offset) {
  request = {};
  request.aio_lio_opcode = IOCB_CMD_PREAD;
  request.aio_fildes = fd;
  request.aio_buf = reinterpret_cast<uintptr_t>(data);
  request.aio_nbytes = size;
  request.aio_offset = offset;
  iocb* requests[] = {&request};
  return ::syscall(SYS_io_submit, context_, 1L, requests) == 1;
}

std::pair<iocb*, bool> ReadQueue::finish() {
  // It never gives up, since the kernel may write to a slot until its read has ended.
  io_event event;
  while (::syscall(SYS_io_getevents, context_, 1L, 1L, &event, nullptr) != 1) {
  }
  iocb* const request = reinterpret_cast<iocb*>(event.obj);
  return {request, static_cast<uint64_t>(event.res) == request->aio_nbytes};
}

}  // namespace ucm
