"""Solving (G + s·I) X = B for many shifts s in one small space."""

import torch
from torch import Tensor

from clkernels.ops.linear import linear

# The space may have this share of all dimensions. It has then cost one or two factorisations of G.
_LARGEST_SHARE = 1 / 8
# The residual that counts as solved, relative to B.
_TOLERANCE = 1e-6


class ShiftedSystems:
    """The block Krylov space of B, G·B, G²·B and so on, which is the same for every shift.

    It grows as the shifts need it. The larger a shift, the fewer dimensions it takes.
    """

    def __init__(self, matrix: Tensor, targets: Tensor) -> None:
        """`matrix` is G, which is symmetric and positive semi-definite, and `targets` is B."""
        self.matrix, self.targets, self.size = matrix, targets.T, 0
        room = int(_LARGEST_SHARE * len(matrix))
        # The rows of `basis` are orthonormal, and those of `images` are their products with G.
        self.basis, self.images = matrix.new_empty(2, room, len(matrix))
        self.projected = matrix.new_zeros(room, room)

    def solve(self, shift: float) -> Tensor | None:
        """X, or None if the largest space does not hold it."""
        while (solution := self._within_space(shift)) is None:
            # Growing by a share keeps the trials' cost small beside that of the products.
            wanted = 1.2 * self.size
            if not self._add_block():
                return None
            while self.size < wanted and self._add_block():
                pass
        return solution

    def _within_space(self, shift: float) -> Tensor | None:
        if not self.size:
            return None
        basis, images = self.basis[: self.size], self.images[: self.size]
        damped = self.projected[: self.size, : self.size].clone()
        damped.diagonal().add_(shift)
        factor = torch.linalg.cholesky_ex(damped).L  # If it fails, the residual shows that.
        weights = torch.cholesky_solve(linear(basis, self.targets), factor).T
        solution = linear(weights, basis.T)
        residual = linear(weights, images.T) + shift * solution - self.targets
        return solution.T if residual.norm() <= _TOLERANCE * self.targets.norm() else None

    def _add_block(self) -> bool:
        start, stop = self.size, self.size + len(self.targets)
        if stop > len(self.basis):
            return False
        block = self.images[2 * start - stop : start] if start else self.targets
        earlier = self.basis[:start]
        for _ in range(2):  # Once would leave rounding errors of the size of the new directions.
            known = linear(linear(block, earlier), earlier.T)
            block = torch.linalg.qr((block - known).T).Q.T
        self.basis[start:stop], self.images[start:stop] = block, linear(block, self.matrix)
        self.projected[start:stop, :stop] = linear(self.images[start:stop], self.basis[:stop])
        self.size = stop
        return True
