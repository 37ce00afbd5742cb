// The eviction policy: which page leaves next.
//
// All state lives in memory that the caller provides, holds no pointers, and may be shared between
// processes. The caller serialises every call. Pages are named by dense ids below `entries`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace ucm {

namespace eviction {
struct List;
struct Node;
struct State;
class History;
class Model;
}  // namespace eviction

class Policy {
 public:
  static constexpr uint32_t kNone = 0xFFFFFFFFu;
  static constexpr uint32_t kClasses = 64;

  // Bytes of state for `entries` ids, history included: a constant plus at most 52 an id.
  static size_t bytes(uint32_t entries);

  // All-zero memory, aligned to 64, is an empty policy.
  Policy(void* memory, uint32_t entries);

  // A page enters under an id that is not resident.
  // `parent` is the resident page before it in its prefix, or kNone. `uses` is how
  // often it is known to have returned already; the policy adds what it remembers of `key_hash`.
  void admit(uint32_t id, uint32_t size_class, uint64_t key_hash, uint32_t parent, uint32_t uses);

  // Names the parent of a resident page that has none. Does nothing if it has one.
  void adopt(uint32_t id, uint32_t parent);

  // A request hit the page.
  void use(uint32_t id);

  // A page leaves, whether or not it has children. `remember` puts it into the history.
  void remove(uint32_t id, uint64_t key_hash, bool remember);

  // The page of that class to evict next among those that `evictable` accepts, or kNone. A page
  // with a resident child is never chosen. Removes nothing. The victim may be a young page, so its
  // age says nothing about how long the class keeps others.
  uint32_t victim(uint32_t size_class, const std::function<bool(uint32_t)>& evictable);

  // How often the page has returned, remembered lives included; 0 for one seen once. Saturates.
  uint32_t uses(uint32_t id) const;

  // The resident parent, or kNone.
  uint32_t parent(uint32_t id) const;

  // Repairs the state after a process died inside any call, this one included. Afterwards exactly
  // the ids for which `size_class_of` is not kNone are resident.
  void rebuild(const std::function<uint32_t(uint32_t)>& size_class_of);

 private:
  eviction::Model& model(const eviction::Node& node);
  eviction::History history();
  eviction::List& list(const eviction::Node& node);
  bool resident(uint32_t id) const;
  uint32_t epochs_since(uint32_t stamp) const;

  void push_newest(uint32_t id);
  void push_oldest(uint32_t id);
  void unlink(uint32_t id);
  void begin_wait(uint32_t id, uint32_t group);
  uint32_t recall(uint32_t id, uint64_t key_hash, uint32_t parent);
  uint32_t group_under(eviction::Node& node, const eviction::Node& parent);
  void note_return(uint32_t id, uint32_t parent, uint32_t group, uint32_t age);
  void link_parent(uint32_t id, uint32_t parent);
  void disown_children(uint32_t id);
  uint32_t most_overdue(uint32_t size_class);
  uint32_t retry_refused(uint32_t size_class, const std::function<bool(uint32_t)>& evictable);
  void advance_clock();
  void fit_epoch_to_residents();
  void relearn();
  void rebuild_links();
  void rebuild_lists();

  eviction::State* state_;
  eviction::Node* nodes_;
  uint32_t entries_;
};

}  // namespace ucm
