// Bindings for opening, watching and inspecting the tiers.
#include "store/bind.h"
#include "store/inspect.h"
#include "store/pin_budget.h"
#include "store/upgrade.h"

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

Role role_of(bool is_guest) { return is_guest ? Role::kGuest : Role::kOwner; }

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
      .def_prop_ro("geometry", [](const Table& t) { return t.geometry(); })
      .def_prop_ro("owner", &Table::owner)
      .def("share_ownership", &Table::share_ownership)
      .def_prop_ro("owners", [](const Table& t) { return std::popcount(t.header().owners.load()); })
      .def_prop_ro("healthy", [](const Table& t) { return t.header().sick_owners == 0; })
      .def("numbers",
           [](const Table& t) {
             return std::map<std::string, uint64_t>{{"capacity_bytes", t.capacity_bytes()},
                                                    {"used_bytes", t.header().used_bytes},
                                                    {"pages", t.header().pages},
                                                    {"pinned_pages", t.pinned_pages()},
                                                    {"kept_bytes", t.header().kept_bytes},
                                                    {"ignored_keeps", t.counters.ignored_keeps},
                                                    {"evictions", t.counters.evictions},
                                                    {"errors", t.counters.errors},
                                                    {"lock_timeouts", t.counters.lock_timeouts},
                                                    {"dropped_writes", t.counters.dropped_writes},
                                                    {"read_bytes", t.counters.read_bytes},
                                                    {"written_bytes", t.counters.written_bytes}};
           })
      .def("dropped",
           [](Table& t) {
             return by_reason([&](uint32_t why) { return t.header().dropped[why].load(); });
           })
      .def("take_unreported",
           [](Table& t) {
             return by_reason([&](uint32_t why) { return t.header().unreported[why].exchange(0); });
           })
      .def_prop_ro("yields", [](const Table& t) { return t.counters.yields.load(); })
      .def_prop_ro("corrupt_reads", [](const Table& t) { return t.counters.corrupt.load(); })
      .def_prop_ro("capacity_bytes", &Table::capacity_bytes)
      .def("set_rules", [](Table& t, uint32_t ttl_s, double keep_share,
                           double tenant_share) { t.rules = {ttl_s, keep_share, tenant_share}; })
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
            if (const Table::Lock lock(t); lock) t.limit_folders(limits);
          },
          NoGil())
      .def(
          "check_integrity",
          [](Table& t) {
            const Table::Lock lock(t, Table::kPatient);
            return lock ? t.check_integrity() : "the index stays locked";
          },
          NoGil())
      .def(
          "spent_by_hour",
          [](Table& t, const Spent& restore) {
            Spent spent;
            const Table::Lock lock(t);
            if (!lock) return spent;
            Header& header = t.header();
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

void bind_eraser(nb::module_& m) {
  nb::class_<Selection>(m, "Selection")
      .def(nb::init<>())
      .def_rw("space", &Selection::space)
      .def_rw("tenant", &Selection::tenant)
      .def_rw("used_before_us", &Selection::used_before_us);

  nb::class_<Eraser>(m, "Eraser")
      .def("bar", &Eraser::bar, NoGil())
      .def("hide", &Eraser::hide, NoGil())
      .def("resize", &Eraser::resize, NoGil())
      .def(
          "erase", [](Eraser& e, double budget_s) { return e.erase(budget_s * 1e9); }, NoGil())
      .def("close", &Eraser::close, NoGil());
}

void bind_budget(nb::module_& m) {
  using Charge = PinBudget::Charge;
  using Budget = Handle<PinBudget>;
  nb::class_<Charge>(m, "Charge")
      .def_prop_rw("size_bytes", &Charge::bytes, &Charge::resize)
      .def("release", [](Charge& charge) { charge.resize(0); });

  nb::class_<Budget>(m, "PinBudget")
      .def("__init__",
           [](Budget* self, HostHandle& h) {
             const std::shared_ptr<Table> table(h.tier, &h.tier->table);
             new (self) Budget{std::make_shared<PinBudget>(table)};
           })
      .def(
          "charge",
          [](Budget& b, uint64_t bytes, bool force) { return b.tier->charge(bytes, force); },
          nb::arg("size_bytes"), nb::arg("force") = false)
      .def_prop_rw(
          "group", [](Budget& b) { return b.tier->group; },
          [](Budget& b, uint32_t group) { b.tier->group = group; })
      .def_prop_ro("used_bytes", [](Budget& b) { return b.tier->used_bytes(); })
      .def_prop_ro("limit_bytes", [](Budget& b) { return b.tier->limit_bytes(); })
      .def("close", [](Budget& b) { b.tier->close(); });
}

// What both tiers offer.
template <class T>
void bind_erasing(nb::class_<Handle<T>> tier) {
  tier.def(
          "eraser",
          [](Handle<T>& h) {
            auto eraser = std::make_unique<Eraser>(h.tier->table, *h.tier, true);
            return *eraser ? std::move(eraser) : nullptr;
          },
          nb::keep_alive<0, 1>())
      .def(
          "upkeep",
          [](Handle<T>& h, double budget_s) {
            Eraser::upkeep(h.tier->table, *h.tier, budget_s * 1e9);
          },
          NoGil());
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
      .def("full_usage", nb::overload_cast<const Survey&>(&usage), NoGil())
      .def("check", &check_disk, NoGil())
      .def(
          "repair",
          [](const Survey& s, const std::vector<int>& folders, const Checked& checked,
             DiskHandle& disk) { repair_disk(s, folders, checked, *disk.tier); },
          NoGil());

  nb::class_<HostHandle> host(m, "HostTier");
  bind_erasing(host);
  host.def(
          "__init__",
          [](HostHandle* self, int folder, const std::string& index, const std::string& pages,
             bool guest) {
            new (self) HostHandle{std::make_shared<HostTier>(folder, index, pages, role_of(guest))};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg("guest") = false, NoGil())
      .def_prop_ro("table", [](HostHandle& h) -> Table& { return h.tier->table; })
      .def("memory",
           [](HostHandle& h) {
             const Mapping& memory = h.tier->memory;
             return nb::ndarray<nb::numpy, uint8_t>(memory.data(), {memory.size()}, nb::find(&h));
           })
      .def("interleave",
           [](HostHandle& h, const std::vector<uint32_t>& nodes) {
             h.tier->memory.interleave(nodes);
           })
      .def(
          "reserve_memory",
          [](HostHandle& h, uint64_t begin, uint64_t end) { h.tier->reserve_memory(begin, end); },
          NoGil())
      .def(
          "trim", [](HostHandle& h) { h.tier->trim(); }, NoGil())
      .def(
          "prefault", [](HostHandle& h) { h.tier->memory.prefault(); }, NoGil())
      .def(
          "absorb", [](HostHandle& h, HostHandle& old) { h.tier->absorb(*old.tier); }, NoGil())
      .def(
          "check",
          [](HostHandle& h, uint32_t begin, uint32_t end, bool repair) {
            return check_host(*h.tier, begin, end, repair);
          },
          NoGil());

  nb::class_<DiskHandle> disk_tier(m, "DiskTier");
  bind_erasing(disk_tier);
  disk_tier
      .def(
          "__init__",
          [](DiskHandle* self, int folder, const std::string& index,
             const std::vector<int>& folders, bool direct, bool guest) {
            new (self) DiskHandle{
                std::make_shared<DiskTier>(folder, index, folders, direct, role_of(guest))};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("guest") = false, NoGil())
      .def_prop_ro("table", [](DiskHandle& d) -> Table& { return d.tier->table; })
      .def_prop_ro("writes_on", [](DiskHandle& d) { return d.tier->writes_on.load(); })
      .def_prop_ro("reads_on", [](DiskHandle& d) { return d.tier->reads_on.load(); })
      .def_prop_ro("last_error", [](DiskHandle& d) { return d.tier->last_error.load(); })
      .def_prop_ro("began_outage", [](DiskHandle& d) { return d.tier->began_outage.load(); })
      .def_prop_ro("direct", [](DiskHandle& d) { return d.tier->direct(); })
      .def_prop_ro("oldest_io_s", [](DiskHandle& d) { return d.tier->oldest_io_ns() / 1e9; })
      .def(
          "restore", [](DiskHandle& d, Survey& survey) { d.tier->restore(survey); }, NoGil())
      .def("switch_off", [](DiskHandle& d, int error) { d.tier->switch_off(error, true); })
      .def(
          "probe", [](DiskHandle& d) { return d.tier->probe(); }, NoGil())
      .def("stop", [](DiskHandle& d) { d.tier->stop(); })
      .def("resume", [](DiskHandle& d) { d.tier->resume(); }, NoGil());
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
  m.def("follow_clock", &ucm::follow_clock, nanobind::arg().none());
  if (const char* path = std::getenv("UCM_TEST_CLOCK")) ucm::follow_clock(path);
  ucm::bind_tiers(m);
  ucm::bind_pages(m);
  ucm::bind_watch(m);
}
