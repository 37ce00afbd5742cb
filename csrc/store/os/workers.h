// A pool of threads that start on demand.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace ucm {

// How many this thread may run on.
size_t cores();

// The threads are detached and never joined, because one may be stuck in a stalled disk for good.
// So a task must own, through shared pointers, everything that it touches.
class Workers {
 public:
  Workers(const char* name, size_t threads);
  Workers(const Workers&) = delete;
  ~Workers();

  size_t threads() const;
  // False if no thread could be started.
  bool submit(std::function<void()> task);
  // Calls `step` for every index below `count`, on the caller's thread and idle workers.
  void for_each(size_t count, const std::function<void(size_t)>& step);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace ucm
