import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.backends.reference.rows import directions, first_best, product, result_dtype


def differences(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """A softmax over two logits is the sigmoid of their difference, which is half the product."""
    inside, outside = weight.to(dtype).unbind(1)
    return inside - outside


def _margins(
    features: Tensor, weight: Tensor, temperature: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The logit of each p_c, 1/‖x‖, and 1/temperature: NaN for one that could not be refused."""
    dtype = result_dtype(features, weight)
    unit, inverse = directions(features.to(dtype))
    temperature = temperature.detach().reshape(()).to(dtype)
    sharpness = torch.where(temperature > 0, 1 / temperature, torch.nan)
    return product(unit, differences(weight, dtype).T) * sharpness, inverse, sharpness


def _best_of_tasks(margins: Tensor, task_sizes: list[int]) -> Tensor:
    if not task_sizes:
        return margins
    return torch.stack([part.amax(1) for part in margins.split(task_sizes, 1)], 1)


def scores(features: Tensor, weight: Tensor, task_sizes: list[int], temperature: Tensor) -> Tensor:
    return _best_of_tasks(_margins(features, weight, temperature)[0], task_sizes).sigmoid()


def predict(
    features: Tensor, weight: Tensor, logits: Tensor, task_sizes: list[int], temperature: Tensor
) -> Tensor:
    if not task_sizes:
        return features.new_full((len(features),), -1, dtype=torch.int64)
    log_scores = F.logsigmoid(
        _best_of_tasks(_margins(features, weight, temperature)[0], task_sizes)
    )
    parts = zip(logits.split(task_sizes, 1), log_scores.split(1, 1), strict=True)
    return first_best(torch.cat([task_logits + log_score for task_logits, log_score in parts], 1))


def loss(
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: Tensor,
    positive: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The losses (with `scale`, their sum times it), and the two parts of their gradient.

    With D = in − out, the gradient in x is `slopes` @ D − `along`·x.
    """
    margins, inverse, sharpness = _margins(features, weight, temperature)
    is_label = labels[:, None] == torch.arange(len(weight), device=labels.device)
    positive = positive.detach().reshape(()).to(margins.dtype)
    valid = is_label.any(1, keepdim=True) & (positive >= 0) & (positive <= 1)
    # Products, because `where` would wait while it moves a scalar from the host to the device.
    shares = torch.where(valid, is_label * positive + ~is_label * (1 - positive), torch.nan)
    wrong = torch.where(is_label, -margins, margins)
    losses = -(shares * F.logsigmoid(-wrong)).sum(1)
    slopes = torch.where(is_label, -shares, shares) * wrong.sigmoid()
    if scale is not None:
        losses, slopes = scale * losses.sum(), scale * slopes
    along = (slopes * margins).sum(1, keepdim=True) * inverse * inverse
    return losses, (slopes * inverse * sharpness).contiguous(), along
