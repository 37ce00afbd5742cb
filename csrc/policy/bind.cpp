#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <exception>

#include "policy/simulate.h"

namespace nb = nanobind;
using namespace nb::literals;

NB_MODULE(_replay, module) {
  // A thread's first exception needs memory itself, and aborts if it reports that none is left.
  [[maybe_unused]] volatile const int set_up_now = std::uncaught_exceptions();
  using ucm::Trace;
  using Ids = nb::ndarray<const uint64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Trace>(module, "Trace")
      .def(nb::init<>())
      .def(
          "add",
          [](Trace& trace, const Ids& ids, double uncacheable_blocks, bool stores) {
            trace.add({ids.data(), ids.size()}, uncacheable_blocks, stores);
          },
          "block_ids"_a, "uncacheable_blocks"_a = 0.0, "stores"_a = true)
      .def("add_output",
           [](Trace& trace, const Ids& ids) { trace.add_output({ids.data(), ids.size()}); })
      .def("hit_rate", &Trace::hit_rate)
      .def("unbounded_hits", &Trace::unbounded_hits)
      .def_prop_ro("requests", &Trace::requests)
      .def_prop_ro("blocks", &Trace::blocks)
      .def_prop_ro("distinct_blocks", &Trace::distinct_blocks)
      .def("hits", &Trace::hits, "capacity"_a, "spare_ids"_a = 0, Released())
      .def("lru_hits", &Trace::lru_hits, "capacity"_a, Released());
}
