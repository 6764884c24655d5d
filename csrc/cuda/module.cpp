// clkernels._cuda. Callers check the input.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels.h"

PYBIND11_MODULE(_cuda, module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("assemble_batch", clk::assemble_batch, without_gil);
  module.def("reservoir_update", clk::reservoir_update, without_gil);
  module.def("reservoir_draw", clk::reservoir_draw, without_gil);
  module.def("fisher_ascent", clk::fisher_ascent, without_gil);
  module.def("accumulate_squares", clk::accumulate_squares, without_gil);
  module.def("quadratic_penalty", clk::quadratic_penalty, without_gil);
  module.def("dots", clk::dots, without_gil);
  module.def("multi_add", clk::multi_add, without_gil);
  module.def("unusable_because", clk::unusable_because);
}
