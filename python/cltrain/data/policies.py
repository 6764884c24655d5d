"""The augmentation policies beyond a padded crop and a flip. Each keeps the images' dtype."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.errors import InputError

OF_TORCHVISION = {
    "autoaugment": "AutoAugment",
    "randaugment": "RandAugment",
    "trivialaugment": "TrivialAugmentWide",
    "augmix": "AugMix",
}
"""These run on the CPU, an image at a time. The others run on the device, a batch at a time."""
_LUMA = 0.299, 0.587, 0.114
_CROP_TRIES = 10


class Policy:
    """Changes a batch of stored images at random. `Transform` calls it in each step."""

    def __init__(
        self,
        name: str,
        least_area: float,
        some: Tensor,
        generator: torch.Generator,
        *,
        flips: bool = True,
    ) -> None:
        self._flips = flips
        self.name, self.least_area, self.generator = name, least_area, generator
        self.crops = name in ("resized-crop", "contrastive")
        """Whether it crops and flips by itself."""
        if name != "resized-crop" and (some.dtype != torch.uint8 or some.shape[1] not in (1, 3)):
            raise InputError(f"--augment-policy {name} needs grey or colour images of bytes")
        self._luma = torch.tensor(_LUMA, device=some.device).view(3, 1, 1)
        self._change: Callable[[Tensor], Tensor] | None = None
        if name in OF_TORCHVISION:
            from torchvision.transforms import v2  # It takes seconds to load.

            is_cifar = name == "autoaugment" and max(some.shape[2:]) <= 64
            chosen = [v2.AutoAugmentPolicy.CIFAR10] * is_cifar
            self._change = getattr(v2, OF_TORCHVISION[name])(*chosen)

    def __call__(self, images: Tensor) -> Tensor:
        if self._change is not None:
            seed = torch.randint(1 << 62, (), generator=self.generator, device=images.device)
            with torch.random.fork_rng(devices=[]):  # torchvision draws from the default generator
                torch.default_generator.manual_seed(int(seed))
                return torch.stack(list(map(self._change, images.cpu()))).to(images.device)
        values = images.float()
        if self.name == "brightness":
            values = values * self._around_one(values, 63 / 255)
        else:
            values = self._resized_crops(values)
        if self.name == "contrastive":
            values = self._jittered(values)
        return values.round_().clamp_(0, 255).byte() if images.dtype == torch.uint8 else values

    def _uniform(self, like: Tensor, *shape: int) -> Tensor:
        return torch.rand(len(like), *shape, generator=self.generator, device=like.device)

    def _around_one(self, like: Tensor, spread: float) -> Tensor:
        return 1 + spread * (2 * self._uniform(like, 1, 1, 1) - 1)

    def _resized_crops(self, images: Tensor) -> Tensor:
        """Each crop is the first of ten draws that fits, with an aspect ratio of 3/4 to 4/3."""
        area, aspect = self._uniform(images, 2, _CROP_TRIES).unbind(1)
        area = self.least_area + (1 - self.least_area) * area
        aspect = (math.log(4 / 3) * (2 * aspect - 1)).exp() * images.shape[2] / images.shape[3]
        sides = torch.stack([area * aspect, area / aspect], 2).sqrt()
        first = (sides <= 1).all(2).float().argmax(1)
        width, height = sides.take_along_dim(first[:, None, None], 1)[:, 0].clamp(max=1).unbind(1)
        across, down, flip = (2 * self._uniform(images, 3) - 1).unbind(1)
        rows, columns = (
            (2 * torch.arange(side, device=images.device) + 1) / side - 1
            for side in images.shape[2:]
        )
        x = (
            torch.outer(width.copysign(flip) if self._flips else width, columns)
            + (across * (1 - width))[:, None]
        )
        y = torch.outer(height, rows) + (down * (1 - height))[:, None]
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def _jittered(self, images: Tensor) -> Tensor:
        """Four in five get another brightness, contrast and saturation. One in five turns grey."""
        changed = (images * self._around_one(images, 0.4)).clamp(0, 255)
        mean = self._grey(changed).mean((1, 2, 3), keepdim=True)
        changed = mean.lerp(changed, self._around_one(images, 0.4)).clamp(0, 255)
        changed = self._grey(changed).lerp(changed, self._around_one(images, 0.4)).clamp(0, 255)
        images = torch.where(self._uniform(images, 1, 1, 1) < 0.8, changed, images)
        return torch.where(self._uniform(images, 1, 1, 1) < 0.2, self._grey(images), images)

    def _grey(self, images: Tensor) -> Tensor:
        return images if images.shape[1] == 1 else (images * self._luma).sum(1, keepdim=True)
