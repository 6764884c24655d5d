"""The square-and-accumulate step of a diagonal Fisher."""

from collections.abc import Sequence

import torch
from torch import Tensor

from clkernels.backends.native import squares as native
from clkernels.backends.reference import squares as reference
from clkernels.ops import checks, layout
from clkernels.ops.dispatch import Kernels, implementations
from clkernels.ops.library import as_list, define

_KERNELS = Kernels(
    "accumulate_squares_", implementations(reference.accumulate_squares_, native.cpu, native.cuda)
)


def accumulate_squares_(totals: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """totals[i] += Σ_b values[i][b]², in place, without storing the squares.

    Args:
        totals: fp32 or fp64 tensors on one device.
        values: for each total a tensor [B, *total.shape], with the same B throughout.
    """
    with torch.no_grad():
        _OP(as_list("totals", totals), as_list("values", values))


def _run(totals: list[Tensor], values: list[Tensor]) -> None:
    dtypes = checks.check_lists({"totals": totals, "values": values})
    if not totals:
        return
    rows = values[0].shape[:1] or (1,)
    checks.check_shapes("values", values, [(*rows, *shape) for shape in checks.shapes_of(totals)])
    if dtypes != {torch.float32}:
        _check_precision(totals)
    layout.check_no_overlap({"totals": totals}, {"values": values})
    kernel = _KERNELS.choose(totals[0].device, dtypes)
    with torch.no_grad():
        staged = layout.contiguous(totals)
        kernel(staged, layout.contiguous(values))
    layout.write_back(totals, staged)


def _check_precision(totals: list[Tensor]) -> None:
    for index, total in enumerate(totals):
        if total.element_size() < 4:
            raise TypeError(f"totals[{index}] is {total.dtype}, too coarse for a sum: use float32")


def _fake(totals: list[Tensor], values: list[Tensor]) -> None:
    checks.check_devices({"totals": totals, "values": values})


_OP = define("accumulate_squares_(Tensor(a!)[] totals, Tensor[] values) -> ()", _run, _fake)
