// clkernels._cpu. Callers check the input.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "batch_norm_op.h"
#include "batch_ops.h"
#include "convolution_op.h"
#include "gradient_squares_op.h"
#include "list_ops.h"
#include "row_ops.h"
#include "shortcuts.h"
#include "survey.h"
#include "transformer_ops.h"

PYBIND11_MODULE(_cpu, module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("assemble_batch", clk::assemble_batch, without_gil);
  module.def("batch_norm", clk::batch_norm, without_gil);
  module.def("batch_norm_backward", clk::batch_norm_backward, without_gil);
  module.def("reservoir_update", clk::reservoir_update, without_gil);
  module.def("reservoir_draw", clk::reservoir_draw, without_gil);
  module.def("fisher_ascent", clk::fisher_ascent, without_gil);
  module.def("accumulate_squares", clk::accumulate_squares, without_gil);
  module.def("gradient_squares", clk::gradient_squares, without_gil);
  module.def("quadratic_penalty", clk::quadratic_penalty, without_gil);
  module.def("dot", clk::dot, without_gil);
  module.def("gram", clk::gram, without_gil);
  module.def("multi_add", clk::multi_add, without_gil);
  module.def("etf_loss", clk::etf_loss, without_gil);
  module.def("best_allowed", clk::best_allowed, without_gil);
  module.def("divide_by_norm", clk::update_rows<&clk::CpuKernels::divide_by_norm>, without_gil);
  module.def("normalize_backward", clk::update_rows<&clk::CpuKernels::normalize_backward>,
             without_gil);
  module.def("product", clk::product, without_gil);
  module.def("transpose", clk::transpose, without_gil);
  module.def("convolve", clk::convolve, without_gil);
  module.def("filter_gradient", clk::filter_gradient, without_gil);
  module.def("attention", clk::attention, without_gil);
  module.def("gelu", clk::gelu, without_gil);
  module.def("ova_scores", clk::ova_scores, without_gil);
  module.def("ova_loss", clk::ova_loss, without_gil);
  module.def("prompt_keys", clk::prompt_keys, without_gil);
  module.def("prompt_cosines", clk::prompt_cosines, without_gil);
  module.def("key_gradients", clk::key_gradients, without_gil);
  module.def("mixing_gradients", clk::mixing_gradients, without_gil);
  module.attr("mixing_piece") = clk::kMixPiece;
  module.def("survey_plain", clk::survey::plain);
  module.def("survey_alike", clk::survey::alike);
  module.def("survey_shapes", clk::survey::shapes);
  module.def("survey_apart", clk::survey::apart);
  module.def("survey_lists", clk::survey::lists);
  pybind11::class_<clk::shortcuts::Reader>(module, "Shortcuts", pybind11::module_local())
      .def(pybind11::init<pybind11::capsule, pybind11::object, pybind11::object>())
      .def("assemble", clk::shortcuts::assemble)
      .def("update", clk::shortcuts::update)
      .def("draw", clk::shortcuts::draw)
      .def("add", clk::shortcuts::add);
  module.def("instruction_sets", clk::instruction_sets);
  module.def("outruns_blas", clk::outruns_blas);
  module.def("use_instruction_set", clk::use_instruction_set);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
