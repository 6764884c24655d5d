import torch
from torch import Tensor

from clkernels.backends.reference.rows import directions, product, result_dtype


def loss(
    features: Tensor,
    vertices: Tensor,
    labels: Tensor,
    teacher: Tensor | None,
    weights: tuple[Tensor, Tensor],
    scale: float | None,
    with_gradient: bool,
) -> tuple[Tensor, Tensor]:
    """The losses (with `scale`, their sum times it), and their gradient in the features."""
    dtype = result_dtype(features, vertices, teacher)
    unit, inverse = directions(features.to(dtype))
    targets = [own_vertices(vertices, labels).to(dtype)]
    if teacher is not None:
        targets.append(directions(teacher.detach().to(dtype))[0])
    losses, gradient = unit.new_zeros(len(unit)), unit.new_zeros(unit.shape)
    for weight, target in zip(weights, targets, strict=False):
        cosine = (unit * target).sum(1, keepdim=True)
        slope = weight.reshape(()).to(dtype) * (cosine - 1)
        losses = losses + 0.5 * (slope * (cosine - 1))[:, 0]
        if with_gradient:
            gradient = gradient + slope * inverse * (target - cosine * unit)
    if scale is not None:
        losses, gradient = scale * losses.sum(), scale * gradient
    return losses, gradient.contiguous() if with_gradient else unit.new_empty(0, unit.shape[1])


def own_vertices(vertices: Tensor, labels: Tensor) -> Tensor:
    """Each sample's vertex; NaN for a label out of range, which on a GPU cannot raise."""
    if not len(vertices):
        return vertices.new_full((len(labels), vertices.shape[1]), torch.nan)
    safe = labels.long().clamp(0, len(vertices) - 1)
    return torch.where((safe == labels)[:, None], vertices[safe], torch.nan)


def classify(features: Tensor, vertices: Tensor, mask: Tensor | None) -> Tensor:
    if not len(vertices):
        return features.new_full((len(features),), -1, dtype=torch.int64)
    dtype = result_dtype(features, vertices)
    # Dividing a row by its norm would not change its winner. As in `argmax`, NaN wins.
    scores = product(features.to(dtype), vertices.T.to(dtype))
    scores = scores.nan_to_num(nan=torch.inf, posinf=torch.inf)
    if mask is None:
        return scores.argmax(1)
    return torch.where(mask.any(-1), torch.where(mask, scores, -torch.inf).argmax(1), -1)


def logits(features: Tensor, vertices: Tensor) -> Tensor:
    dtype = result_dtype(features, vertices)
    return product(directions(features.to(dtype))[0], vertices.T.to(dtype))


def logits_backward(grad: Tensor, features: Tensor, vertices: Tensor) -> Tensor:
    unit, inverse = directions(features.to(grad.dtype))
    by_unit = product(grad, vertices.to(grad.dtype))
    return (inverse * (by_unit - (by_unit * unit).sum(1, keepdim=True) * unit)).contiguous()
