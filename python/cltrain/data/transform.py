"""From stored samples to model inputs, a batch at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.config import Config
from cltrain.errors import InputError


class ImageFormat(NamedTuple):
    """What a pretrained model was trained on."""

    size: int
    mean: Sequence[float]
    spread: Sequence[float]


class Transform:
    """Scales bytes to [0, 1], and may crop, flip, standardize and resize."""

    def __init__(
        self, first_task: Tensor, config: Config, seed: int, expected: ImageFormat | None = None
    ) -> None:
        images = first_task.dim() == 4
        colour = images and first_task.shape[1] == 3 and first_task.dtype == torch.uint8
        self.augments = config.augment
        if self.augments is None:  # a crop or a flip would undo a task's own change
            self.augments = colour and config.scenario == "classes"
        self.standardizes = config.standardize
        if self.standardizes is None:
            self.standardizes = colour or (expected is not None and first_task.dtype == torch.uint8)
        needs = {"--model": expected, "--image-size": config.image_size, "--augment": self.augments}
        for flag, used in needs.items():
            if used and not images:
                raise InputError(
                    f"{flag} needs images, not samples of {tuple(first_task.shape[1:])}"
                )
        self.size: int | None = None
        self._channels = None if expected is None else len(expected.mean)
        self.generator = torch.Generator(first_task.device).manual_seed(seed)
        self._statistics: tuple[Tensor, Tensor] | None = None
        if self.standardizes and expected is not None:
            mean, spread = torch.tensor(expected[1:], device=first_task.device)[..., None, None]
            self._statistics = mean, spread
        elif self.standardizes:
            # From the first task alone, as later ones have not arrived. 2,000 samples suffice.
            some = self.plain(first_task[:: len(first_task) // 2000 + 1]).float()
            spread, mean = torch.std_mean(
                some, (0, *range(2, some.dim())), correction=0, keepdim=True
            )
            self._statistics = mean, torch.where(spread > 0, spread, 1)
        self.size = config.image_size if expected is None else expected.size
        if self._channels is not None and first_task.shape[1] not in (1, self._channels):
            raise InputError(
                f"the model takes images of {self._channels} channels, not {first_task.shape[1]}"
            )

    def plain(self, stored: Tensor) -> Tensor:
        inputs = stored / 255 if stored.dtype == torch.uint8 else stored
        if self._channels is not None:
            inputs = inputs.expand(-1, self._channels, -1, -1)
        if self._statistics is not None:
            mean, spread = self._statistics
            inputs = (inputs - mean).div_(spread)
        if self.size is not None and inputs.shape[2:] != (self.size, self.size):
            inputs = F.interpolate(inputs, self.size, mode="bicubic", antialias=True)
        return inputs

    def augmented(self, stored: Tensor) -> Tensor:
        return self.plain(self._crop_and_flip(stored) if self.augments else stored)

    def _crop_and_flip(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        margin = min(height, width) // 8  # the usual 4 pixels of CIFAR
        device, generator = images.device, self.generator
        top, left = torch.randint(2 * margin + 1, (2, count), generator=generator, device=device)
        windows = F.pad(images, [margin] * 4).unfold(2, height, 1).unfold(3, width, 1)
        crops = windows[torch.arange(count, device=device), :, top, left]
        flipped = torch.rand(count, 1, 1, 1, generator=generator, device=device) < 0.5
        return torch.where(flipped, crops.flip(3), crops)
