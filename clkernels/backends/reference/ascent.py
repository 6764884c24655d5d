import torch
from torch import Tensor

from clkernels.backends.reference import philox

# Elements at a time: bounds the temporaries, which are many times the size of their slice.
_SLICE = 1 << 18


def fisher_ascent_(
    operands: list[list[Tensor]], scalars: list[Tensor], rng: Tensor, normalize: bool
) -> None:
    params, grads, fishers, saved = ([_memory_order(t) for t in tensors] for tensors in operands)
    for copy, param in zip(saved, params, strict=False):
        copy.copy_(param)
    # A temperature on a device cannot be read without waiting for it.
    noisy = not scalars[2].is_cpu or float(scalars[2]) != 0
    for place, (param, grad, fisher) in enumerate(zip(params, grads, fishers, strict=True)):
        dtype = torch.promote_types(param.dtype, torch.float32)
        lr, damping, temperature = (scalar.reshape(()).to(dtype) for scalar in scalars)
        if normalize:
            grad_norm = _norm(grad).to(dtype)
            drift = torch.where(grad_norm == 0, 0, lr * _norm(param).to(dtype) / grad_norm)
            noise = lr * temperature.sqrt() * (grad_norm != 0)
        else:
            drift, noise = lr, (2 * lr.abs() * temperature).sqrt()
        for start in range(0, len(param), _SLICE):
            part = slice(start, start + _SLICE)
            curvature = fisher[part].to(dtype) + damping
            count = len(curvature)
            update = drift * grad[part].to(dtype) / curvature
            if noisy:
                normal = philox.normals(rng, place, start, count, dtype)
                update += noise * normal / (curvature if normalize else curvature.sqrt())
            moved = param[part].to(dtype) + update
            if param.dtype != dtype:
                random = philox.words(rng, place, philox.ROUNDING, start, count)[:count]
                moved = _round_stochastically(moved, random, param.dtype)
            param[part] = moved
    rng[1] += 1


def _memory_order(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def _norm(flat: Tensor) -> Tensor:
    dtype = torch.float32 if flat.is_mps else torch.float64
    return torch.stack([part.to(dtype).square().sum() for part in flat.split(_SLICE)]).sum().sqrt()


def _round_stochastically(value: Tensor, random: Tensor, dtype: torch.dtype) -> Tensor:
    """Adds random bits below the last one that `dtype` keeps, then drops all of those bits."""
    dropped = 16 if dtype == torch.bfloat16 else 13
    magnitude = value.abs()
    # Lifted by 2^-14, an fp16 subnormal has the spacing of the smallest normal numbers.
    lift = (magnitude < 2**-14).float() * (2**-14 if dtype == torch.float16 else 0.0)
    bits = (magnitude + lift).view(torch.int32) + (random >> (32 - dropped)).int()
    rounded = (bits >> dropped << dropped).view(torch.float32) - lift
    return torch.where(value.isnan(), value, rounded.copysign(value)).to(dtype)
