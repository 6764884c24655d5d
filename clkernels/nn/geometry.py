"""The simplex equiangular tight frame (ETF): K unit vectors at pairwise cosine −1/(K − 1).

These run once a task, in float64 on the CPU. Results go to the input's device, in fp32 or fp64.
"""

import math

import torch
from torch import Tensor


def etf_basis(class_means: Tensor) -> Tensor:
    """U = W Vᵀ from the SVD of the means, centred and normalised: the basis of the nearest ETF.

    One singular vector is arbitrary, so store U: computing it again may give other entries.

    Args:
        class_means: [K, d], with 2 ≤ K ≤ d.

    Returns:
        Orthonormal rows [K, d], for `etf_vertices` and `grow_etf_basis`.
    """
    means = widened("class_means", class_means)
    _check_classes(*means.shape)
    if bad := (~means.isfinite().all(1)).nonzero().flatten().tolist():
        raise ValueError(
            f"the means of classes {bad} are not finite. A class with no samples has no mean: "
            "give each at least one"
        )
    centred = means - means.mean(0)
    # What centring leaves of a mean that was at the centre is rounding, not a direction.
    norms = centred.norm(dim=1, keepdim=True)
    directions = torch.where(norms > 1e-12 * means.norm(), centred / norms, 0)
    left, _, right = torch.linalg.svd(directions - directions.mean(0), full_matrices=False)
    return like(left @ right, class_means)


def grow_etf_basis(
    basis: Tensor, new_classes: int, *, generator: torch.Generator | None = None
) -> Tensor:
    """The basis [K, d] with `new_classes` random rows appended, each orthonormal to all others.

    An old vertex moves to cosine √((K − 1)·K′ / (K·(K′ − 1))) of where it was. From an empty basis
    [0, d] this gives a random ETF.
    """
    old = widened("basis", basis)
    if not isinstance(new_classes, int) or new_classes < 0:
        raise ValueError(f"new_classes must be a count of at least 0, not {new_classes!r}")
    _check_classes(len(old) + new_classes, old.shape[1])
    device = "cpu" if generator is None else generator.device
    draws = torch.randn(new_classes, old.shape[1], generator=generator, device=device)
    orthonormal, triangle = torch.linalg.qr(torch.cat([old, draws.cpu().double()]).T)
    # Householder's signs depend on the draw; these make each direction uniformly random.
    new = (orthonormal * triangle.diagonal().sign()).T[len(old) :]
    return like(torch.cat([old, new]), basis)


def etf_vertices(basis: Tensor) -> Tensor:
    """E = √(K/(K − 1))·(U − the mean of U's rows), for orthonormal rows U [K, d]."""
    rows = widened("basis", basis)
    _check_classes(*rows.shape)
    return like(math.sqrt(len(rows) / (len(rows) - 1)) * (rows - rows.mean(0)), basis)


def _check_classes(classes: int, width: int) -> None:
    if classes < 2:
        raise ValueError(
            f"an ETF needs at least 2 classes, not {classes}: put two or more in the first task"
        )
    if classes > width:
        raise ValueError(
            f"an ETF of {classes} classes needs at least {classes} feature dimensions, but there "
            f"are {width}: use wider features, or project them up with a linear layer"
        )


def widened(name: str, matrix: Tensor) -> Tensor:
    if not isinstance(matrix, Tensor) or matrix.dim() != 2 or not matrix.is_floating_point():
        raise ValueError(f"{name} must be a floating-point matrix")
    return matrix.detach().cpu().double()


def like(result: Tensor, given: Tensor) -> Tensor:
    return result.to(torch.promote_types(given.dtype, torch.float32)).to(given.device).contiguous()
