// Host side: quick answers about whole lists of plain tensors, which are contiguous fp32 on the
// CPU and not empty. For any other list there is no answer, and Python's own checks decide.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <optional>

#include "../common/lists.h"

namespace clk::survey {

namespace py = pybind11;

// Fills `view` from a tensor on the CPU, and returns false for any other.
inline bool read(const py::capsule& exchange, py::handle tensor, DLTensor& view) {
  const DLPackExchangeAPI& api = *exchange.get_pointer<DLPackExchangeAPI>();
  if (api.header.version.major != DLPACK_MAJOR_VERSION || !api.dltensor_from_py_object_no_sync) return false;
  if (api.dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0)
    return PyErr_Clear(), false;  // sparse, nested or meta
  return view.data && view.device.device_type == kDLCPU;
}

struct Plain {
  uintptr_t address;
  int64_t size;
  const int64_t *shape, *shape_end;
  int bits;
};

// Calls `visit` on each tensor, and gives up at the first that is not plain.
template <bool AnyDtype = false, class Visit>
bool each_plain(const py::capsule& exchange, py::handle tensors, Visit visit) {
  for (py::handle tensor : tensors) {
    DLTensor view;
    if (!read(exchange, tensor, view)) return false;
    const DLDataType dtype = view.dtype;
    if (AnyDtype ? dtype.bits % 8 || dtype.lanes != 1 : dtype.code != kDLFloat || dtype.bits != 32) return false;
    int64_t size = 1;
    for (int axis = view.ndim; axis--; size *= view.shape[axis])
      if (view.shape[axis] != 1 && view.strides[axis] != size) return false;
    if (size == 0) return false;
    visit(Plain{uintptr_t(view.data) + view.byte_offset, size, view.shape, view.shape + view.ndim, dtype.bits});
  }
  return true;
}

inline bool plain(const py::capsule& exchange, const py::args& groups) {
  for (py::handle tensors : groups)
    if (!each_plain(exchange, tensors, [](const Plain&) {})) return false;
  return true;
}

inline bool alike(const py::capsule& exchange, const py::args& groups) {
  std::vector<int64_t> first, own;  // each tensor's sizes, then -1
  for (size_t group = 0; group < groups.size(); ++group) {
    own.clear();
    const auto add = [&](const Plain& tensor) {
      own.insert(own.end(), tensor.shape, tensor.shape_end);
      own.push_back(-1);
    };
    if (!each_plain(exchange, groups[group], add) || (group > 0 && own != first)) return false;
    if (group == 0) first = own;
  }
  return true;
}

inline std::optional<py::list> shapes(const py::capsule& exchange, py::handle tensors) {
  py::list found;
  const auto add = [&](const Plain& tensor) {
    py::tuple shape(tensor.shape_end - tensor.shape);
    for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = tensor.shape[axis];
    found.append(shape);
  };
  if (!each_plain(exchange, tensors, add)) return {};
  return found;
}

// Each tensor's first address, the one past its last, and whether it is written to.
using Spans = std::vector<std::tuple<uintptr_t, uintptr_t, bool>>;

// Whether no span that is written to meets any other. It sorts them.
inline bool are_apart(Spans& spans) {
  std::sort(spans.begin(), spans.end());
  uintptr_t any_end = 0, written_end = 0;
  for (const auto& [begin, end, writes] : spans) {
    if (begin < (writes ? any_end : written_end)) return false;
    any_end = std::max(any_end, end);
    if (writes) written_end = end;
  }
  return true;
}

// Whether no tensor of the first `written` groups shares memory with any other. Of any dtype.
inline bool apart(const py::capsule& exchange, size_t written, const py::args& groups) {
  Spans spans;
  for (size_t group = 0; group < groups.size(); ++group) {
    const auto add = [&](const Plain& tensor) {
      spans.emplace_back(tensor.address, tensor.address + tensor.bits / 8 * tensor.size, group < written);
    };
    if (!each_plain<true>(exchange, groups[group], add)) return false;
  }
  return are_apart(spans);
}

inline std::optional<Lists> lists(const py::capsule& exchange, const py::args& operands) {
  Lists found;
  for (py::handle tensors : operands) {
    auto& addresses = std::get<0>(found).emplace_back();
    const auto add = [&](const Plain& tensor) {
      addresses.push_back(tensor.address);
      if (std::get<0>(found).size() == 1) std::get<2>(found).push_back(tensor.size);
    };
    if (!each_plain(exchange, tensors, add)) return {};
    std::get<1>(found).emplace_back(addresses.size(), uint8_t(Dtype::kFloat32));
  }
  return found;
}

}  // namespace clk::survey
