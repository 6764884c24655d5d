"""Data parallelism: statistics are summed over ranks, and what is derived from them is shared."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Group = Any
"""A `torch.distributed.ProcessGroup`, or None for one process. Some builds lack that class."""
T = TypeVar("T")


def _wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def group_of(model: nn.Module, group: Group) -> Group:
    """The group that was given, or else that of a DistributedDataParallel model."""
    return next((ddp.process_group for ddp in _wrappers(model)), None) if group is None else group


@contextlib.contextmanager
def bypassing_ddp(model: nn.Module) -> Iterator[None]:
    """Its forward pass talks to the other ranks, and then expects every gradient in `.grad`."""
    wrappers = [ddp for ddp in _wrappers(model) if "forward" not in vars(ddp)]
    for wrapper in wrappers:
        vars(wrapper)["forward"] = wrapper.module.__call__
    try:
        yield
    finally:
        for wrapper in wrappers:
            del vars(wrapper)["forward"]


def refuse_sharded(model: nn.Module) -> None:
    # Nothing is sharded unless these are loaded, and loading them takes a second.
    tensors, fsdp = (sys.modules.get(f"torch.distributed.{name}") for name in ("tensor", "fsdp"))
    kinds = (fsdp.FullyShardedDataParallel, fsdp.FSDPModule) if fsdp else ()
    if any(isinstance(module, kinds) for module in model.modules()) or (
        tensors and any(isinstance(param, tensors.DTensor) for param in model.parameters())
    ):
        raise ValueError(
            "the model's parameters are sharded (FSDP or DTensor), and this needs whole ones: use "
            "DistributedDataParallel. Only Refresh and WeightPenalty with the diagonal Fisher work "
            "on shards, if they are made after fully_shard"
        )


def gathered(value: T, group: Group) -> list[T]:
    """Every rank's. Tensors in it should be on the CPU."""
    if group is None:
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def first(tensor: Tensor, group: Group) -> Tensor:
    """The first rank's, which may have another shape."""
    if group is None:
        return tensor
    box = [tensor.detach().cpu()]
    dist.broadcast_object_list(box, dist.get_global_rank(group, 0), group)
    return box[0].to(tensor.device)


@torch.no_grad()
def average_(means: Iterable[Tensor], samples: int, group: Group) -> None:
    """From each rank's means over its own samples to those over all."""
    if group is None:
        return
    share = samples / sum(gathered(samples, group))
    for mean in means:
        part = (share * mean).contiguous()
        dist.all_reduce(part, group=group)
        mean.copy_(part)
