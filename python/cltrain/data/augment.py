"""From stored samples to model inputs, a batch at a time, with or without augmentation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain.data.convert.sample_format import DARK, LARGE
from cltrain.data.generators import generator_state, restore_generator
from cltrain.errors import InputError, notify
from cltrain.options.run import InputOptions

OF_TORCHVISION = {
    "autoaugment": "AutoAugment",
    "randaugment": "RandAugment",
    "trivialaugment": "TrivialAugmentWide",
    "augmix": "AugMix",
}
"""These run on the CPU, an image at a time. The others run on the device, a batch at a time."""
_LUMA = 0.299, 0.587, 0.114
_CROP_TRIES = 10
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class ImageFormat(NamedTuple):
    """The side, mean and standard deviation of the images that a pretrained model takes."""

    size: int
    mean: Sequence[float]
    spread: Sequence[float]


class Transform:
    """Scales bytes to [0, 1], and may crop, flip, standardize and resize."""

    def __init__(
        self,
        some: Tensor,
        options: InputOptions,
        seed: int,
        expected: ImageFormat | None = None,
        *,
        size: int | None = None,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
        keeps_distances: bool = False,
        resizes_bytes: bool = False,
    ) -> None:
        """`some` are samples of the first task only, so that later tasks do not leak in.

        With `resizes_bytes`, `plain` rounds a resized image to bytes, as an image processor does.
        """
        images = some.dim() == 4
        self._fused = images and some.dtype == torch.uint8
        colour = self._fused and some.shape[1] == 3
        self.augments = options.augment
        if self.augments is None:
            self.augments = colour or options.augment_policy != "crop-flip"
        self.standardizes = options.standardize
        if self.standardizes is None:
            for_model = expected is not None and some.dtype == torch.uint8
            self.standardizes = colour or for_model or bool(options.mean)
        needs = {
            "--model": expected,
            "--image-size": size,
            "--augment": self.augments,
            "--crop-share": options.crop_share < 1,
            "--channels-last": channels_last,
        }
        for flag, used in needs.items():
            if used and not images:
                raise InputError(f"{flag} needs images, not samples of {tuple(some.shape[1:])}")
        self._channels = None if expected is None else len(expected.mean)
        if self._channels is not None and some.shape[1] not in (1, self._channels):
            raise InputError(
                f"the model takes images of {self._channels} channels, not {some.shape[1]}"
            )
        self.passes_integers = not (
            some.is_floating_point() or some.is_complex() or some.dtype == torch.uint8
        )
        """Whether integers reach the model as they are, as token ids must, or else as floats."""
        self._chose_scaling = options.standardize is not None or bool(self.standardizes)
        self._dtype = dtype
        self._format = torch.channels_last if channels_last else torch.contiguous_format
        self._margin = min(some.shape[2:]) // 8 if images else 0  # the usual 4 pixels of CIFAR
        if options.crop_padding is not None:
            self._margin = options.crop_padding
            if images and self._margin >= min(some.shape[2:]):
                raise InputError("--crop-padding must be below the images' side")
        self._rng = torch.tensor([seed, 0], device=some.device)
        self.generator = torch.Generator(some.device).manual_seed(seed)
        """Crops images that are not bytes, which the fused op does not take."""
        self._policy, self._flips = None, options.flip is not False
        if self.augments and options.augment_policy != "crop-flip":
            self._policy = Augmentation(options, some, self.generator)
        self._mean = self._spread = None
        if self.standardizes and options.mean:
            given = _statistics(options, self._channels or some.shape[1])
            self._mean, self._spread = given.to(some.device)
        elif self.standardizes and expected is not None:
            self._mean, self._spread = torch.tensor(expected[1:], device=some.device)
        elif self.standardizes:
            values = _scaled(some).float()
            spread, self._mean = torch.std_mean(values, (0, *range(2, values.dim())), correction=0)
            self._spread = torch.where(spread > 0, spread, 1)
            if values.dim() == 2:
                self._spread = _spreads_of_columns(values, spread, keeps_distances)
        self.size = size if expected is None else expected.size
        self._resizes = self.size is not None and some.shape[2:] != (self.size, self.size)
        self._share, self._mode = options.crop_share, options.interpolation
        self._squares = self._resizes and options.aspect == "crop"
        if self._share < 1:
            if self.size is None:
                raise InputError("--crop-share needs an --image-size to resize the crop to")
            self._resizes = True
        self._byte_resizing: list[Tensor] = []
        """A matrix for the width and one for the height. At 14 bits, their products are exact."""
        if resizes_bytes and self._fused and self._resizes and self.size is not None:
            for side in reversed(self._centre(some[:1]).shape[2:]):
                matrix = (_resizing(side, self.size, self._mode) * 2**14).round() / 2**14
                self._byte_resizing.append(matrix.float().to(some.device))

    def note_unusual_range(self, some: Tensor) -> None:
        """Tells the user if samples would reach the model nearly black, or with large values."""
        if self.passes_integers or some.is_complex() or some.dtype == torch.bool:
            return
        low, high = (float(value) for value in some.aminmax())
        if self._fused and high < DARK:
            notify(
                f"the images are nearly black: their bytes range from {low:g} to {high:g} of 255. "
                "If they have a smaller range or bit depth, scale them to 0 to 255"
            )
        elif some.dtype != torch.uint8 and max(-low, high) > LARGE and not self._chose_scaling:
            notify(
                f"the inputs range from {low:g} to {high:g}, and reach the model unscaled. Scale "
                "them or give --standardize true, or --standardize false if that is meant"
            )

    def plain(self, stored: Tensor) -> Tensor:
        """The model's fp32 inputs for stored samples, without augmentation."""
        return self._assembled([self._framed(stored)], [None], False, torch.float32)

    def traceable(self, stored: Tensor) -> Tensor:
        """The same inputs as `plain` gives, computed by ops that any exporter knows."""
        if self._channels is not None:
            stored = stored.expand(-1, self._channels, -1, -1)
        inputs = self._in_plain_torch([self._framed(stored)], [None], False)
        if not self._resizes or self._byte_resizing or self.size is None:
            return inputs
        # Resizing is linear, and runtimes differ in their own, so it is stored as two matrices.
        rows, columns = (
            _resizing(side, self.size, self._mode).to(inputs) for side in inputs.shape[2:]
        )
        return rows @ inputs @ columns.T

    def augmented(self, stores: list[Tensor], rows: list[Tensor | None]) -> Tensor:
        """The given rows of each store, augmented and joined into one batch for a training step."""
        if self._squares and self.augments and stores[0].shape[2] != stores[0].shape[3]:
            stores, rows = [self._centre(_gathered(stores, rows), 1)], [None]
        if (policy := self._policy) is not None:
            changed = policy(_gathered(stores, rows))
            return self._assembled([changed], [None], not policy.crops, self._dtype)
        if not self.augments and (self._share < 1 or self._squares):
            stores, rows = [self._centre(_gathered(stores, rows))], [None]
        return self._assembled(stores, rows, bool(self.augments), self._dtype)

    def state_dict(self) -> dict[str, Any]:
        """The statistics that standardize the inputs, and the state of the random crops."""
        return {
            "statistics": (self._mean, self._spread),
            "rng": self._rng.clone(),
            "generator": generator_state(self.generator),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        self._mean, self._spread = state["statistics"]
        self._rng.copy_(state["rng"])
        restore_generator(self.generator, state["generator"])

    def _framed(self, stored: Tensor) -> Tensor:
        images = self._centre(stored)
        for matrix in self._byte_resizing:
            images = (images.float() @ matrix.T + 0.5).floor().clamp(0, 255).byte().mT
        return images.contiguous() if self._byte_resizing else images

    def _centre(self, images: Tensor, share: float | None = None) -> Tensor:
        share = share or self._share
        if share == 1 and not self._squares:
            return images
        short = min(images.shape[2:])
        for axis, side in enumerate(images.shape[2:], 2):
            kept = max(1, round(share * (short if self._squares else side)))
            images = images.narrow(axis, (side - kept) // 2, kept)
        return images.contiguous()

    def _assembled(
        self, stores: list[Tensor], rows: list[Tensor | None], random: bool, dtype: torch.dtype
    ) -> Tensor:
        if self._channels is not None:
            stores = [store.expand(-1, self._channels, -1, -1) for store in stores]
        if self._fused:
            inputs = ck.assemble_batch(
                stores,
                rows,
                mean=self._mean,
                std=self._spread,
                padding=self._margin if random else 0,
                flip=random and self._flips,
                rng=self._rng if random else None,
                dtype=torch.float32 if self._resizes else dtype,
                memory_format=self._format,
            )
            if not self._resizes:
                return inputs
        else:
            inputs = self._in_plain_torch(stores, rows, random)
        if self._resizes and inputs.shape[2:] != (self.size, self.size):
            inputs = F.interpolate(inputs, self.size, mode=self._mode, antialias=True)
        if inputs.dim() == 4:
            inputs = inputs.contiguous(memory_format=self._format)
        # Other inputs, such as features of any range, are left for autocast to round.
        return inputs.to(dtype) if self._fused else inputs

    def _in_plain_torch(
        self, stores: list[Tensor], rows: list[Tensor | None], random: bool
    ) -> Tensor:
        stored = _gathered(stores, rows)
        inputs = _scaled(self._crop_and_flip(stored) if random else stored)
        if not (self.passes_integers or inputs.is_floating_point() or inputs.is_complex()):
            inputs = inputs.float()
        if self._mean is None or self._spread is None:
            return inputs
        shape = (-1, *[1] * (inputs.dim() - 2))
        return (inputs - self._mean.view(shape)).div_(self._spread.view(shape))

    def _crop_and_flip(self, images: Tensor) -> Tensor:
        (count, _, height, width), margin = images.shape, self._margin
        device, generator = images.device, self.generator
        top, left = torch.randint(2 * margin + 1, (2, count), generator=generator, device=device)
        windows = F.pad(images, [margin] * 4).unfold(2, height, 1).unfold(3, width, 1)
        crops = windows[torch.arange(count, device=device), :, top, left]
        if not self._flips:
            return crops
        flipped = torch.rand(count, 1, 1, 1, generator=generator, device=device) < 0.5
        return torch.where(flipped, crops.flip(3), crops)


class Augmentation:
    """Changes a batch of stored images at random. `Transform` calls it in each step."""

    def __init__(self, options: InputOptions, some: Tensor, generator: torch.Generator) -> None:
        self.name = name = options.augment_policy
        self.least_area, self._flips = options.crop_area, options.flip is not False
        self.generator = generator
        self.crops = name in ("resized-crop", "resized-crop-brightness", "contrastive")
        """Whether it crops and flips by itself."""
        if name != "resized-crop" and (some.dtype != torch.uint8 or some.shape[1] not in (1, 3)):
            raise InputError(f"--augment-policy {name} needs grey or colour images of bytes")
        self._luma = torch.tensor(_LUMA, device=some.device).view(3, 1, 1)
        self._change: Callable[[Tensor], Tensor] | None = None
        if name in OF_TORCHVISION:
            from torchvision.transforms import v2  # It takes seconds to load.

            if name == "autoaugment" and max(some.shape[2:]) <= 64:
                self._change = v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10)
            else:
                self._change = getattr(v2, OF_TORCHVISION[name])()

    def __call__(self, images: Tensor) -> Tensor:
        if self._change is not None:
            seed = torch.randint(1 << 62, (), generator=self.generator, device=images.device)
            with torch.random.fork_rng(devices=[]):  # torchvision draws from the default generator
                torch.default_generator.manual_seed(int(seed))
                return torch.stack(list(map(self._change, images.cpu()))).to(images.device)
        values = self._resized_crops(images.float()) if self.crops else images.float()
        if self.name.endswith("brightness"):
            values = values * self._around_one(values, 63 / 255)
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
        signed_width = width.copysign(flip) if self._flips else width
        x = torch.outer(signed_width, columns) + (across * (1 - width))[:, None]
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


def _gathered(stores: list[Tensor], rows: list[Tensor | None]) -> Tensor:
    pairs = zip(stores, rows, strict=True)
    return torch.cat([store if r is None else store.index_select(0, r) for store, r in pairs])


def _statistics(options: InputOptions, channels: int) -> Tensor:
    """--mean and --std as [2, channels]. Grey images take the average of a colour preset's."""
    given = torch.tensor([options.mean, options.std])
    if len(options.mean) not in (1, channels) and channels > 1:
        raise InputError(f"--mean has {len(options.mean)} values, for {channels} channels")
    return (given if channels > 1 else given.mean(1, keepdim=True)).expand(2, channels).clone()


def _spreads_of_columns(values: Tensor, spreads: Tensor, keeps_distances: bool) -> Tensor:
    """A column that is nearly always the same in the first task may vary widely in a later one.

    Its own spread would blow those values up, so it gets that of a usual column, or else 1.
    With `keeps_distances`, columns of like spreads, as an embedding has, share one.
    """
    is_sparse = (values == values.median(0).values).float().mean(0) > 0.9
    usual = spreads[~is_sparse].median().nan_to_num(1).clamp(max=1)
    spreads = torch.where(is_sparse, spreads.maximum(usual), spreads)
    if keeps_distances and len(spreads) >= 32 and spreads.max() < 10 * spreads.min():
        return spreads.square().mean().sqrt().expand_as(spreads).clone()
    return spreads


def _resizing(before: int, after: int, mode: str = "bicubic") -> Tensor:
    """The matrix [after, before] of antialiased resizing along one axis."""
    scale = before / after
    centres = (torch.arange(after, dtype=torch.float64)[:, None] + 0.5) * scale
    x = (torch.arange(before, dtype=torch.float64) + 0.5 - centres).abs() / max(scale, 1)
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    weights = torch.where(x < 1, near, far * (x < 2)) if mode == "bicubic" else (1 - x).relu()
    return weights / weights.sum(1, keepdim=True)


def _scaled(stored: Tensor) -> Tensor:
    return stored / 255 if stored.dtype == torch.uint8 else stored
