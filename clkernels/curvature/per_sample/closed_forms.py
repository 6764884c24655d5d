"""Sums of squared per-sample gradients, from layers' inputs and the gradients of their outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.curvature.per_sample.taps import Use
from clkernels.ops.gradient_squares import accumulate_gradient_squares_
from clkernels.ops.squares import accumulate_squares_

# The most elements of per-sample gradients, and of patches, that exist at a time, unless one
# sample's are more. On a CPU they should stay in the cache; a GPU wants few launches.
_WORKSPACE = {"cpu": 1 << 20}
_DEVICE_WORKSPACE = 1 << 26
_CHANNELS_FIRST = ("conv", "batch_norm", "instance_norm", "group_norm")


class Share(NamedTuple):
    """One use's part of a parameter's gradient. The tensors start with [samples, rows of each]."""

    use: Use
    role: str
    inputs: Tensor
    delta: Tensor

    @property
    def form(self) -> str:
        return self.use.kind if self.role == "weight" else self.role

    def sides(self) -> tuple[Tensor, Tensor]:
        """For a linear weight, left and right such that a sample's gradient is leftᵀ·right."""
        return (self.inputs, self.delta) if self.use.transposed else (self.delta, self.inputs)


def accumulate(total: Tensor, shares: Sequence[Share]) -> None:
    """Adds each sample's squared gradient. A parameter with several uses has a share of each."""
    products = [share.sides() for share in shares if share.form == "linear"]
    lookups = [share for share in shares if share.form == "embedding" and not share.use.transposed]
    if len(products) + len(lookups) == len(shares):
        sides = [_joined(side) for side in zip(*products, strict=True)]
        if sides:
            accumulate_gradient_squares_(total, sides[1], sides[0])
        if lookups:
            _add_lookups(total, lookups, sides)
    elif len(shares) == 1 and _is_plain_convolution(shares[0]):
        _add_convolution(total, shares[0])
    else:
        _add_materialised(total, shares)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """The rows of several uses count as more rows of one."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)


def _looked_up(share: Share, dtype: torch.dtype) -> Tensor:
    """The gradient of each row that was looked up. The padding index gets none."""
    delta, padding = share.delta.to(dtype), share.use.options.get("padding_idx")
    if padding is None:
        return delta
    padding %= len(share.use.options["weight"])
    return delta.masked_fill((share.inputs == padding)[..., None], 0)


def _add_lookups(total: Tensor, shares: Sequence[Share], sides: Sequence[Tensor]) -> None:
    """For embeddings. With a tied linear layer of gradient M, it adds (E + M)² − M²."""
    indices = _joined([share.inputs.long() for share in shares])
    delta = _joined([_looked_up(share, total.dtype) for share in shares])
    # A token that a sample repeats has one gradient, the sum. It goes to the token's first place
    # in the sorted row, and the other places keep zeros.
    indices, order = indices.sort(1)
    first = torch.empty_like(order).scatter_(1, order, torch.searchsorted(indices, indices))
    summed = torch.zeros_like(delta).scatter_add_(1, first[..., None].expand_as(delta), delta)
    other = summed
    if sides:
        left, right = sides
        picked = left.gather(2, indices[:, None].expand(-1, left.shape[1], -1))
        other = torch.baddbmm(summed, picked.mT.to(total.dtype), right.to(total.dtype), alpha=2)
    rows = indices.flatten()
    # Unlike `index_add_`, this adds in a fixed order on a GPU.
    total.index_put_((rows,), (summed * other).flatten(0, 1), accumulate=True)
    if sides:  # rounding may leave a square below 0
        total[rows] = total[rows].clamp_min_(0)


def _is_plain_convolution(share: Share) -> bool:
    plain = share.form == "conv" and share.use.options.get("groups", 1) == 1
    return plain and share.inputs.shape[1] == 1 and share.inputs.dim() <= 5


def _add_convolution(total: Tensor, share: Share) -> None:
    inputs, delta, options = share.inputs.squeeze(1), share.delta.squeeze(1), share.use.options
    geometry = {key: options[key] for key in ("stride", "padding", "dilation") if key in options}
    if total.dim() == 3:  # a 1-D convolution is a 2-D one of height 1
        total, inputs, delta = total[:, :, None], inputs[:, :, None], delta[:, :, None]
        for key, value in geometry.items():
            if not isinstance(value, str):
                geometry[key] = int(key != "padding"), *_each(value, 1)
    accumulate_gradient_squares_(total, inputs, delta, **geometry)


def _add_materialised(total: Tensor, shares: Sequence[Share]) -> None:
    """Forms the gradients of a few samples at a time."""
    sizes = [total.numel()]
    sizes += [s.inputs[0].numel() * total.shape[2:].numel() for s in shares if s.form == "conv"]
    step = max(1, _WORKSPACE.get(total.device.type, _DEVICE_WORKSPACE) // max(1, *sizes))
    for start in range(0, len(shares[0].delta), step):
        first, *others = (
            _gradients(
                s._replace(
                    inputs=s.inputs[start : start + step], delta=s.delta[start : start + step]
                ),
                total,
            )
            for s in shares
        )
        accumulate_squares_([total], [sum(others, first)])


def _gradients(share: Share, like: Tensor) -> Tensor:
    """[samples, *like.shape]."""
    use, delta, count = share.use, share.delta.to(like.dtype), len(share.delta)
    if share.form == "linear":
        left, right = (side.to(like.dtype) for side in share.sides())
        return left.mT @ right
    if share.form == "conv":
        groups, rows = use.options.get("groups", 1), delta.shape[1]
        seen = patches(share.inputs.flatten(0, 1).to(like.dtype), like.shape[2:], use.options)
        seen = seen.reshape(count * rows * groups, like[0].numel(), -1)
        products = delta.reshape(len(seen), -1, seen.shape[2]) @ seen.mT
        return _summed(products.view(count, rows, *like.shape), 1)
    if share.form == "embedding":
        table = delta.new_zeros(count, *use.options["weight"].shape)
        places = share.inputs.long()[..., None].expand_as(delta)
        table.scatter_add_(1, places, _looked_up(share, like.dtype))
        return table.mT if use.transposed else table
    if "shared" in use.options:
        shared, param = use.options["shared"], use.options["params"][share.role]
        deltas = _summed(delta, 1).reshape(count, *shared.shape).to(shared.dtype)
        grads = [torch.autograd.grad(shared, param, own, retain_graph=True)[0] for own in deltas]
        return torch.stack([grad.to_dense() for grad in grads]).to(like.dtype)
    if share.role == "weight" and use.kind != "broadcast":
        delta = _normalized(use, share.inputs.to(like.dtype)).mul_(delta)
    positions = range(3, delta.dim()) if use.kind in _CHANNELS_FIRST else ()
    return _summed(delta, 1, *positions).reshape(count, *like.shape)


def _summed(tensor: Tensor, *dims: int) -> Tensor:
    return tensor.squeeze(dims) if all(tensor.shape[d] == 1 for d in dims) else tensor.sum(dims)


def _normalized(use: Use, inputs: Tensor) -> Tensor:
    """The norm layer's output before its scale and shift."""
    options = {
        key: value.to(inputs.dtype) if isinstance(value, Tensor) else value
        for key, value in use.options.items()
        if key not in ("weight", "bias")
    }
    rows = inputs.squeeze(1) if inputs.shape[1] == 1 else inputs.flatten(0, 1)
    return getattr(F, use.kind)(rows, **options).unflatten(0, inputs.shape[:2])


def _each(value: int | Sequence[int], dims: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * (dims // len(values))


def patches(images: Tensor, kernel: Sequence[int], options: Mapping[str, Any]) -> Tensor:
    """A view [B, channels, *kernel, *positions] of the padded images, in any dimensions."""
    dims, padding = len(kernel), options.get("padding", 0)
    stride, dilation = (_each(options.get(key, 1), dims) for key in ("stride", "dilation"))
    reach = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
    if padding == "same":
        sides = [side for span in reversed(reach) for side in (span // 2, span - span // 2)]
    else:
        amounts = _each(0 if padding == "valid" else padding, dims)
        sides = [side for amount in reversed(amounts) for side in (amount, amount)]
    windows = F.pad(images, sides) if any(sides) else images
    for dim in range(dims):
        windows = windows.unfold(2 + dim, reach[dim] + 1, stride[dim])[..., :: dilation[dim]]
    return windows.permute(0, 1, *range(2 + dims, 2 + 2 * dims), *range(2, 2 + dims))
