"""One layer's Kronecker-factored Fisher, summed over tasks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels import distributed
from clkernels.curvature.kfac_collectors import Layer
from clkernels.ops.kfac import KroneckerFactor, decompose
from clkernels.ops.kfac_eigen import as_matrix, is_truncated


class Block(NamedTuple):
    """The Fisher is tasks·G ⊗ A. The factors are means, as two sums would grow with tasks²."""

    layer: Layer
    tasks: float
    a: Tensor
    """The matrix. If it is low-rank, only its top eigenvalues and then the mean of the rest."""
    g: Tensor
    factor: KroneckerFactor
    transposed: bool = False
    """Whether the weight is stored as [in, out]."""

    @classmethod
    def of(
        cls,
        layer: Layer,
        tasks: float,
        a: Tensor,
        g: Tensor,
        rank: int | None,
        bf16_products: bool,
        group: distributed.Group,
    ) -> "Block":
        """Decomposes the factors. All ranks take the first one's result."""
        factor, a_values, g_values = decompose(a, tasks * g, rank, bf16_products)
        # Eigenvectors are not unique, and other ones would turn the same noise another way.
        factor = KroneckerFactor(*(distributed.first(part, group) for part in factor))
        if is_truncated(factor.a_vectors):
            a = distributed.first(a_values, group)
        if is_truncated(factor.g_vectors):
            g = distributed.first(g_values, group) / tasks
        return cls(layer, tasks, a, g, factor)

    @property
    def shape(self) -> tuple[int, int]:
        """[out, in], with a bias as one more input."""
        return len(self.factor.g_vectors), len(self.factor.a_vectors)

    def as_out_by_in(self, weight: Tensor) -> Tensor:
        """A view of the weight, or of its gradient, with the outputs first."""
        return weight.T if self.transposed else weight

    @property
    def is_low_rank(self) -> bool:
        return self.a.dim() == 1 or self.g.dim() == 1

    def bases(self) -> tuple[Tensor, Tensor]:
        """U_a and U_g in full precision."""
        return self.factor.a_vectors.to(self.a.dtype), self.factor.g_vectors.to(self.a.dtype)

    def matrices(self) -> tuple[Tensor, Tensor]:
        """A and G as dense matrices."""
        return _dense(self.a, self.factor.a_vectors), _dense(self.g, self.factor.g_vectors)

    def trace(self) -> float:
        scales = self.factor.scales
        for dim, vectors in enumerate((self.factor.g_vectors, self.factor.a_vectors)):
            if is_truncated(vectors):
                remaining = len(vectors) - vectors.shape[1]
                scales = scales.sum(dim, keepdim=True) + (remaining - 1) * scales.narrow(dim, -1, 1)
        return float(scales.sum())

    def times(self, change: Tensor, *, corrected: bool, bf16_products: bool) -> Tensor:
        """The Fisher times a change [out, in] of the layer. `corrected` takes EKFAC's scales."""

        def product(left: Tensor, right: Tensor) -> Tensor:
            dtype = torch.bfloat16 if bf16_products else change.dtype
            return (left.to(dtype) @ right.to(dtype)).to(change.dtype)

        def low_rank_product(rows: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
            top = product(rows, vectors) * (values[:-1] - values[-1])
            return product(top, vectors.T).addcmul_(rows, values[-1])

        a_vectors, g_vectors, scales = self.factor
        if corrected and not self.is_low_rank:
            rotated = product(product(g_vectors.T, change), a_vectors)
            return product(product(g_vectors, rotated * scales), a_vectors.T)
        g = self.tasks * self.g
        half = product(g, change) if g.dim() == 2 else low_rank_product(change.T, g, g_vectors).T
        if self.a.dim() == 2:
            return product(half, self.a)
        return low_rank_product(half, self.a, a_vectors)

    def fitted(self, name: str, shape: tuple[int, int], device: torch.device) -> "Block":
        """The block on that device, and with as many outputs. New outputs have no curvature."""
        height, width = self.shape
        if shape[1] != width or shape[0] < height:
            raise ValueError(
                f"{name} is {shape[0]} × {shape[1]}, but its factors are for {height} × {width}; "
                "a factored layer may only gain outputs"
            )
        a, g, a_vectors, g_vectors, scales = (t.to(device) for t in (self.a, self.g, *self.factor))
        if new := shape[0] - height:
            if is_truncated(g_vectors):
                # The new outputs have less curvature than the remaining directions, which the
                # low-rank form cannot express. So G has a full basis until the next update.
                g, rank = as_matrix(g, g_vectors), g_vectors.shape[1]
                others = torch.linalg.qr(g_vectors.to(g.dtype), mode="complete").Q[:, rank:]
                g_vectors = torch.cat([g_vectors, others.to(g_vectors.dtype)], 1)
                scales = torch.cat([scales[:-1], scales[-1:].expand(height - rank, -1)])
            identity = torch.eye(new, dtype=g_vectors.dtype, device=device)
            g_vectors = torch.block_diag(g_vectors, identity)
            g, scales = F.pad(g, (0, new, 0, new)), F.pad(scales, (0, 0, 0, new))
        return self._replace(a=a, g=g, factor=KroneckerFactor(a_vectors, g_vectors, scales))


def _dense(stored: Tensor, vectors: Tensor) -> Tensor:
    return stored if stored.dim() == 2 else as_matrix(stored, vectors)
