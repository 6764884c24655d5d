"""A growing orthonormal basis of what past tasks use. It runs once a task, in float64."""

import torch
from torch import Tensor

from clkernels import distributed
from clkernels.nn.geometry import like, widened
from clkernels.ops.linear import linear


def extend_basis(
    basis: Tensor | None,
    queries: Tensor,
    *,
    energy: float,
    update: str = "residual",
    moments: bool = False,
    group: distributed.Group = None,
) -> Tensor:
    """The basis with the fewest rows added that make it hold `energy` of the queries' squared norm.

    Args:
        basis: orthonormal rows [k, d], or None before the first task.
        queries: [n, d]. They are not centred.
        energy: above 0 and at most 1.
        update: "residual" keeps the old rows and adds singular vectors of what they miss, as GPM
            does. "svd" is KOPPA's: the leading singular vectors of the old rows and the queries
            together, in which large queries can push old directions out.
        moments: `queries` is their matrix of second moments [d, d], in any scale, which is all
            that the residual update reads. That is several times as quick for many queries.
        group: the process group whose ranks each pass their own queries, and all get one basis.

    Returns:
        Orthonormal rows [k′, d] on the queries' device, in fp32 (fp64 from fp64 queries).
    """
    rows = widened("queries", queries)
    old = rows[:0] if basis is None else widened("basis", basis)
    if old.shape[1] != rows.shape[1]:
        raise ValueError(f"queries has width {rows.shape[1]}, but basis has {old.shape[1]}")
    if not 0 < energy <= 1:
        raise ValueError(f"energy must be above 0 and at most 1, not {energy}")
    if update not in ("residual", "svd"):
        raise ValueError(f"unknown update {update!r}: choose residual or svd")
    if moments and (update != "residual" or len(rows) != rows.shape[1]):
        raise ValueError("moments=True needs a square matrix, and the residual update")
    if group is not None:
        parts = distributed.gathered(rows.cpu(), group)
        rows = (torch.stack(parts).sum(0) if moments else torch.cat(parts)).to(rows.device)
    shape = rows.shape
    if not rows.isfinite().all():
        raise ValueError("queries holds NaN or infinity")
    if update == "svd":
        old, rows = rows[:0], torch.cat([old, rows])
    if len(rows) > rows.shape[1]:  # the triangle has the same singular values and vectors
        rows = torch.linalg.qr(rows, mode="r").R
    # A direction this weak is what rounding left of the queries or of the stored basis.
    # That spreads over all directions, so each gets only a part of it.
    epsilon = max(torch.finfo(t.dtype).eps for t in (queries, basis) if t is not None)
    spread = sum(max(size, 1) ** -0.5 for size in shape) / 2
    if moments:
        total = rows.trace()
        squares, vectors = torch.linalg.eigh(_outside(_outside(rows, old).T, old))
        squares, vectors = squares.flip(0).clamp_min(0), vectors.T.flip(0)
        real = squares > epsilon * total
    else:
        total = rows.square().sum()
        _, values, vectors = torch.linalg.svd(_outside(rows, old), full_matrices=False)
        squares = values.square()
        real = values > max(epsilon * spread, 8 * min(epsilon, 2.0**-23)) * total.sqrt()
    missed_without = squares.flip(0).cumsum(0).flip(0)
    new = vectors[real & (missed_without > (1 - energy) * total)][: old.shape[1] - len(old)]
    new = torch.linalg.qr(_outside(new, old).T).Q.T
    return distributed.first(like(torch.cat([old, new]), queries), group)


def _outside(rows: Tensor, basis: Tensor) -> Tensor:
    """Twice, since a stored basis is orthonormal only up to its rounding."""
    for _ in range(2):
        rows = rows - linear(linear(rows, basis), basis.T)
    return rows
