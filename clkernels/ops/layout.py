"""Memory layout for the in-place ops: refusing overlaps, and lining operands up for a kernel."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from clkernels.backends.native import fast_checks


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of the dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def densely(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor, or a copy where it has gaps."""
    return [tensor if is_dense(tensor) else tensor.contiguous() for tensor in tensors]


def contiguous(tensors: Sequence[Tensor]) -> list[Tensor]:
    return (
        list(tensors) if fast_checks.plain(tensors) else [tensor.contiguous() for tensor in tensors]
    )


def beside(tensor: Tensor, other: Tensor) -> Tensor:
    """The tensor on the other's device. A copy to a GPU does not wait for it."""
    return tensor.to(other.device, non_blocking=other.is_cuda)


def padded(old: Tensor, like: Tensor) -> Tensor:
    """`old` in the leading corner of zeros that have the shape, order and device of `like`."""
    grown = torch.zeros_like(like, dtype=old.dtype)
    grown[tuple(map(slice, old.shape))] = old
    return grown


def laid_out_like(tensors: Sequence[Tensor], models: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor, or a copy where its memory order is not its dense model's."""
    return [
        tensor
        if tensor.stride() == model.stride() or (tensor.is_contiguous() and model.is_contiguous())
        else torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
        for tensor, model in zip(tensors, models, strict=False)
    ]


def lined_up(leading: list[Tensor], *others: list[Tensor]) -> list[list[Tensor]]:
    """The lists, dense and in the memory order of the first. Tensors are copied where needed."""
    if fast_checks.plain(leading, *others):
        return [leading, *others]
    dense = densely(leading)
    return [dense, *(laid_out_like(tensors, dense) for tensors in others)]


def write_back(originals: Sequence[Tensor], staged: Sequence[Tensor]) -> None:
    """Finishes an in-place op: copies the staged tensors home and tells autograd of the change."""
    for original, copy in zip(originals, staged, strict=True):
        if copy is not original:
            original.detach().copy_(copy)
    torch.autograd.graph.increment_version(originals)


def check_no_overlap(
    written: Mapping[str, Sequence[Tensor]], read: Mapping[str, Sequence[Tensor]]
) -> None:
    """No written element may share its memory with another element, written or read."""
    if fast_checks.apart(len(written), *written.values(), *read.values()):
        return
    lists = {**written, **read}
    tensors = [tensor for group in lists.values() for tensor in group]
    writes = sum(map(len, written.values()))

    def name(position: int) -> str:
        return [f"{key}[{i}]" for key, group in lists.items() for i in range(len(group))][position]

    extents = [t.nbytes if t.is_contiguous() else _extent(t) for t in tensors]
    for position, tensor in enumerate(tensors[:writes]):
        if not tensor.is_contiguous() and _overlaps_itself(tensor):
            raise ValueError(
                f"{name(position)} is written to, but its strides {tensor.stride()} overlap; "
                "pass a clone"
            )
    # A sweep over the addresses. `reaching` holds the ends of the tensors that are still open.
    reaching: list[tuple[int, int]] = []
    furthest = 0
    for start, position in sorted(zip(map(Tensor.data_ptr, tensors), itertools.count())):
        if not extents[position]:
            continue
        if start >= furthest:
            furthest = start + extents[position]
            reaching = [(furthest, position)]
            continue
        reaching = [span for span in reaching if span[0] > start]
        for _, other in reaching:
            first, second = sorted((other, position))
            if first < writes and _intersect(tensors[first], tensors[second]):
                raise ValueError(
                    f"{name(first)} is written to, but shares memory with {name(second)}; "
                    "list each tensor once"
                )
        reaching.append((start + extents[position], position))
        furthest = max(reaching)[0]


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _addresses(tensor: Tensor) -> Tensor:
    addresses = torch.tensor(tensor.data_ptr(), device="cpu")
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        steps = torch.arange(size, device="cpu") * (stride * tensor.element_size())
        addresses = addresses[..., None] + steps
    return addresses.flatten()


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return stride == 0 or len(_addresses(tensor).unique()) < tensor.numel()
        reach += (size - 1) * stride
    return False


def _intersect(a: Tensor, b: Tensor) -> bool:
    """For tensors whose extents meet: two columns of one matrix do, and share nothing."""
    if is_dense(a) and is_dense(b):
        return True
    ours, theirs = _addresses(a), _addresses(b).sort().values
    first = torch.searchsorted(theirs, ours - b.element_size(), right=True)
    return bool((torch.searchsorted(theirs, ours + a.element_size()) > first).any())
