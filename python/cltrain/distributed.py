"""The processes of a data-parallel run. All draw the same batches, and each takes a share."""

import atexit
import gc
import importlib
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cltrain.errors import notify

T = TypeVar("T")
Pass = Callable[[], Tensor]


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of a run, and the ways to exchange values with them."""

    rank: int = 0
    count: int = 1

    @classmethod
    def join(cls, device: torch.device, task: str, shares_gpu: bool = False) -> "Ranks":
        """Joins the other processes under torchrun. Ranks with different options work alone."""
        if not dist.is_available():
            return cls()
        if not dist.is_initialized() and "TORCHELASTIC_RUN_ID" in os.environ:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            if shares_gpu:  # which NCCL refuses
                notify("ranks share a GPU, so they talk through gloo: start one rank for each GPU")
            # Imported later, as optimizers do, it would hold the group in its default arguments.
            # The group's threads would then outlive Python, and could abort a finished run.
            importlib.import_module("torch.distributed.nn")
            dist.init_process_group("nccl" if device.type == "cuda" and not shares_gpu else "gloo")
            atexit.register(dist.destroy_process_group)
            atexit.register(gc.collect)  # It runs first, and frees the wrappers that hold it too.
        if not dist.is_initialized():
            return cls()
        ranks = cls(dist.get_rank(), dist.get_world_size())
        return ranks if len(set(ranks.gathered(task))) == 1 else cls()

    @property
    def group(self) -> Any:
        """The process group, or None for a run on one process."""
        return dist.group.WORLD if self.count > 1 else None

    @property
    def writes(self) -> bool:
        """Whether this is the rank that writes the run's files."""
        return self.rank == 0

    @property
    def share(self) -> slice:
        """This rank's rows of a batch that is shared out."""
        return slice(self.rank, None, self.count)

    def can_share(self, samples: int) -> bool:
        """Whether each rank would get the two samples that BatchNorm needs."""
        return self.count > 1 and samples >= 2 * self.count

    def weight(self, samples: int) -> float:
        """The factor on this rank's mean that makes the ranks' average the mean over all."""
        return len(range(samples)[self.share]) * self.count / samples

    def whole(self, share: Tensor, samples: int) -> Tensor:
        """All ranks' rows in their order, without gradients."""
        rows = share.new_zeros(samples, *share.shape[1:])
        rows[self.share] = share.detach()
        dist.all_reduce(rows)
        return rows

    def average(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each tensor's mean over the ranks."""
        if self.count == 1:
            return tensors
        flat = torch.cat([tensor.flatten() for tensor in tensors]).div_(self.count)
        dist.all_reduce(flat)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def gathered(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def first(self, state: Any, device: torch.device) -> Any:
        """The first rank's state, with its tensors on this rank's device."""
        file = io.BytesIO()
        torch.save(state if self.writes else None, file)
        box = [file.getvalue()]
        dist.broadcast_object_list(box, 0)
        return torch.load(io.BytesIO(box[0]), device, weights_only=True)

    def averaging(self, params: list[Tensor]) -> Callable[[Pass], Tensor]:
        """Runs a pass so that its backward leaves the ranks' mean gradient in `.grad`."""
        trained = [param for param in params if param.requires_grad]
        if self.count == 1 or not trained:
            return lambda compute: compute()
        return DistributedDataParallel(_Passes(trained), find_unused_parameters=True)


class _Passes(nn.Module):
    """Stands for a whole step, which may call the model often and train other parameters too."""

    def __init__(self, params: list[Tensor]) -> None:
        super().__init__()
        self.params = nn.ParameterList(params)

    def forward(self, compute: Pass) -> Tensor:
        return compute()
