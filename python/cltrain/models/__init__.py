"""Building a model, and checking that it suits the data."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from cltrain.config import Config
from cltrain.data.transform import Transform
from cltrain.errors import InputError
from cltrain.models.network import Network
from cltrain.models.resnet import resnet18
from cltrain.models.small import alexnet, convnet, mlp
from cltrain.options import METHODS

_CONVOLUTIONAL: dict[str, Callable[[Sequence[int], int], nn.Module]] = {
    "convnet": convnet,
    "alexnet": alexnet,
    "resnet18": lambda shape, classes: resnet18(shape[0], classes, width=64),
    "slim-resnet18": lambda shape, classes: resnet18(shape[0], classes, width=20),
}
BUILT_IN = ["mlp", *_CONVOLUTIONAL]


def check_name(name: str) -> None:
    if name not in BUILT_IN:
        from cltrain.models import pretrained  # timm takes seconds to load

        pretrained.check_name(name, BUILT_IN)


def prepare(
    config: Config, own: nn.Module | None, first_task: Tensor, classes: int, seed: int
) -> tuple[Network, Transform]:
    """The model on the data's device, and what turns stored samples into its inputs."""
    model, expected = own, None
    if own is None and config.model not in BUILT_IN:
        from cltrain.models import pretrained

        model, expected = pretrained.build(config, classes)
    elif config.weights != Config.weights:
        raise InputError("--weights needs a --model from timm, the hub or a folder")
    transform = Transform(first_task, config, seed, expected)
    example = transform.plain(first_task[:2])
    if model is None:
        model = build(config.model, example.shape[1:], classes)
    _check_fit(model.to(example.device), example, 0 if METHODS[config.method].own_head else classes)
    return Network(model, example), transform


def build(name: str, sample_shape: Sequence[int], classes: int) -> nn.Module:
    if name == "mlp":
        return mlp(sample_shape, classes)
    if len(sample_shape) != 3:
        raise InputError(
            f"{name} needs images, not samples of {tuple(sample_shape)}: use --model mlp"
        )
    # oneDNN and cuDNN are both quicker in this format.
    return _CONVOLUTIONAL[name](sample_shape, classes).to(memory_format=torch.channels_last)


def _check_fit(model: nn.Module, example: Tensor, classes: int) -> None:
    try:
        with torch.no_grad():
            logits = model.eval()(example)
    except (RuntimeError, ValueError, AssertionError) as error:
        given = f"{example.dtype} {tuple(example.shape)}"
        raise InputError(f"the model cannot take a batch of {given}: {error}") from error
    if not isinstance(logits, Tensor) or logits.dim() != 2 or logits.shape[1] < classes:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"the model must return logits [batch, {classes} classes], not {found}")
