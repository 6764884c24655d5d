"""`fisher_ascent_`: one pass over a whole parameter list, with the noise made in registers."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from clkernels.backends import list_steps
from clkernels.backends.triton import lists, philox
from clkernels.backends.triton.blocks import SMALLEST, scalar, widened
from clkernels.backends.triton.launching import launch, passed

# A thread has two 16-byte loads of each operand in flight, and four blocks share the search for
# the tensor. Chosen by that reasoning; bench/sweep_tiles.py measures the alternatives.
TILE = lists.Tile(chunk=4096, block=1024, warps=4)


def fisher_ascent_(
    operands: list[list[Tensor]], scalars: list[Tensor], rng: Tensor, normalize: bool
) -> None:
    params, grads, _, saved = operands
    norms = list_steps.norms(params, grads) if normalize else None
    for group in lists.groups(operands if saved else operands[:3], TILE):
        launch(
            ascent_kernel,
            group.chunks,
            group.table,
            group.tensors,
            *(passed(value, rng.device) for value in scalars),
            rng,
            rng if norms is None else norms,
            len(params),
            *group.dtypes[:3],
            *(value.device == rng.device for value in scalars),
            NORMALIZES=normalize,
            SAVES=bool(saved),
            **TILE.constants(),
        )
    rng[1:].add_(1)  # a launch of its own, because every program above reads the offset


@triton.jit(do_not_specialize=["tensors", "list_length"])
def ascent_kernel(
    table: tensor,
    tensors: tensor,
    lr: tensor,
    damping: tensor,
    temperature: tensor,
    rng: tensor,
    norms: tensor,
    list_length: tensor,
    PARAM: constexpr,
    GRAD: constexpr,
    FISHER: constexpr,
    LR_ON_DEVICE: constexpr,
    DAMPING_ON_DEVICE: constexpr,
    TEMPERATURE_ON_DEVICE: constexpr,
    NORMALIZES: constexpr,
    SAVES: constexpr,
    CHUNK: constexpr,
    BLOCK: constexpr,
) -> None:
    row, start, middle, end = lists.find_chunk(table, tensors, 4 if SAVES else 3, CHUNK, BLOCK)
    params, grads = lists.operand(row, 0, PARAM), lists.operand(row, 1, GRAD)
    fishers, saved = lists.operand(row, 2, FISHER), lists.operand(row, 3 if SAVES else 0, PARAM)
    place, seed, offset = tl.load(row + lists.PLACE), tl.load(rng), tl.load(rng + 1)

    rate, tau = scalar(lr, LR_ON_DEVICE), scalar(temperature, TEMPERATURE_ON_DEVICE)
    shift = scalar(damping, DAMPING_ON_DEVICE)
    # The host cannot check a value on the device without waiting for it.
    shift = tl.where((shift >= SMALLEST) & (tau >= 0.0), shift, float("nan"))
    if NORMALIZES:
        grad_norm = tl.load(norms + list_length + place)
        rate = tl.where(grad_norm == 0.0, 0.0, rate)
        drift = rate * tl.div_rn(tl.load(norms + place), tl.where(grad_norm == 0.0, 1.0, grad_norm))
        spread = rate * tl.sqrt_rn(tau)
    else:
        drift, spread = rate, tl.sqrt_rn(2.0 * tl.abs(rate) * tau)

    for RAGGED in tl.static_range(2):
        while start < (end if RAGGED else middle):
            before = lists.load_raw(params, start, end, RAGGED, BLOCK)
            grad = lists.load(grads, start, end, RAGGED, BLOCK)
            fisher = lists.load(fishers, start, end, RAGGED, BLOCK)
            group = start >> 2 | tl.arange(0, BLOCK // 4)
            noise = tl.zeros([BLOCK], tl.float32)
            if spread != 0.0:
                noise = spread * philox.normals(seed, offset, place, group)
            # Also without noise: the reciprocal root is one instruction, and a division is many.
            root = tl.rsqrt(fisher + shift)
            if NORMALIZES:
                noise *= root
            moved = widened(before) + root * (drift * grad * root + noise)
            if tl.float32 != PARAM:
                x0, x1, x2, x3 = philox.words(seed, offset, place, philox.ROUNDING, group)
                moved = _rounded_at_random(moved, philox.in_order(x0, x1, x2, x3), PARAM)
            if SAVES:
                lists.store(saved, before, start, end, RAGGED)
            lists.store(params, moved, start, end, RAGGED)
            start += BLOCK


@triton.jit
def _rounded_at_random(value: tensor, random: tensor, DTYPE: constexpr) -> tensor:
    """Adds random bits below the last one that the dtype keeps, then drops all of those bits."""
    DROPPED: constexpr = 16 if tl.bfloat16 == DTYPE else 13
    magnitude = tl.abs(value)
    # Lifted by 2^-14, an fp16 subnormal has the spacing of the smallest normal numbers.
    lift = tl.where(magnitude < 6.103515625e-05, 0.0 if DROPPED == 16 else 6.103515625e-05, 0.0)
    bits = (magnitude + lift).to(tl.uint32, bitcast=True) + (random >> (32 - DROPPED))
    rounded = (bits >> DROPPED << DROPPED).to(tl.float32, bitcast=True) - lift
    signed = rounded.to(tl.uint32, bitcast=True) | value.to(tl.uint32, bitcast=True) >> 31 << 31
    return tl.where(value != value, value, signed.to(tl.float32, bitcast=True))
