"""Dot products and a scaled add over whole lists of tensors, with no flattening copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clkernels.backends.native import dots as native
from clkernels.backends.native import shortcuts
from clkernels.backends.reference import dots as reference
from clkernels.backends.reference.rows import result_dtype
from clkernels.ops import checks, layout
from clkernels.ops.dispatch import Kernels, implementations
from clkernels.ops.library import LIBRARY, as_list, as_scalar, define, savable

_DOT_KERNELS = Kernels("multi_dot", implementations(reference.dot, native.cpu_dot, native.cuda_dot))
_GRAM_KERNELS = Kernels(
    "multi_gram", implementations(reference.gram, native.cpu_gram, native.cuda_gram)
)
_ADD_KERNELS = Kernels(
    "multi_add_", implementations(reference.add_, native.cpu_add_, native.cuda_add_)
)
Tensors = list[Tensor]


def multi_dot(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> Tensor:
    """Σ_i ⟨xs[i], ys[i]⟩: a scalar in fp32 (fp64 from fp64 input), summed in float64.

    The result is the same in every run, and on the CPU for every thread count.
    """
    xs, ys = as_list("xs", xs), as_list("ys", ys)
    return _DOT(xs, ys) if xs or ys else torch.zeros(())


def multi_gram(lists: Sequence[Sequence[Tensor]]) -> Tensor:
    """The `multi_dot` of each pair of T lists, such as T tasks' gradients: [T, T]."""
    rows = [as_list(f"lists[{index}]", tensors) for index, tensors in enumerate(lists)]
    for index, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"lists[{index}] has {len(row)} tensors, but lists[0] has {len(rows[0])}"
            )
    tensors = [tensor for row in rows for tensor in row]
    return _GRAM(tensors, len(rows)) if tensors else torch.zeros(len(rows), len(rows))


def multi_add_(ys: Sequence[Tensor], xs: Sequence[Tensor], *, alpha: float | Tensor = 1.0) -> None:
    """ys[i] += alpha·xs[i], in place. `alpha` may be on the device, where nothing waits for it.

    16-bit results are rounded to the nearest value.
    """
    ys, xs = as_list("ys", ys), as_list("xs", xs)
    if not (ys and _ADD_KERNELS.shortcut(shortcuts.multi_add_, ys[0], ys, xs, alpha)):
        with torch.no_grad():
            _ADD(ys, xs, as_scalar("alpha", alpha))


def _lined_up(lists: dict[str, Tensors]) -> tuple[list[Tensors], set[torch.dtype]]:
    """Checked, dense, and all in the memory order of the first."""
    dtypes = checks.check_lists(lists)
    first, leading = next(iter(lists.items()))
    if not leading:
        raise ValueError(f"{first} has no tensors")
    checks.check_alike(lists)
    return layout.lined_up(*lists.values()), dtypes


def _result(sums: Tensor, dtypes: set[torch.dtype]) -> Tensor:
    return sums.to(torch.float64 if torch.float64 in dtypes else torch.float32, copy=True)


@torch.no_grad()
def _dot(xs: Tensors, ys: Tensors) -> Tensor:
    (left, right), dtypes = _lined_up({"xs": xs, "ys": ys})
    return _result(_DOT_KERNELS.choose(xs[0].device, dtypes)(left, right), dtypes)


def _rows(tensors: Sequence[Tensor], count: int) -> list[Tensors]:
    if count < 1 or len(tensors) % count:
        raise ValueError(f"{len(tensors)} tensors do not make {count} lists of one length")
    length = len(tensors) // count
    return [list(tensors[row * length : (row + 1) * length]) for row in range(count)]


@torch.no_grad()
def _gram(tensors: Tensors, count: int) -> Tensor:
    rows, dtypes = _lined_up({f"lists[{n}]": row for n, row in enumerate(_rows(tensors, count))})
    return _result(_GRAM_KERNELS.choose(tensors[0].device, dtypes)(rows), dtypes)


def _add(ys: Tensors, xs: Tensors, alpha: Tensor) -> None:
    checks.check_scalar("alpha", alpha, ys[0].device if ys else alpha.device)
    if not ys and not xs:
        return
    with torch.no_grad():
        (sums, addends), dtypes = _lined_up({"ys": ys, "xs": xs})
        layout.check_no_overlap({"ys": ys}, {"xs": xs})
        _ADD_KERNELS.choose(ys[0].device, dtypes)(sums, addends, alpha)
    layout.write_back(ys, sums)


def _fake_dot(xs: Tensors, ys: Tensors) -> Tensor:
    checks.check_devices({"xs": xs, "ys": ys})
    return xs[0].new_empty((), dtype=result_dtype(*xs, *ys))


def _fake_gram(tensors: Tensors, count: int) -> Tensor:
    checks.check_devices({"tensors": tensors})
    return tensors[0].new_empty(count, count, dtype=result_dtype(*tensors))


def _save(ctx: Any, inputs: tuple[Any, Any], output: Tensor) -> None:
    first, second = inputs
    ctx.save_for_backward(*savable(*first, *(second if isinstance(second, Sequence) else [])))


def _dot_gradient(ctx: Any, grad: Tensor) -> tuple[Tensors, Tensors]:
    xs, ys = _rows(ctx.saved_tensors, 2)
    return [grad * y.to(grad.dtype) for y in ys], [grad * x.to(grad.dtype) for x in xs]


def _gram_gradient(ctx: Any, grad: Tensor) -> tuple[list[Any], None]:
    both, rows = grad + grad.T, _rows(ctx.saved_tensors, grad.shape[0])
    return [
        sum(weights[n] * tensor.to(grad.dtype) for n, tensor in enumerate(column))
        for weights in both.unbind()
        for column in zip(*rows, strict=True)
    ], None


_DOT = define("multi_dot(Tensor[] xs, Tensor[] ys) -> Tensor", _dot, _fake_dot)
_GRAM = define("multi_gram(Tensor[] tensors, int count) -> Tensor", _gram, _fake_gram)
_ADD = define(
    "multi_add_(Tensor(a!)[] ys, Tensor[] xs, Tensor alpha) -> ()",
    _add,
    lambda ys, xs, _: checks.check_devices({"ys": ys, "xs": xs}),
)
torch.library.register_autograd(_DOT, _dot_gradient, setup_context=_save, lib=LIBRARY)
torch.library.register_autograd(_GRAM, _gram_gradient, setup_context=_save, lib=LIBRARY)
