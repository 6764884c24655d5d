// Host side: whole calls of the small ops that every training step makes, with their checks. Each
// takes only ordinary arguments. It declines all others before it writes anything, and the op's
// Python code then handles them or names what is wrong.
#pragma once

#include <cmath>

#include "batch_ops.h"
#include "list_ops.h"
#include "row_ops.h"
#include "survey.h"

namespace clk::shortcuts {

namespace py = pybind11;

struct Tensor : DLTensor {
  int64_t size = 1;
  bool contiguous = true;

  uintptr_t address() const { return uintptr_t(data) + byte_offset; }
  int64_t bytes() const { return size * (dtype.bits / 8); }
  bool is(DLDataTypeCode wanted, int width) const { return dtype.code == wanted && dtype.bits == width; }
  bool is_vector(DLDataTypeCode wanted, int width, int64_t length) const {
    return is(wanted, width) && contiguous && ndim == 1 && size == length;
  }
  // Whether the sizes are equal from dimension `first` on.
  bool is_shaped_like(const Tensor& other, int first) const {
    return ndim == other.ndim && ndim >= first &&
           std::equal(shape + first, shape + ndim, other.shape + first);
  }
};

// Reads tensors that are on the CPU and not empty. A subclass may override an op, so it is
// declined, unless it is `nn.Parameter`.
struct Reader {
  py::capsule exchange;
  py::object tensor_type, parameter_type;

  std::optional<Tensor> operator()(py::handle object) const {
    const py::handle type = py::type::handle_of(object);
    Tensor tensor;
    if (!(type.is(tensor_type) || type.is(parameter_type)) || !survey::read(exchange, object, tensor)) return {};
    for (int axis = tensor.ndim; axis--; tensor.size *= tensor.shape[axis])
      tensor.contiguous &= tensor.shape[axis] == 1 || tensor.strides[axis] == tensor.size;
    if (tensor.dtype.bits % 8 || tensor.dtype.lanes != 1 || !tensor.size) return {};
    return tensor;
  }

