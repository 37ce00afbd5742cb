// ucm.transfer._copy. Its only caller, ucm/transfer/native.py, checks all bounds.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "transfer/engine.h"

namespace nb = nanobind;

namespace ucm::transfer {
namespace {

template <ptrdiff_t... kShape>
using Array = nb::ndarray<const int64_t, nb::shape<kShape...>, nb::c_contig, nb::device::cpu>;

// A pool's table of buffers, the pages, and the offsets of their parts.
using MoveArrays = std::tuple<Array<-1, sizeof(Buffer) / sizeof(i64)>, Array<-1>, Array<-1, -1>>;

template <typename Item, typename Source>
std::vector<Item> to_vector(const Source& array) {
  std::vector<Item> items(array.nbytes() / sizeof(Item));
  if (!items.empty()) std::memcpy(items.data(), array.data(), array.nbytes());
  return items;
}

Move to_move(const MoveArrays& arrays) {
  const auto& [buffers, pages, offsets] = arrays;
  if (offsets.shape(0) != pages.shape(0)) throw nb::value_error("each page needs its offsets");
  return {to_vector<Buffer>(buffers), to_vector<i64>(pages), to_vector<i64>(offsets)};
}

std::shared_ptr<Job> start(Engine& engine, const std::vector<MoveArrays>& arrays, i64 host_address,
                           i64 layers, bool to_pool) {
  if (layers < 1) throw nb::value_error("a copy needs at least one layer");
  std::vector<Move> moves;
  for (const MoveArrays& each : arrays) moves.push_back(to_move(each));
  auto job = std::make_shared<Job>(std::move(moves), host_address, layers, to_pool);
  engine.submit(job);
  return job;
}

std::vector<uint64_t> offload_hashed(Engine& engine, const MoveArrays& arrays, i64 host_address) {
  const auto job = std::make_shared<Job>(to_move(arrays), host_address);
  const nb::gil_scoped_release release;
  engine.submit(job);
  job->finish();
  return job->hashes;
}

}  // namespace
}  // namespace ucm::transfer

NB_MODULE(_copy, module) {
  using namespace ucm::transfer;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

  module.attr("CAN_HASH") = Job::can_hash();
  nb::class_<Job>(module, "Job")
      .def("wait_layer", &Job::wait_layer, WithoutGil())
      .def("done", &Job::done)
      .def("elapsed_ms", &Job::elapsed_ms);
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<int>())
      .def("start", &start)
      .def("offload_hashed", &offload_hashed)
      .def("close", &Engine::close, WithoutGil());
}
