"""The checks that stand between every op and its kernels, which get raw pointers."""

import math
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from clkernels.backends.native import fast_checks

INTEGERS = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8})
FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})
_DTYPE, _DEVICE, _IS_CPU, _LAYOUT, _IS_NESTED = map(
    operator.attrgetter, ("dtype", "device", "is_cpu", "layout", "is_nested")
)
_COUNTERS = frozenset({torch.int64})
_SCALARS = ("temperature", "positive", "align", "distill")
_LARGEST = torch.finfo(torch.float32).max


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


def check_fake_arguments(names: str, arguments: Sequence[object]) -> None:
    """`check_devices` for an op's single tensors. Its scalars may be on the host."""
    check_devices(
        {
            name: [value]
            for name, value in zip(names.split(), arguments, strict=False)
            if isinstance(value, Tensor) and not (value.is_cpu and name in _SCALARS)
        }
    )


def check_lists(lists: Mapping[str, Sequence[Tensor]]) -> set[torch.dtype]:
    """Lists of one length, of floating-point tensors on one device. Returns their dtypes."""
    (first, leading), *others = lists.items()
    for name, tensors in others:
        if len(tensors) != len(leading):
            raise ValueError(f"{name} has {len(tensors)} tensors, but {first} has {len(leading)}")
    if leading and fast_checks.plain(*lists.values()):
        return {torch.float32}
    every = [tensor for tensors in lists.values() for tensor in tensors]
    dtypes = set(map(_DTYPE, every))
    # Whole-list tests are several times quicker; the loop is there to name the culprit.
    if not (
        dtypes <= FLOATS
        and (all(map(_IS_CPU, every)) or len(set(map(_DEVICE, every))) == 1)
        and set(map(_LAYOUT, every)) <= {torch.strided}
        and not any(map(_IS_NESTED, every))
        and all(map(Tensor.data_ptr, every))
    ):
        for name, tensors in lists.items():
            for index, tensor in enumerate(tensors):
                check_tensor(f"{name}[{index}]", tensor, leading[0].device)
    return dtypes


def check_matrices(**matrices: Tensor | None) -> set[torch.dtype]:
    """Floating-point matrices of one width, on one device. Returns their dtypes."""
    shapes = fast_checks.shapes([matrix for matrix in matrices.values() if matrix is not None])
    if shapes and len(shapes[0]) == 2 and len({shape[1:] for shape in shapes}) == 1:
        return {torch.float32}
    first, leading = next(iter(matrices.items()))
    assert leading is not None
    device, dtypes = leading.device, set()
    for name, matrix in matrices.items():
        if matrix is None:
            continue
        check_tensor(name, matrix, device)
        if matrix.dim() != 2:
            raise ValueError(f"{name} must be a matrix, not of shape {tuple(matrix.shape)}")
        if matrix.shape[1] != leading.shape[1]:
            raise ValueError(
                f"{name} has width {matrix.shape[1]}, but {first} has {leading.shape[1]}"
            )
        dtypes.add(matrix.dtype)
    return dtypes


def check_shape(name: str, tensor: Tensor, *allowed: Sequence[int]) -> None:
    if tensor.shape not in allowed:
        shapes = " or ".join(str(tuple(shape)) for shape in allowed)
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have {shapes}")


def check_labels(labels: Tensor, count: int, classes: int, device: torch.device) -> None:
    """Their range is checked here on the CPU, and on a GPU by the kernel, which gives NaN."""
    check_tensor("labels", labels, device, INTEGERS)
    check_shape("labels", labels, (count,))
    if count and labels.is_cpu:
        lowest, highest = extremes(labels)
        if lowest < 0 or highest >= classes:
            raise ValueError(
                f"labels run from {lowest} to {highest}, but there are {classes} classes: "
                "count labels from 0, and add new classes before training on them"
            )


def check_shapes(name: str, tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> None:
    if fast_checks.shapes(tensors) == shapes:
        return
    for index, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        if tensor.shape != shape:
            check_shape(f"{name}[{index}]", tensor, shape)


def check_alike(lists: Mapping[str, Sequence[Tensor]]) -> None:
    """Every list has the shapes of the first."""
    if fast_checks.alike(*lists.values()):
        return
    (_, leading), *others = lists.items()
    shapes = shapes_of(leading)
    for name, tensors in others:
        check_shapes(name, tensors, shapes)


def shapes_of(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    return fast_checks.shapes(tensors) or [tensor.shape for tensor in tensors]


def check_scalar(name: str, scalar: Tensor, device: torch.device, least: float = -math.inf) -> None:
    """A value on the CPU is checked here, and one on a GPU by the kernel, which gives NaN."""
    if scalar.dim() != 0 and scalar.shape != (1,):
        raise ValueError(f"{name} must be one number, not of shape {tuple(scalar.shape)}")
    if not scalar.is_cpu:
        check_tensor(name, scalar, device)
        return
    value = float(scalar.item())
    if not abs(value) <= _LARGEST:
        raise ValueError(f"{name} must be finite, not {value}")
    if value < least:
        bound = f"positive (at least {least:.1e})" if least > 0 else f"at least {least:g}"
        raise ValueError(f"{name} must be {bound}, not {value}")


def reduction_scale(reduction: str, rows: int) -> float | None:
    """What multiplies the sum of the losses. As in torch, the mean of none is NaN."""
    if reduction == "mean":
        return 1 / rows if rows else math.nan
    if reduction not in ("sum", "none"):
        raise ValueError(f"reduction must be one of mean, sum, none, not {reduction!r}")
    return 1.0 if reduction == "sum" else None


def check_floats(device: torch.device, **tensors: Tensor | None) -> set[torch.dtype]:
    """Floating-point tensors on the device. Returns their dtypes."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for name, tensor in given.items():
        check_tensor(name, tensor, device)
    return {tensor.dtype for tensor in given.values()}


def check_one_dtype(**tensors: Tensor | None) -> None:
    """Floating-point tensors of the first one's dtype and device."""
    first, leading = next(iter(tensors.items()))
    assert leading is not None
    for name, tensor in tensors.items():
        if tensor is not None:
            check = _check_device if tensor.is_meta else check_tensor
            check(name, tensor, leading.device)
            if tensor.dtype is not leading.dtype:
                raise TypeError(f"{name} is {tensor.dtype}, but {first} is {leading.dtype}")


def check_dimensions(name: str, tensor: Tensor, **sizes: int | None) -> None:
    """The keywords name the dimensions in their order. None allows any size."""
    wanted = sizes.values()
    if tensor.dim() != len(sizes) or any(
        size is not None and size != found for size, found in zip(wanted, tensor.shape, strict=True)
    ):
        shape = ", ".join(key if size is None else f"{key}={size}" for key, size in sizes.items())
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be [{shape}]")


def check_counters(name: str, counters: Tensor, device: torch.device, *names: str) -> None:
    """The state of a generator, which a kernel writes to."""
    check_tensor(name, counters, device, _COUNTERS)
    if counters.shape != (len(names),) or counters.stride() == (0,):
        found = tuple(counters.shape)
        raise ValueError(f"{name} must be [{', '.join(names)}], not of shape {found}")


def extremes(indices: Tensor) -> tuple[int, int]:
    """For a training batch, Python's own sort is the quickest."""
    few = indices.shape[0] <= 128
    values = sorted(indices.tolist()) if few else [int(end) for end in indices.aminmax()]
    return values[0], values[-1]
