// Bindings for opening, watching and inspecting the tiers.
#include "store/bind/bind.h"
#include "store/host/pin_budget.h"
#include "store/host/upgrade.h"
#include "store/inspect.h"

namespace ucm {
namespace {

// The counts that are not zero, by the name of each Drop.
template <class Count>
std::map<std::string, uint64_t> by_reason(Count count) {
  constexpr const char* kNames[kDrops] = {"no_room", "declined", "locked", "too_slow",
                                          "budget",  "tier_off", "killed", "cleared"};
  std::map<std::string, uint64_t> counts;
  for (uint32_t why = 0; why < kDrops; ++why) {
    if (const uint64_t pages = count(why)) counts[kNames[why]] = pages;
  }
  return counts;
}

// A property that reads an atomic member.
template <class T, class Value>
auto loaded(std::atomic<Value> T::* member) {
  return [member](const T& self) { return (self.*member).load(); };
}

void bind_table(nb::module_& m) {
  nb::class_<Geometry>(m, "Geometry")
      .def(nb::init<>())
      .def_rw("capacity_bytes", &Geometry::capacity_bytes)
      .def_rw("data_bytes", &Geometry::data_bytes)
      .def_rw("slab_bytes", &Geometry::slab_bytes)
      .def_rw("boot", &Geometry::boot)
      .def_rw("daily_write_bytes", &Geometry::daily_write_bytes)
      .def_rw("entries", &Geometry::entries)
      .def_rw("slabs", &Geometry::slabs)
      .def_rw("slabs_per_chunk", &Geometry::slabs_per_chunk)
      .def_rw("folders", &Geometry::folders)
      .def_prop_ro("index_bytes", &Table::file_bytes)
      .def_prop_ro("pages_bytes", &HostTier::pages_bytes);

  nb::class_<LockFile>(m, "LockFile")
      .def(nb::init<int, const std::string&, bool>(), NoGil())
      .def("try_lock", &LockFile::try_lock)
      .def("unlock", &LockFile::unlock)
      .def("held_by_others",
           [](const LockFile& file, uint32_t byte) { return file.held_by_others(byte); })
      .def("deleted", &LockFile::deleted, NoGil())
      .def("close", &LockFile::close);

  using Spent = std::vector<std::pair<uint64_t, uint64_t>>;
  nb::class_<Table>(m, "Table")
      .def_static("create", &Table::create, NoGil())
      .def_static("peek", &Table::peek, NoGil())
      .def_static("in_use", &Table::in_use, NoGil())
      .def_prop_ro("geometry", [](const Table& t) { return t.geometry; })
      .def_prop_ro("owner", &Table::owner)
      .def("share_ownership", &Table::share_ownership)
      .def_prop_ro("owners", [](const Table& t) { return std::popcount(t.header.owners.load()); })
      .def_prop_ro("healthy", [](const Table& t) { return t.header.sick_owners == 0; })
      .def("numbers",
           [](const Table& t) {
             const Header& h = t.header;
             const Counters& c = t.counters;
             return std::map<std::string, uint64_t>{{"capacity_bytes", h.capacity_bytes},
                                                    {"used_bytes", h.used_bytes},
                                                    {"pages", h.pages},
                                                    {"pinned_pages", t.total(&Load::pinned_pages)},
                                                    {"kept_bytes", h.kept_bytes},
                                                    {"ignored_keeps", t.retention.ignored_keeps},
                                                    {"evictions", c.evictions},
                                                    {"errors", c.errors},
                                                    {"lock_timeouts", c.lock_timeouts},
                                                    {"dropped_writes", c.dropped_writes},
                                                    {"read_bytes", c.read_bytes},
                                                    {"written_bytes", c.written_bytes}};
           })
      .def("dropped",
           [](Table& t) {
             return by_reason([&](uint32_t why) { return t.header.dropped[why].load(); });
           })
      .def("take_unreported",
           [](Table& t) {
             return by_reason([&](uint32_t why) { return t.header.unreported[why].exchange(0); });
           })
      .def_prop_ro("yields", [](const Table& t) { return t.counters.yields.load(); })
      .def_prop_ro("corrupt_reads", [](const Table& t) { return t.counters.corrupt.load(); })
      .def_prop_ro("capacity_bytes", [](const Table& t) { return t.header.capacity_bytes.load(); })
      .def("set_rules",
           [](Table& t, uint32_t ttl_s, double keep_share, double tenant_share) {
             t.retention.rules = {ttl_s, keep_share, tenant_share};
           })
      .def(
          "usage", [](Table& t) { return usage(t, false).namespaces; }, NoGil())
      .def(
          "full_usage", [](Table& t) { return usage(t, true); }, NoGil())
      .def(
          "maintain",
          [](Table& t) {
            try {
              t.maintain();
            } catch (const std::system_error&) {
              // A stopped process has the lock, and the next round tries again.
            }
          },
          NoGil())
      .def(
          "limit_folders",
          [](Table& t, const std::vector<uint64_t>& limits) {
            if (const Table::Lock lock(t); lock) t.slabs.limit_folders(limits);
          },
          NoGil())
      .def("check_integrity", &check_integrity, NoGil())
      .def(
          "spent_by_hour",
          [](Table& t, const Spent& restore) {
            Spent spent;
            const Table::Lock lock(t);
            if (!lock) return spent;
            Header& header = t.header;
            for (const auto& [hour, bytes] : restore) {
              header.budget_hour[hour % kBudgetHours] = hour;
              header.budget_spent[hour % kBudgetHours] = bytes;
            }
            for (uint32_t i = 0; i < kBudgetHours; ++i) {
              if (header.budget_spent[i] > 0)
                spent.emplace_back(header.budget_hour[i], header.budget_spent[i]);
            }
            return spent;
          },
          NoGil());
}

// Each row has the fields of a Selection.
using Rows = const nb::ndarray<const uint64_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>&;
std::vector<Selection> chosen(Rows rows) {
  std::vector<Selection> selections;
  for (size_t i = 0; i < rows.shape(0); ++i)
    selections.push_back({rows(i, 0), rows(i, 1), rows(i, 2)});
  return selections;
}

void bind_eraser(nb::module_& m) {
  nb::class_<Eraser>(m, "Eraser")
      .def(
          "bar", [](Eraser& e, Rows rows) { e.bar(chosen(rows)); }, NoGil())
      .def("lift_bars", &Eraser::lift_bars, NoGil())
      .def(
          "hide",
          [](Eraser& e, Rows rows, bool only_counts) { return e.hide(chosen(rows), only_counts); },
          "selections"_a, "only_counts"_a = false, NoGil())
      .def("resize", &Eraser::resize, NoGil())
      .def(
          "shrink", [](Eraser& e, double budget_s) { return e.shrink(budget_s * 1e9); }, NoGil())
      .def(
          "erase", [](Eraser& e, double budget_s) { return e.erase(budget_s * 1e9); }, NoGil())
      .def("close", &Eraser::close, NoGil());
}

void bind_budget(nb::module_& m) {
  using Charge = PinBudget::Charge;
  nb::class_<Charge>(m, "Charge")
      .def_prop_rw("size_bytes", &Charge::bytes, &Charge::resize)
      .def("release", [](Charge& charge) { charge.resize(0); });

  nb::class_<PinBudget>(m, "PinBudget")
      .def("__init__",
           [](PinBudget* self, HostTier& h) {
             new (self) PinBudget(std::shared_ptr<Table>(h.shared_from_this(), &h.table));
           })
      .def("charge", &PinBudget::charge, "size_bytes"_a, "force"_a = false, nb::keep_alive<0, 1>(),
           nb::sig("def charge(self, size_bytes: int, force: bool = False) -> Charge | None"))
      .def_rw("group", &PinBudget::group)
      .def_prop_ro("used_bytes", &PinBudget::used_bytes)
      .def_prop_ro("limit_bytes", &PinBudget::limit_bytes)
      .def("close", &PinBudget::close);
}

}  // namespace

void bind_tiers(nb::module_& m) {
  bind_table(m);
  bind_eraser(m);
  bind_budget(m);
  m.def("upgrade_index", &upgrade_index, NoGil());
  nb::class_<Usage>(m, "Usage")
      .def_ro("namespaces", &Usage::namespaces)
      .def_ro("tenants", &Usage::tenants)
      .def_ro("kept_by_tenant", &Usage::kept_by_tenant);
  m.attr("SCRATCH_BYTES") = HostTier::kScratchBytes;
  m.attr("MAX_FOLDERS") = kMaxFolders;

  nb::class_<Checked>(m, "Checked")
      .def_ro("pages", &Checked::pages)
      .def_ro("bad", &Checked::bad)
      .def_ro("bytes", &Checked::bytes);

  nb::class_<Survey>(m, "Survey")
      .def(nb::init<const std::vector<int>&>(), NoGil())
      .def_prop_ro("pages", [](const Survey& s) { return s.pages.size() + s.damaged.size(); })
      .def_prop_ro("slots",
                   [](const Survey& s) {
                     uint64_t slots = 0;
                     for (const Survey::File& file : s.files) slots += file.slots;
                     return slots;
                   })
      .def("full_usage", nb::overload_cast<const Survey&>(&usage), NoGil())
      .def("check", &check_disk, NoGil())
      .def("repair", &repair_disk, NoGil());

  nb::class_<IndexedTier>(m, "IndexedTier")
      .def_ro("table", &IndexedTier::table)
      .def(
          "eraser",
          [](IndexedTier& tier) {
            auto eraser = std::make_unique<Eraser>(tier, true);
            return *eraser ? std::move(eraser) : nullptr;
          },
          nb::keep_alive<0, 1>(), nb::sig("def eraser(self) -> Eraser | None"))
      .def(
          "upkeep", [](IndexedTier& t, double budget_s) { Eraser::upkeep(t, budget_s * 1e9); },
          NoGil());

  const auto open_host = [](int folder, const std::string& index, const std::string& pages,
                            bool guest) {
    return std::make_shared<HostTier>(folder, index, pages, guest ? Role::kGuest : Role::kOwner);
  };
  const auto memory = [](HostTier& h) {
    return nb::ndarray<nb::numpy, uint8_t>(h.memory.data(), {h.memory.size()}, nb::find(&h));
  };
  nb::class_<HostTier, IndexedTier>(m, "HostTier")
      .def(nb::new_(+open_host), "folder"_a, "index"_a, "pages"_a, "guest"_a = false, NoGil())
      .def("memory", memory)
      .def("interleave",
           [](HostTier& h, std::vector<uint32_t> nodes) { h.memory.interleave(nodes); })
      .def("reserve_memory", &HostTier::reserve_memory, NoGil())
      .def("trim", &HostTier::trim, NoGil())
      .def(
          "prefault", [](HostTier& h) { h.memory.prefault(); }, NoGil())
      .def("absorb", &HostTier::absorb, NoGil())
      .def("check", &check_host, NoGil());

  const auto open_disk = [](int folder, const std::string& index, const std::vector<int>& folders,
                            bool direct, bool guest) {
    return std::make_shared<DiskTier>(folder, index, folders, direct,
                                      guest ? Role::kGuest : Role::kOwner);
  };
  nb::class_<DiskTier, IndexedTier>(m, "DiskTier")
      .def(nb::new_(+open_disk), "folder"_a, "index"_a, "folders"_a, "direct"_a, "guest"_a = false,
           NoGil())
      .def_prop_ro("writes_on", loaded(&DiskTier::writes_on))
      .def_prop_ro("reads_on", loaded(&DiskTier::reads_on))
      .def_prop_ro("last_error", loaded(&DiskTier::last_error))
      .def_prop_ro("began_outage", loaded(&DiskTier::began_outage))
      .def_prop_ro("direct", &DiskTier::direct)
      .def_prop_ro("oldest_io_s", [](DiskTier& d) { return d.oldest_io_ns() / 1e9; })
      .def("restore", &DiskTier::restore, NoGil())
      .def("switch_off", [](DiskTier& d, int error) { d.switch_off(error, true); })
      .def("probe", &DiskTier::probe, NoGil())
      .def("stop", &DiskTier::stop)
      .def("resume", &DiskTier::resume, NoGil());
}

}  // namespace ucm

NB_MODULE(_core, m) {
  nanobind::set_leak_warnings(false);  // daemon threads hold objects at exit, by design
  nanobind::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError,
                      nanobind::make_tuple(error.code().value(), error.what()).ptr());
    }
  });
  m.def("now", [] { return ucm::wall_us() / 1e6; });
  m.def("follow_clock", &ucm::follow_clock, nanobind::arg("path").none());
  if (const char* path = std::getenv("UCM_TEST_CLOCK")) ucm::follow_clock(path);
  ucm::bind_tiers(m);
  ucm::bind_pages(m);
}
