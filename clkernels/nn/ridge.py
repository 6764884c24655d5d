"""Ridge regression that takes its samples a task at a time, in float64."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.nn.krylov import ShiftedSystems
from clkernels.ops.linear import linear

_STRENGTHS = [10.0**power for power in range(8, -9, -1)]
# Blocks of this many rows keep a product at its peak, and waste little on a symmetric one.
_BLOCK = 512


class RidgeRegression:
    """The sufficient statistics hᵀh and hᵀY of all rows h [N, width] and targets Y [N, C] so far.

    Until the rows outnumber their width, it holds the rows themselves. The system to solve is then
    only as large as they are many.
    """

    def __init__(self, width: int, device: torch.device | str | None = None) -> None:
        self.rows = torch.empty(0, width, dtype=torch.float64, device=device)
        self.targets = self.rows.new_empty(0, 0)
        self.moments: tuple[Tensor, Tensor] | None = None
        """The lower triangle of hᵀh, and hᵀY, once no rows are held."""

    def add(self, rows: Tensor, targets: Tensor) -> None:
        """Adds rows. Their targets may have more columns than the earlier ones."""
        rows, targets = self._checked(rows, targets)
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
        rows, targets = self._checked(rows, targets)
        held, fitted = order.tensor_split([len(rows) // 5])
        if not len(held):
            self.add(rows, targets)
            return 1.0
        used = targets.any(0)  # The other columns are zero in every fit.
        known, wanted, tested = targets[fitted], targets[held][:, used], rows[held]
        if len(rows) <= rows.shape[1]:
            basis = rows[fitted]
            gram = add_lower_(rows.new_zeros(len(basis), len(basis)), basis)
            strength = _best_strength(gram, known[:, used], linear(tested, basis), wanted)
            self.add(rows, targets)
            return strength
        # The statistics need hᵀh in any case, so the search borrows the fitted rows' share of it.
        basis = rows[fitted]
        gram, cross = (
            add_lower_(rows.new_zeros(2 * rows.shape[1:]), basis.T),
            linear(basis.T, known.T),
        )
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

    def to(self, device: torch.device | str) -> "RidgeRegression":
        """Moves the statistics to that device, in place."""
        self.rows, self.targets = self.rows.to(device), self.targets.to(device)
        if self.moments is not None:
            self.moments = self.moments[0].to(device), self.moments[1].to(device)
        return self

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "targets": self.targets, "moments": self.moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows, self.targets, self.moments = state["rows"], state["targets"], state["moments"]

    def _checked(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        width, least = self.rows.shape[1], self.targets.shape[1]
        if targets.dim() != 2 or rows.shape != (len(targets), width) or targets.shape[1] < least:
            raise ValueError(
                f"rows must be [N, {width}] and targets [N, {least} or more], not "
                f"{tuple(rows.shape)} and {tuple(targets.shape)}"
            )
        return rows.detach().to(self.rows), targets.detach().to(self.rows)


def add_lower_(total: Tensor, rows: Tensor) -> Tensor:
    """Adds the lower triangle of rows·rowsᵀ, which is half the work. The rest is undefined."""
    for start in range(0, len(rows), _BLOCK):
        stop = start + _BLOCK
        total[start:, start:stop] += linear(rows[start:], rows[start:stop])
    return total


def _mirror_(gram: Tensor) -> Tensor:
    """Fills in what `add_lower_` has left undefined. Its blocks on the diagonal are whole."""
    for start in range(_BLOCK, len(gram), _BLOCK):
        gram[:start, start : start + _BLOCK] = gram[start : start + _BLOCK, :start].T
    return gram


def _best_strength(gram: Tensor, known: Tensor, tested: Tensor, wanted: Tensor) -> float:
    """Lowers the strength tenfold until the held-out error has clearly begun to rise.

    One Krylov space serves all the large strengths. Each of the others costs a Cholesky
    factorisation, since an eigendecomposition would cost as much as dozens of those.
    """
    best, least, systems = _STRENGTHS[0], math.inf, ShiftedSystems(_mirror_(gram), known)
    for strength in _STRENGTHS:
        if (fit := systems.solve(max(strength, _floor(gram)))) is None:
            fit = _solve(gram, known, strength)
        error = float((linear(tested, fit.T) - wanted).norm())
        if error <= least:
            best, least = strength, error
        if error > 1.01 * least or strength <= _floor(gram):
            break
    return best


def _floor(gram: Tensor) -> float:
    """Equal samples make the matrix singular, and a strength below its rounding would not help."""
    return 1e-14 * float(gram.trace())


def _solve(gram: Tensor, targets: Tensor, strength: float) -> Tensor:
    factor = gram.clone()
    factor.diagonal().add_(max(strength, _floor(gram)))
    halfway = torch.linalg.solve_triangular(_factorise_(factor), targets, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True)


def _factorise_(matrix: Tensor) -> Tensor:
    """Cholesky's factor in place of the lower triangle. Nearly all of the work is in products."""
    for start in range(0, len(matrix), _BLOCK):
        stop = start + _BLOCK
        columns = matrix[start:, start:stop]
        columns -= linear(matrix[start:, :start], matrix[start:stop, :start])
        corner = torch.linalg.cholesky_ex(columns[:_BLOCK]).L
        below = torch.linalg.solve_triangular(corner.T, columns[_BLOCK:], upper=True, left=False)
        columns[:_BLOCK], columns[_BLOCK:] = corner, below
    return matrix
