"""`assemble_batch`: a program writes one block of one sample."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from clkernels.backends.reference.batch import Recipe
from clkernels.backends.triton import lists, philox
from clkernels.backends.triton.blocks import narrowed
from clkernels.backends.triton.launching import launch

# A CIFAR image makes three programs, so a batch of 64 covers an H100's 132 processors.
_BLOCK = 1024
# A row of the table: the place of the source's first sample in the batch, its number of images,
# the addresses of its images and of its row numbers (or 0), and the four strides of its images.
_IMAGES, _DATA, _ROWS, _STRIDES, _ROW_WIDTH = map(tl.constexpr, (1, 2, 3, 4, 8))


def assemble_batch(
    images: list[Tensor], rows: list[Tensor | None], recipe: Recipe, out: Tensor
) -> None:
    mean, std, padding, flip, rng = recipe
    words: list[int] = []
    samples = 0
    for store, picks in zip(images, rows, strict=True):
        if taken := (store if picks is None else picks).shape[0]:
            addresses = store.data_ptr(), 0 if picks is None else picks.data_ptr()
            words += samples, store.shape[0], *addresses, *store.stride()
            samples += taken
    if out.numel():
        launch(
            batch_kernel,
            samples * triton.cdiv(out.shape[1:].numel(), _BLOCK),
            out,
            lists.on_device(words, out.device),
            len(words) // _ROW_WIDTH.value,
            *(out if given is None else given for given in (mean, std, rng)),
            padding,
            int(flip),
            *out.shape[1:],
            CHANNELS_LAST=not out.is_contiguous(),
            CENTRES=mean is not None,
            SCALES=std is not None,
            CROPS=rng is not None,
            BLOCK=_BLOCK,
            num_warps=4,
        )
    if rng is not None:
        rng[1:].add_(1)


@triton.jit(do_not_specialize=["sources", "padding", "flips"])
def batch_kernel(
    out: tensor,
    table: tensor,
    sources: tensor,
    mean: tensor,
    std: tensor,
    rng: tensor,
    padding: tensor,
    flips: tensor,
    CHANNELS: constexpr,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    CHANNELS_LAST: constexpr,
    CENTRES: constexpr,
    SCALES: constexpr,
    CROPS: constexpr,
    BLOCK: constexpr,
) -> None:
    SIZE: constexpr = CHANNELS * HEIGHT * WIDTH
    BLOCKS: constexpr = (SIZE + BLOCK - 1) // BLOCK
    sample = (tl.program_id(0) // BLOCKS).to(tl.int64)
    source = lists.find_row(table, sources, sample, _ROW_WIDTH)
    image, picks = sample - tl.load(source), tl.load(source + _ROWS)
    if picks != 0:
        image = tl.load(picks.to(tl.pointer_type(tl.int64)) + image)
    exists = (image >= 0) & (image < tl.load(source + _IMAGES))

    places = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    if CHANNELS_LAST:
        channel, y, x = places % CHANNELS, places // (CHANNELS * WIDTH), places // CHANNELS % WIDTH
    else:
        channel, y, x = places // (HEIGHT * WIDTH), places // WIDTH % HEIGHT, places % WIDTH
    if CROPS:
        seed, offset = tl.load(rng), tl.load(rng + 1)
        down, across, coin, _ = philox.words(seed, offset, sample * 0, philox.NOISE, sample)
        choices = (2 * padding + 1).to(tl.uint32)
        y += tl.umulhi(down, choices).to(tl.int32) - padding
        x = tl.where((flips != 0) & (coin >> 31 != 0), WIDTH - 1 - x, x)
        x += tl.umulhi(across, choices).to(tl.int32) - padding

    strides, written = source + _STRIDES, places < SIZE
    pixels = tl.load(source + _DATA).to(tl.pointer_type(tl.uint8)) + image * tl.load(strides)
    pixels += channel * tl.load(strides + 1) + y * tl.load(strides + 2) + x * tl.load(strides + 3)
    # A missing image has no rows. Triton 3.9's interpreter cannot broadcast `exists` into a mask.
    inside = written & (y >= 0) & (y < tl.where(exists, HEIGHT, 0)) & (x >= 0) & (x < WIDTH)
    # Exact divisions, so that every backend makes the same number of a byte.
    values = tl.div_rn(tl.load(pixels, mask=inside, other=0).to(tl.float32), 255.0)
    if CENTRES:
        values -= tl.load(mean + channel, mask=written, other=0.0)
    if SCALES:
        values = tl.div_rn(values, tl.load(std + channel, mask=written, other=1.0))
    values = narrowed(tl.where(exists, values, float("nan")), out.dtype.element_ty)
    tl.store(out + sample * SIZE + places, values, mask=written)
