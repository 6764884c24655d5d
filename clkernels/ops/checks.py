"""The checks that stand between every op and its kernels, which get raw pointers."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})


def check_tensor(
    name: str, tensor: Tensor, device: torch.device, dtypes: frozenset[torch.dtype] = FLOATS
) -> None:
    _check_device(name, tensor, device)
    if tensor.dtype not in dtypes:
        allowed = " or ".join(sorted(map(str, dtypes)))
        raise TypeError(f"{name} is {tensor.dtype}, but must be {allowed}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if not tensor.data_ptr() and tensor.numel():
        raise ValueError(f"{name} has no memory: its storage was freed")


def _check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {device}")


def check_devices(lists: Mapping[str, Sequence[Tensor]]) -> None:
    """For fake kernels: one meta tensor sends a call there, where it would silently do nothing."""
    named = [(f"{name}[{i}]", t) for name, tensors in lists.items() for i, t in enumerate(tensors)]
    for name, tensor in named:
        _check_device(name, tensor, named[0][1].device)


def check_lists(lists: Mapping[str, Sequence[Tensor]]) -> set[torch.dtype]:
    """Lists of one length, of floating-point tensors on one device. Returns their dtypes."""
    (first, leading), *others = lists.items()
    for name, tensors in others:
        if len(tensors) != len(leading):
            raise ValueError(f"{name} has {len(tensors)} tensors, but {first} has {len(leading)}")
    every = [tensor for tensors in lists.values() for tensor in tensors]
    dtypes = {tensor.dtype for tensor in every}
    # Whole-list tests are several times quicker; the loop is there to name the culprit.
    if not (
        dtypes <= FLOATS
        and len({tensor.device for tensor in every}) == 1
        and all(tensor.layout is torch.strided and not tensor.is_nested for tensor in every)
        and all(map(Tensor.data_ptr, every))
    ):
        for name, tensors in lists.items():
            for index, tensor in enumerate(tensors):
                check_tensor(f"{name}[{index}]", tensor, leading[0].device)
    return dtypes


def check_shapes(name: str, tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> None:
    for index, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        if tensor.shape != shape:
            raise ValueError(
                f"{name}[{index}] has shape {tuple(tensor.shape)}, but must have {tuple(shape)}"
            )


def check_scalar(name: str, scalar: Tensor, device: torch.device, least: float = -math.inf) -> None:
    """A value on the CPU is checked here, and one on a GPU by the kernel, which gives NaN."""
    if scalar.dim() != 0 and scalar.shape != (1,):
        raise ValueError(f"{name} must be one number, not of shape {tuple(scalar.shape)}")
    if not scalar.is_cpu:
        check_tensor(name, scalar, device)
        return
    value = float(scalar)
    if not abs(value) <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} must be finite, not {value}")
    if value < least:
        bound = f"positive (at least {least:.1e})" if least > 0 else f"at least {least:g}"
        raise ValueError(f"{name} must be {bound}, not {value}")
