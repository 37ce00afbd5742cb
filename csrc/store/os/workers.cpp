#include "store/os/workers.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace ucm {

size_t cores() {
  cpu_set_t allowed;
  return ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

struct Workers::State {
  const char* name;
  size_t limit;
  const pid_t pid = ::getpid();
  std::mutex mutex;
  std::condition_variable wake;
  std::deque<std::function<void()>> tasks;
  size_t started = 0, idle = 0;
  bool closed = false;

  void run() {
    sigset_t all;
    sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
    ::pthread_setname_np(::pthread_self(), name);
    std::unique_lock lock(mutex);
    for (;;) {
      ++idle;
      wake.wait(lock, [&] { return closed || !tasks.empty(); });
      --idle;
      if (tasks.empty()) return;
      auto task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
    }
  }
};

Workers::Workers(const char* name, size_t threads) : state_(std::make_shared<State>()) {
  state_->name = name;
  state_->limit = threads;
}

Workers::~Workers() {
  if (state_->pid != ::getpid()) return;  // forked: the threads and the mutex are the parent's
  std::lock_guard guard(state_->mutex);
  state_->closed = true;
  state_->wake.notify_all();
}

size_t Workers::threads() const { return state_->limit; }

bool Workers::submit(std::function<void()> task) {
  std::unique_lock lock(state_->mutex);
  if (state_->idle <= state_->tasks.size() && state_->started < state_->limit) {
    try {
      std::thread([state = state_] { state->run(); }).detach();
      ++state_->started;
    } catch (const std::system_error&) {
      // At the container's thread limit: the threads there are will do.
    }
  }
  if (state_->started == 0) return false;
  state_->tasks.push_back(std::move(task));
  lock.unlock();
  state_->wake.notify_one();
  return true;
}

void Workers::for_each(size_t count, const std::function<void(size_t)>& step) {
  struct Progress {
    std::atomic<size_t> next{0};
    std::mutex mutex;
    std::condition_variable finished;
    size_t done = 0;
  };
  const auto progress = std::make_shared<Progress>();
  // A worker that arrives late finds no index left, and so never touches `step`.
  const auto work = [progress, count, &step] {
    size_t done = 0;
    for (size_t index; (index = progress->next++) < count; ++done) step(index);
    std::lock_guard guard(progress->mutex);
    if ((progress->done += done) == count) progress->finished.notify_all();
  };
  for (size_t helper = 1; helper < count && helper <= threads(); ++helper) submit(work);
  work();
  std::unique_lock lock(progress->mutex);
  progress->finished.wait(lock, [&] { return progress->done == count; });
}

}  // namespace ucm
