"""The eigenpairs of one Kronecker factor: all of them, or only the largest."""

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.ops import checks
from clkernels.ops.linear import product

# The Krylov space has at least this many blocks and dimensions. A block is a little wider than the
# rank, since the last vectors of a block converge slowly.
_BLOCKS = 4
_LEAST_DIMENSIONS = 512
_SPARE_VECTORS = 16


def eigenpairs(name: str, factor: Tensor, rank: int | None) -> tuple[Tensor, Tensor]:
    """Eigenvalues, none below 0, and eigenvectors as columns, in float64.

    A factor that is wider than `rank` gives `rank` vectors and one more value: the last is the mean
    of the remaining eigenvalues, and is no larger than any other.
    """
    checks.check_tensor(name, factor, factor.device)
    if factor.dim() != 2 or factor.shape[0] != factor.shape[1]:
        raise ValueError(f"{name} must be a square matrix, not of shape {tuple(factor.shape)}")
    if not factor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    matrix = (factor if factor.is_cuda else factor.cpu()).detach().double()
    if rank is None or len(matrix) <= rank:
        values, vectors = torch.linalg.eigh(matrix)
        return values.clamp_min(0), vectors
    values, vectors = _largest(matrix, rank)
    rest = ((matrix.trace() - values.sum()) / (len(matrix) - rank)).clamp_min(0)
    return torch.cat([values.clamp_min(rest), rest[None]]), vectors


def _largest(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Block Lanczos iteration with full reorthogonalisation, from a fixed random start."""
    size, width = len(matrix), rank + _SPARE_VECTORS
    dimensions = width * max(_BLOCKS, -(-_LEAST_DIMENSIONS // width))
    if size <= 1.25 * dimensions:  # the full decomposition costs no more
        values, vectors = torch.linalg.eigh(matrix)
        return values[-rank:], vectors[:, -rank:]
    generator = torch.Generator().manual_seed(0)

    def random_block() -> Tensor:
        return torch.randn(size, width, generator=generator, device="cpu").to(matrix)

    basis, projected = matrix.new_empty(size, dimensions), matrix.new_zeros(dimensions, dimensions)
    block = product(matrix, random_block())
    for start in range(0, dimensions, width):
        # A factor of low rank runs out of new directions. The small random part supplies some.
        block = F.normalize(block, dim=0, eps=1e-300) + 1e-11 * random_block()
        earlier = basis[:, :start]
        for _ in range(2 if start else 1):
            block = torch.linalg.qr(block - product(earlier, product(earlier.T, block))).Q
        stop = start + width
        basis[:, start:stop] = block
        block = product(matrix, block)
        projected[start:stop, :stop] = product(block.T, basis[:, :stop])
    values, vectors = torch.linalg.eigh(projected)  # reads the lower triangle only
    return values[-rank:], product(basis, vectors[:, -rank:])


def is_truncated(vectors: Tensor) -> bool:
    """Whether these are only the top eigenvectors of their factor."""
    return vectors.shape[1] < vectors.shape[0]


def as_matrix(values: Tensor, vectors: Tensor) -> Tensor:
    """The dense factor that the top eigenpairs and the mean of the rest stand for."""
    vectors = vectors.to(values.dtype)
    matrix = (vectors * (values[:-1] - values[-1])) @ vectors.T
    matrix.diagonal().add_(values[-1])
    return matrix


def check_rank(rank: int | None) -> None:
    if rank is not None and (not isinstance(rank, int) or isinstance(rank, bool) or rank < 1):
        raise ValueError(f"rank must be None or a whole number of at least 1, not {rank!r}")
