"""The built-in models, and the check that a model suits the data."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from cltrain.errors import InputError, check_known
from cltrain.models.resnet import resnet18
from cltrain.models.small import convnet, mlp

_CONVOLUTIONAL: dict[str, Callable[[Sequence[int], int], nn.Module]] = {
    "convnet": convnet,
    "resnet18": lambda shape, classes: resnet18(shape[0], classes, width=64),
    "slim-resnet18": lambda shape, classes: resnet18(shape[0], classes, width=20),
}


def check_name(name: str) -> None:
    check_known("model", name, ["mlp", *_CONVOLUTIONAL])


def build(name: str, sample_shape: Sequence[int], classes: int) -> nn.Module:
    check_name(name)
    if name == "mlp":
        return mlp(sample_shape, classes)
    if len(sample_shape) != 3:
        raise InputError(
            f"{name} needs images, not samples of {tuple(sample_shape)}: use --model mlp"
        )
    # oneDNN and cuDNN are both quicker in this format.
    return _CONVOLUTIONAL[name](sample_shape, classes).to(memory_format=torch.channels_last)


def check_fit(model: nn.Module, example: Tensor, classes: int) -> None:
    try:
        with torch.no_grad():
            logits = model.eval()(example)
    except (RuntimeError, ValueError) as error:
        given = f"{example.dtype} {tuple(example.shape)}"
        raise InputError(f"the model cannot take a batch of {given}: {error}") from error
    if not isinstance(logits, Tensor) or logits.dim() != 2 or logits.shape[1] < classes:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"the model must return logits [batch, {classes} classes], not {found}")