  // The address of a contiguous vector, or 0 for None.
  std::optional<uintptr_t> vector(py::handle object, DLDataTypeCode code, int bits, int64_t length) const {
    if (object.is_none()) return 0;
    const auto tensor = (*this)(object);
    if (!tensor || !tensor->is_vector(code, bits, length)) return {};
    return tensor->address();
  }
};

// Returns the batch, which `allocate(shape)` makes, or None.
inline py::object assemble(const Reader& read, const py::list& images, const py::list& rows,
                           py::handle mean, py::handle spread, int64_t padding, bool flips,
                           py::handle rng, uint8_t dtype, const py::function& allocate, int threads) {
  constexpr int64_t kMostElements = 1 << 30;
  if (images.empty() || images.size() != rows.size() || padding < 0 || padding >= kMostElements)
    return py::none();
  std::vector<SourceArgument> sources;
  std::optional<Tensor> first;
  int64_t samples = 0;
  for (size_t index = 0; index < images.size(); ++index) {
    const auto store = read(images[index]);
    if (!store || !store->is(kDLUInt, 8) || store->ndim != 4) return py::none();
    if (!first) first = store;
    const int64_t held = store->shape[0], *strides = store->strides;
    if (!store->is_shaped_like(*first, 1) || store->size / held > kMostElements) return py::none();
    uintptr_t address = 0;
    int64_t taken = held;
    if (!rows[index].is_none()) {
      const auto picks = read(rows[index]);
      if (!picks || !picks->is_vector(kDLInt, 64, picks->size)) return py::none();
      address = picks->address(), taken = picks->size;
      const auto [least, most] = std::minmax_element(at<int64_t>(address), at<int64_t>(address) + taken);
      if (*least < 0 || *most >= held) return py::none();
    }
    sources.emplace_back(store->address(), address, held, taken, strides[0], strides[1], strides[2], strides[3]);
    samples += taken;
  }
  const int32_t channels = int32_t(first->shape[1]), height = int32_t(first->shape[2]),
                width = int32_t(first->shape[3]);
  const auto means = read.vector(mean, kDLFloat, 32, channels), spreads = read.vector(spread, kDLFloat, 32, channels),
             state = read.vector(rng, kDLInt, 64, 2);
  const bool random = padding || flips;
  if (!means || !spreads || !state || (random && !*state)) return py::none();
  py::object batch = allocate(py::make_tuple(samples, channels, height, width));
  const auto out = read(batch);
  if (!out) return py::none();
  {
    const py::gil_scoped_release without_gil;
    assemble_batch(sources,
                   {channels, height, width, int32_t(padding), flips, !out->contiguous, *means, *spreads,
                    random ? *state : 0, out->address(), dtype},
                   threads);
  }
  return batch;
}

inline bool update(const Reader& read, const py::list& stores, const py::list& values, py::handle state) {
  const auto counters = read.vector(state, kDLInt, 64, 3);
  if (!counters || !*counters || stores.empty() || stores.size() != values.size()) return false;
  survey::Spans spans = {{*counters, *counters + sizeof(Reservoir), true}};
  ColumnArguments columns;
  int64_t capacity = 0, count = 0;
  for (size_t index = 0; index < stores.size(); ++index) {
    const auto store = read(stores[index]), given = read(values[index]);
    if (!store || !given || !store->contiguous || !given->contiguous || !given->is_shaped_like(*store, 1))
      return false;
    // A complex tensor may be a lazy conjugate, which only the dispatcher resolves.
    if (!given->is(DLDataTypeCode(store->dtype.code), store->dtype.bits) || store->dtype.code == kDLComplex)
      return false;
    if (index == 0) capacity = store->shape[0], count = given->shape[0];
    if (store->shape[0] != capacity || given->shape[0] != count) return false;
    spans.emplace_back(store->address(), store->address() + store->bytes(), true);
    spans.emplace_back(given->address(), given->address() + given->bytes(), false);
    columns.emplace_back(store->address(), given->address(), given->bytes() / count);
  }
  if (!survey::are_apart(spans)) return false;
  const py::gil_scoped_release without_gil;
  reservoir_update(columns, count, capacity, *counters);
  return true;
}

// Fills `rows`, a new int64 vector.
inline bool draw(const Reader& read, py::handle state, int64_t capacity, py::handle rows) {
  const auto counters = read.vector(state, kDLInt, 64, 3);
  const auto out = read(rows);
  if (!counters || !*counters || !out || !out->is_vector(kDLInt, 64, out->size)) return false;
  if (out->size > lesser(capacity, at<Reservoir>(*counters)->seen)) return false;
  reservoir_draw(out->address(), out->size, capacity, *counters);
  return true;
}

inline bool add(const Reader& read, const py::list& sums, const py::list& addends, double alpha, int threads) {
  if (sums.empty() || sums.size() != addends.size() || !(std::abs(alpha) <= 0x1.fffffep127)) return false;
  const std::vector<uint8_t> dtypes(sums.size(), uint8_t(Dtype::kFloat32));
  std::vector<std::vector<uintptr_t>> addresses(kAddOperands);
  std::vector<int64_t> sizes;
  survey::Spans spans;
  for (size_t index = 0; index < sums.size(); ++index) {
    const std::optional<Tensor> operands[] = {read(sums[index]), read(addends[index])};
    for (int operand : {kSum, kAddend}) {
      const auto& tensor = operands[operand];
      if (!tensor || !tensor->contiguous || !tensor->is(kDLFloat, 32) || !tensor->is_shaped_like(*operands[kSum], 0))
        return false;
      addresses[operand].push_back(tensor->address());
      spans.emplace_back(tensor->address(), tensor->address() + tensor->bytes(), operand == kSum);
    }
    sizes.push_back(operands[kSum]->size);
  }
  if (!survey::are_apart(spans)) return false;
  const py::gil_scoped_release without_gil;
  multi_add({addresses, {dtypes, dtypes}, sizes}, float(alpha), threads);
  return true;
}

}  // namespace clk::shortcuts
