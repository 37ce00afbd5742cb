// The Python module `ucm.store._core`. After a change, `make stubs` rewrites ucm/store/_core.pyi.
//
// Calls that take microseconds keep the GIL: getting it back from a busy thread takes milliseconds.
// A tier is made by `make_shared` and shared from there, so no native thread owns a Python object.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "store/local_tiers.h"

namespace ucm {

namespace nb = nanobind;
using namespace nb::literals;
using NoGil = nb::call_guard<nb::gil_scoped_release>;

void bind_tiers(nb::module_& module);
void bind_pages(nb::module_& module);

}  // namespace ucm
