// Bindings for the data path: looking up, reserving, staging and following pages.
#include <nanobind/stl/tuple.h>

#include <cinttypes>

#include "store/bind/bind.h"
#include "store/watch.h"

namespace ucm {
namespace {

// Sequences of keys are hashed once and then sliced, whatever the number of shelves and calls.
struct Keys {
  std::vector<Key> hashes;
};

Key hash_key(PyObject* key) {
  Py_ssize_t size = 0;
  const char* data = nullptr;
  if (PyUnicode_Check(key)) {
    data = PyUnicode_AsUTF8AndSize(key, &size);
    if (!data) throw nb::python_error();
  } else if (PyBytes_Check(key)) {
    data = PyBytes_AsString(key);
    size = PyBytes_Size(key);
  } else {
    throw nb::type_error("a key must be str or bytes");
  }
  return hash128(data, size);
}

Keys hash_keys(nb::handle keys) {
  if (PyUnicode_Check(keys.ptr()) || PyBytes_Check(keys.ptr())) {
    throw nb::type_error("keys must be a sequence of keys, not one key");
  }
  const nb::object items = nb::steal(PySequence_Fast(keys.ptr(), "keys must be a sequence"));
  if (!items.is_valid()) throw nb::python_error();
  const auto item = [all = items.ptr(), is_list = PyList_Check(items.ptr())](size_t i) {
    return is_list ? NB_LIST_GET_ITEM(all, i) : NB_TUPLE_GET_ITEM(all, i);
  };
  const size_t count = nb::len(items);
  Keys hashed{std::vector<Key>(count)};
  for (size_t i = 0; i < count; ++i) {
    const char* ahead = reinterpret_cast<const char*>(item(std::min(i + 8, count - 1)));
    __builtin_prefetch(ahead);
    __builtin_prefetch(ahead + 64);
    hashed.hashes[i] = hash_key(item(i));
  }
  return hashed;
}

Pages make_pages(const Shelf& shelf, const Keys& keys, size_t begin, size_t end,
                 nb::handle parent) {
  end = std::min(end, keys.hashes.size());
  begin = std::min(begin, end);
  Pages pages{shelf, std::vector<Key>(end - begin), {}};
  for (size_t i = begin; i < end; ++i) pages.keys[i - begin] = keys.hashes[i] ^ shelf.salt;
  if (begin > 0) pages.parent = keys.hashes[begin - 1] ^ shelf.salt;
  if (begin == 0 && !parent.is_none()) pages.parent = hash_key(parent.ptr()) ^ shelf.salt;
  return pages;
}

void set_label(Pages& pages, uint64_t tenant, uint32_t keep_until_s, uint64_t asked_us) {
  pages.label = {tenant, keep_until_s};
  pages.asked_us = asked_us;
}

template <class T>
auto new_array(std::initializer_list<size_t> shape) {
  size_t count = 1;
  for (const size_t extent : shape) count *= extent;
  T* data = new T[count];
  const nb::capsule owner(data, [](void* p) noexcept { delete[] static_cast<T*>(p); });
  return nb::ndarray<nb::numpy, T>(data, shape, owner);
}

// [pages, parts] offsets into the host tier; -1 where `wanted(page)` lacks the part.
template <class Wanted>
auto offsets_of(const Pins& pins, size_t pages, Wanted wanted) {
  const Shelf& shelf = pins.pages.shelf;
  const int64_t stride = shelf.kind.shape.stride();
  auto array = new_array<int64_t>({pages, shelf.count});
  int64_t* out = array.data();
  for (size_t page = 0; page < pages; ++page) {
    const uint64_t parts = pins.ids[page] == kNone ? 0 : wanted(page);
    const int64_t slot = parts != 0 ? pins.host->offset(pins.ids[page]) : 0;
    for (uint32_t part = shelf.begin; part < shelf.begin + shelf.count; ++part) {
      *out++ = parts >> part & 1 ? slot + part * stride : -1;
    }
  }
  return array;
}

auto ready_offsets(const Pins& pins, size_t pages) {
  return offsets_of(pins, pages, [&](size_t page) {
    return pins.host->table.entry(pins.ids[page]).ready.load();
  });
}

nb::bytes as_bytes(const auto& items) {
  return nb::bytes(items.data(), items.size() * sizeof items[0]);
}

// A page's id is its key as 32 hexadecimal digits.
using Ids = nb::typed<nb::list, nb::str>;
Ids ids_of(std::span<const Key> keys) {
  nb::list ids;
  for (const Key key : keys) {
    char id[33];
    std::snprintf(id, sizeof id, "%016" PRIx64 "%016" PRIx64, key.high, key.low);
    ids.append(id);
  }
  return ids;
}

Pages pages_with_ids(const Shelf& shelf, const std::vector<std::string>& ids) {
  Pages pages{shelf, std::vector<Key>(ids.size()), {}};
  for (size_t i = 0; i < ids.size(); ++i) {
    Key& key = pages.keys[i];
    if (std::sscanf(ids[i].c_str(), "%16" SCNx64 "%16" SCNx64, &key.high, &key.low) != 2) {
      throw nb::value_error("an id must have 32 hexadecimal digits");
    }
  }
  return pages;
}

// Up to `most` of the pages in RAM that come just before the first of `pages`, in prefix order.
Ids ancestor_ids(LocalTiers& local, const Pages& pages, size_t most) {
  std::vector<Key> keys;
  Table& table = local.host->table;
  if (const Table::Lock lock(table); lock && !pages.keys.empty()) {
    uint32_t id = table.index.find(pages.shelf.kind, pages.keys[0]);
    while (id != kNone && keys.size() < most && (id = table.policy.parent(id)) != kNone) {
      keys.push_back(table.entry(id).key);
    }
  }
  std::ranges::reverse(keys);
  return ids_of(keys);
}

template <class T, size_t kDimensions = 1>
using Array = nb::ndarray<const T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;

std::vector<bool> payloads_match(LocalTiers& local, Array<int64_t> offsets,
                                 Array<uint8_t, 2> payloads) {
  const Mapping& memory = local.host->memory;
  const size_t part_bytes = payloads.shape(1);
  if (payloads.shape(0) != offsets.size())
    throw nb::value_error("need one payload for each offset");
  std::vector<bool> matches(offsets.size());
  for (size_t i = 0; i < offsets.size(); ++i) {
    const int64_t offset = offsets.data()[i];
    if (offset < 0 || offset + part_bytes + sizeof(Trailer) > memory.size()) {
      throw nb::value_error("an offset lies outside the host tier");
    }
    const auto* payload = reinterpret_cast<const std::byte*>(payloads.data() + i * part_bytes);
    matches[i] = payload_matches(memory.data() + offset, part_bytes, payload);
  }
  return matches;
}

}  // namespace

void bind_pages(nb::module_& m) {
  nb::class_<Keys>(m, "Keys")
      .def(
          "__init__", [](Keys* self, nb::handle keys) { new (self) Keys(hash_keys(keys)); },
          nb::sig("def __init__(self, keys: collections.abc.Sequence[str | bytes], /) -> None"))
      .def("__len__", [](const Keys& keys) { return keys.hashes.size(); });

  nb::class_<Shelf>(m, "Shelf")
      .def("__init__",
           [](Shelf* self, const std::string& name, uint32_t space, uint32_t part_bytes,
              uint32_t parts, uint32_t first_part, uint32_t begin, uint32_t count, bool chained) {
             const Kind kind{{part_bytes, parts}, first_part, space};
             if (!kind.shape.valid() || count == 0 || begin >= parts || count > parts - begin) {
               throw nb::value_error("the parts lie outside the page");
             }
             new (self) Shelf{kind, hash128(name.data(), name.size()), begin, count, chained};
           })
      .def("pages", &make_pages, "keys"_a, "begin"_a, "end"_a, "parent"_a.none())
      .def("pages_with_ids", &pages_with_ids);

  nb::class_<Pages>(m, "Pages")
      .def("ids", [](const Pages& pages) { return ids_of(pages.keys); })
      .def("set_label", &set_label);

  nb::class_<Pins>(m, "Pins")
      .def_ro("pages", &Pins::pages)
      .def_prop_ro("leading",
                   [](const Pins& l) { return std::ranges::find(l.ids, kNone) - l.ids.begin(); })
      .def("origins", [](const Pins& l) { return as_bytes(l.origins); })
      .def("offsets", [](const Pins& l,
                         size_t pages) { return ready_offsets(l, std::min(pages, l.ids.size())); })
      .def("keep", &Pins::keep)
      .def("release", &Pins::release);

  nb::class_<Reservation>(m, "Reservation")
      .def_ro("is_barred", &Reservation::is_barred)
      .def_prop_ro("is_declined", &Reservation::is_declined)
      .def_prop_ro("complete", [](const Reservation& r) { return r.held == r.claims.size(); })
      .def("offsets",
           [](const Reservation& r) {
             return offsets_of(r.pins, r.claims.size(),
                               [&](size_t page) { return r.claims[page]; });
           })
      .def("ready", [](const Reservation& r) { return ready_offsets(r.pins, r.claims.size()); })
      .def("abort", &Reservation::abort);

  nb::enum_<Outcome>(m, "Outcome", nb::is_arithmetic())
      .value("GIVEN_UP", Outcome::kGivenUp)
      .value("TIMEOUT", Outcome::kTimeout)
      .value("PENDING", Outcome::kPending)
      .value("SLOWER", Outcome::kSlower)
      .value("IO_ERROR", Outcome::kIoError)
      .value("CORRUPT", Outcome::kCorrupt)
      .value("ABANDONED", Outcome::kAbandoned)
      .value("EVICTED", Outcome::kEvicted)
      .value("NO_ROOM", Outcome::kNoRoom)
      .value("WHOLE", Outcome::kWhole);

  nb::class_<Staging>(m, "Staging")
      .def("done", &Staging::done)
      .def_prop_ro("outcome", &Staging::outcome)
      .def(
          "await_reads",
          [](Staging& s, double timeout_s) { return s.await_reads(timeout_s * 1e9); }, NoGil())
      .def_prop_ro("ended_ns", &Staging::ended_ns)
      .def("cancel", &Staging::cancel)
      .def("release", &Staging::release);

  nb::class_<LocalTiers>(m, "LocalTiers")
      .def(nb::init<std::shared_ptr<HostTier>, size_t>())
      .def_rw("is_only_tier", &LocalTiers::is_only_tier)
      .def("set_disk", &LocalTiers::set_disk, "disk"_a.none())
      .def("lookup", [](LocalTiers& e, const Pages& pages,
                        bool leading) { return Pins::lookup(e.host, pages, leading); })
      .def("locate", [](LocalTiers& e, const Pages& pages) { return as_bytes(e.locate(pages)); })
      .def(
          "reserve",
          [](LocalTiers& e, const Pages& pages, uint8_t origin, double wait_s) {
            return e.reserve(pages, static_cast<Tier>(origin), wait_s * 1e9);
          },
          NoGil())
      .def(
          "commit",
          [](LocalTiers& e, Reservation& reservation, bool verify) {
            const size_t unsound = reservation.publish(verify);
            e.write_behind(reservation);
            return unsound;
          },
          NoGil())
      .def("mark_used", &LocalTiers::mark_used)
      .def("ancestor_ids", &ancestor_ids)
      .def("relabel", &LocalTiers::relabel)
      .def("unkeep", &LocalTiers::unkeep)
      .def("has_strangers", &LocalTiers::has_strangers)
      .def("kept_until_s", &LocalTiers::kept_until_s)
      .def("gap",
           [](LocalTiers& e, const Pages& pages) {
             const Gap gap = e.gap(pages);
             return std::tuple(gap.is_indexed, static_cast<int>(gap.departure), gap.abandoned);
           })
      .def("stage", &LocalTiers::stage)
      .def("payloads_match", &payloads_match, NoGil())
      .def(
          "flush", [](LocalTiers& e, double timeout_s) { return e.flush(timeout_s * 1e9); },
          NoGil())
      .def("drop_queued_writes", &LocalTiers::drop_queued_writes);

  nb::class_<Watch>(m, "Watch")
      .def("__init__", [](Watch* self, uint8_t tier) { new (self) Watch(static_cast<Tier>(tier)); })
      .def("__len__", &Watch::size)
      .def(
          "add",
          [](Watch& w, LocalTiers& local, const Pages& pages, Array<uint64_t> names, size_t begin) {
            return as_bytes(w.add(local, pages, {names.data(), names.size()}, begin));
          })
      .def("poll", &Watch::poll)
      .def("drop_all", &Watch::drop_all)
      .def("take_gone", [](Watch& watch) { return as_bytes(watch.take_gone()); });
}

}  // namespace ucm
