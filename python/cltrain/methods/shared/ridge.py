"""Ridge regression that takes its samples a task at a time, in float64."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_STRENGTHS = [10.0**power for power in range(8, -9, -1)]
# Blocks of this many rows keep BLAS at its peak, and waste little on a symmetric product.
_BLOCK = 1024


class Ridge:
    """The sufficient statistics hᵀh and hᵀY of all rows h and targets Y so far.

    Until the rows outnumber their width, it holds the rows themselves. The system to solve is then
    only as large as they are many.
    """

    def __init__(self, rows: Tensor, targets: Tensor, moments: tuple[Tensor, Tensor] | None = None):
        self.rows, self.targets = rows, targets
        self.moments = moments
        """The lower triangle of hᵀh, and hᵀY, once no rows are held."""

    def add(self, rows: Tensor, targets: Tensor) -> None:
        """Adds rows. Their targets may have more columns than the earlier ones."""
        padding, width = (0, targets.shape[1] - self.targets.shape[1]), rows.shape[1]
        rows = torch.cat([self.rows, rows]) if len(self.rows) else rows
        targets = torch.cat([F.pad(self.targets, padding), targets])
        if self.moments is None and len(rows) <= width:
            self.rows, self.targets = rows, targets
            return
        gram, cross = self.moments or (
            rows.new_zeros(width, width),
            rows.new_zeros(width, self.targets.shape[1]),
        )
        self.moments = add_lower_(gram, rows.T), F.pad(cross, padding).addmm_(rows.T, targets)
        self.rows, self.targets = rows.new_empty(0, width), targets.new_empty(0, targets.shape[1])

    def add_and_choose(self, rows: Tensor, targets: Tensor, order: Tensor) -> float:
        """Adds rows, and returns the strength at which four fifths of them predict the rest best.

        `order` is a permutation of the rows, which starts with the fifth to hold out.
        """
        held, fitted = order.tensor_split([len(rows) // 5])
        if not len(held):
            self.add(rows, targets)
            return 1.0
        used = targets.any(0)  # The other columns are zero in every fit.
        known, wanted, tested = targets[fitted], targets[held][:, used], rows[held]
        if len(rows) <= rows.shape[1]:
            basis = rows[fitted]
            gram = add_lower_(rows.new_zeros(len(basis), len(basis)), basis)
            strength = _best_strength(gram, known[:, used], tested @ basis.T, wanted)
            self.add(rows, targets)
            return strength
        # The statistics need hᵀh in any case, so the search borrows the fitted rows' share of it.
        basis = rows[fitted]
        gram, cross = add_lower_(rows.new_zeros(2 * rows.shape[1:]), basis.T), basis.T @ known
        strength = _best_strength(gram, cross[:, used], tested, wanted)
        old_gram, old_cross = self.moments or (None, cross[:, :0])
        cross[:, : old_cross.shape[1]] += old_cross
        self.moments = gram if old_gram is None else gram.add_(old_gram), cross
        self.targets = F.pad(self.targets, (0, targets.shape[1] - self.targets.shape[1]))
        self.add(tested, targets[held])
        return strength

    def solution(self, strength: float) -> Tensor:
        """(hᵀh + strength·I)⁻¹ hᵀY."""
        if self.moments is not None:
            return _solve(*self.moments, strength)
        gram = add_lower_(self.rows.new_zeros(len(self.rows), len(self.rows)), self.rows)
        return self.rows.T @ _solve(gram, self.targets, strength)


def add_lower_(total: Tensor, rows: Tensor) -> Tensor:
    """Adds the lower triangle of rows·rowsᵀ, which is half the work. The rest is undefined."""
    for start in range(0, len(rows), _BLOCK):
        stop = start + _BLOCK
        total[start:stop, :stop].addmm_(rows[start:stop], rows[:stop].T)
    return total


def _best_strength(gram: Tensor, known: Tensor, tested: Tensor, wanted: Tensor) -> float:
    """Lowers the strength tenfold until the held-out error has clearly begun to rise.

    Each strength costs a Cholesky factorisation. One eigendecomposition would serve them all, but
    it costs as much as dozens of those, and the search usually ends after four or five.
    """
    best, least = _STRENGTHS[0], math.inf
    for strength in _STRENGTHS:
        error = float((tested @ _solve(gram, known, strength) - wanted).norm())
        if error <= least:
            best, least = strength, error
        if error > 1.01 * least or strength <= _floor(gram):
            break
    return best


def _floor(gram: Tensor) -> float:
    """Equal samples make the matrix singular, and a strength below its rounding would not help."""
    return 1e-14 * float(gram.trace())


def _solve(gram: Tensor, targets: Tensor, strength: float) -> Tensor:
    damped = gram.clone().T  # LAPACK's own layout, in which the triangle is the upper one.
    damped.diagonal().add_(max(strength, _floor(gram)))
    info = damped.new_empty((), dtype=torch.int32)
    torch.linalg.cholesky_ex(damped, upper=True, out=(damped, info))
    halfway = torch.linalg.solve_triangular(damped.T, targets, upper=False)
    return torch.linalg.solve_triangular(damped, halfway, upper=True)
