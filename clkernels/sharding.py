"""Models under FSDP2's `fully_shard`, of whose parameters each rank holds a shard."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clkernels import torch_private


def _units(model: nn.Module) -> list[Any]:
    # Nothing is sharded unless this is loaded, and loading it takes a second.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [unit for unit in model.modules() if isinstance(unit, fsdp.FSDPModule)] if fsdp else []


def is_sharded(model: nn.Module) -> bool:
    """Whether `fully_shard` has been applied to the model."""
    return bool(_units(model))


def reshard(model: nn.Module) -> None:
    """After a forward pass, the outermost unit still shows whole copies of its parameters."""
    for unit in _units(model):
        unit.reshard()


def mesh_of(model: nn.Module) -> Any:
    """The device mesh, whose last dimension shards. Any other way of splitting is refused."""
    from torch.distributed.tensor import DTensor, Shard

    reshard(model)
    meshes = set()
    for name, param in model.named_parameters():
        if not (
            isinstance(param, DTensor)
            and type(param.placements[-1]) is Shard
            and all(placement.is_replicate() for placement in param.placements[:-1])
            and param.device.type in (param.device_mesh.device_type, "meta")
        ):
            raise ValueError(
                f"{name} is not sharded by fully_shard alone: apply that to the whole model, "
                "without tensor parallelism, CPU offloading or ignored parameters"
            )
        meshes.add(param.device_mesh)
    mesh, *others = meshes
    if others or (mesh.ndim > 1 and mesh.size() != dist.get_world_size()):
        raise ValueError("all parameters need one mesh, and one with replicas must span all ranks")
    return mesh


def local(tensors: Iterable[Tensor]) -> list[Tensor]:
    """This rank's shard of each tensor. A plain tensor stays as it is."""
    return [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]


def summed(part: Tensor, mesh: Any) -> Tensor:
    """The sum over all shards, whose gradient goes to this rank's part."""
    total = part.detach().clone()
    dist.all_reduce(total, group=mesh.get_group(mesh.ndim - 1))
    return total + (part - part.detach()) if part.requires_grad else total


def shard_of(whole: Tensor, like: Any) -> Tensor:
    """A tensor that all ranks have whole, sharded as the parameter `like` is."""
    from torch.distributed.tensor import distribute_tensor

    sharded = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return sharded.clone()  # A view would keep the whole tensor alive.


@contextlib.contextmanager
def gathered_whole(model: nn.Module) -> Iterator[None]:
    """Within the block the model has whole copies of its parameters, and runs on its own rank."""
    reshard(model)
    places: list[tuple[nn.Module, str, Any]] = [
        (module, name, param)
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    copies: dict[int, nn.Parameter] = {}  # by id, so that tied parameters stay tied
    try:
        for module, name, param in places:
            if id(param) not in copies:
                with torch.inference_mode(False), torch.no_grad():
                    whole = param.full_tensor().detach()
                    copies[id(param)] = nn.Parameter(whole, param.requires_grad)
            setattr(module, name, copies[id(param)])
        with torch_private.without_forward_hooks(model, "torch.distributed.fsdp"):
            yield
    finally:
        for module, name, param in places:
            setattr(module, name, param)
