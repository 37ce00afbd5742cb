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
struct Passed;
struct State;
class History;
class Model;
class PaceRecords;
}  // namespace eviction

class Policy {
 public:
  static constexpr uint32_t kNone = 0xFFFFFFFFu, kUnfinished = kNone - 1;
  static constexpr uint32_t kClasses = 64;

  // Bytes of state for `entries` ids, history included: a constant plus at most 63 an id.
  static size_t bytes(uint32_t entries);

  // All-zero memory, aligned to 64, is an empty policy. Only `newest_child` needs `child_hints`,
  // which has a word for each id. A hint is checked before it is believed, so it may hold anything.
  Policy(void* memory, uint32_t entries, uint32_t* child_hints = nullptr);

  // A page that is not resident. The policy adds what it remembers of `key_hash`.
  struct Offer {
    uint32_t size_class;
    uint64_t key_hash;
    uint32_t parent;  // the resident page before it in its prefix, or kNone
    uint32_t uses;    // how often it is known to have returned already
  };

  // The page enters under an id that is not resident.
  void admit(uint32_t id, const Offer& offer);

  // Whether the page is worth less than `victim`, which would leave for it. Changes nothing.
  bool declines(const Offer& offer, uint32_t victim);

  // A page that was declined stays out. The policy learns from it as if it had entered and left.
  void keep_out(const Offer& offer);

  // The same for the next page of that prefix. It does nothing, and returns false, unless the
  // parent is the last page so far of a run that has lately been kept out.
  bool keep_out_after(uint64_t parent_hash, uint64_t key_hash);

  // Names the parent of a resident page that has none. Does nothing if it has one.
  void adopt(uint32_t id, uint32_t parent);

  // A request hit the page.
  void use(uint32_t id);

  // A page leaves, whether or not it has children. `remember` puts it into the history.
  void remove(uint32_t id, uint64_t key_hash, bool remember);

  // The page of that class to evict next among those that `evictable` accepts, or kNone. A page
  // with a resident child is never chosen. Removes nothing. The victim may be a young page, so its
  // age says nothing about how long the class keeps others.
  // After passing over `most_steps` pages it returns kUnfinished, and the next call goes on there.
  uint32_t victim(uint32_t size_class, const std::function<bool(uint32_t)>& evictable,
                  uint32_t most_steps = kNone);

  // How often the page has returned, remembered lives included; 0 for one seen once. Saturates.
  uint32_t uses(uint32_t id) const;

  // The resident parent, or kNone.
  uint32_t parent(uint32_t id) const;

  // How many resident pages have this one as their parent.
  uint32_t children(uint32_t id) const;

  // The page that got this parent last, or kNone if that has left.
  uint32_t newest_child(uint32_t id) const;

  // Repairs the state after a process died inside any call, this one included. Afterwards exactly
  // the ids for which `size_class_of` is not kNone are resident.
  void rebuild(const std::function<uint32_t(uint32_t)>& size_class_of);

 private:
  struct Arrival;

  eviction::Model& model(uint32_t size_class) const;
  eviction::History history();
  eviction::PaceRecords paces();
  eviction::List& list(const eviction::Node& node);
  bool resident(uint32_t id) const;
  uint32_t epochs_since(uint32_t stamp) const;
  float rank(uint32_t id) const;

  void push_newest(uint32_t id);
  void push_oldest(uint32_t id);
  void requeue(uint32_t id);
  void unlink(uint32_t id);
  void begin_wait(uint32_t id, uint32_t group);
  void link_parent(uint32_t id, uint32_t parent);
  void end_tip(uint32_t id);
  void disown_children(uint32_t id);
  uint32_t lowest_ranked(uint32_t size_class, uint32_t& steps_left);
  uint32_t retry_refused(uint32_t size_class, const std::function<bool(uint32_t)>& evictable);

  // newcomers.cpp
  Arrival assess(const Offer& offer, const eviction::Node* parent);
  Arrival receive(const Offer& offer);
  Arrival receive(const Offer& offer, eviction::Node* parent, bool parent_just_returned);
  void pass_by(uint64_t key_hash, const Arrival& arrival, eviction::Passed& run);
  void leave_ghost(uint64_t key_hash, const eviction::Node& node);
  void leave_pace(uint64_t key_hash, uint32_t id);
  void record_pace(uint64_t key_hash, const eviction::Node& node);

  // epochs.cpp
  void advance_clock();
  void fit_epoch_to_residents();
  void relearn();

  // rebuild.cpp
  void rebuild_links();
  void rebuild_lists();

  eviction::State* state_;
  eviction::Node* nodes_;
  uint32_t* child_hints_;
  uint32_t entries_;
};

}  // namespace ucm
