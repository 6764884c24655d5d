"""From stored samples to model inputs, a batch at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.config import Config
from cltrain.errors import InputError


class Transform:
    """Scales bytes to [0, 1], and may standardize, crop and flip."""

    def __init__(self, first_task: Tensor, config: Config, seed: int) -> None:
        images = first_task.dim() == 4
        colour = images and first_task.shape[1] == 3 and first_task.dtype == torch.uint8
        self.augments = colour if config.augment is None else config.augment
        self.standardizes = colour if config.standardize is None else config.standardize
        if self.augments and not images:
            raise InputError(
                f"--augment needs images, not samples of {tuple(first_task.shape[1:])}"
            )
        self.generator = torch.Generator(first_task.device).manual_seed(seed)
        self._statistics: tuple[Tensor, Tensor] | None = None
        if self.standardizes:
            # From the first task alone, as later ones have not arrived. 2,000 samples suffice.
            some = self.plain(first_task[:: len(first_task) // 2000 + 1]).float()
            spread, mean = torch.std_mean(
                some, (0, *range(2, some.dim())), correction=0, keepdim=True
            )
            self._statistics = mean, torch.where(spread > 0, spread, 1)

    def plain(self, stored: Tensor) -> Tensor:
        inputs = stored / 255 if stored.dtype == torch.uint8 else stored
        if self._statistics is None:
            return inputs
        mean, spread = self._statistics
        return (inputs - mean).div_(spread)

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
