"""A strict stand-in for a GPU. It computes on the CPU, raises where CUDA would, and counts.

    with stand_in.gpu() as device:
        cltrain.run(device="cuda")
    device.steps  # each training step's launches, and the lines in it that wait for the device

`tensors` makes tensors behave as on a GPU, `kernels` stands in for the fused backends, and this
module answers for `torch.cuda`. It cannot show streams, real graphs (steps run eagerly), memory,
time, NCCL, `--compile`, CUDA's autocast lists, or an op that CUDA lacks. It knows the waits
within torch only from a list.
"""

import contextlib
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from cltrain.training.stepper import Stepper
from tests.stand_in import kernels, tensors
from tests.stand_in.tensors import CPU, GPU, NOW, on_gpu

WITH_NVCC, WITHOUT_NVCC = ("cuda", "triton"), ("triton",)


class Step(NamedTuple):
    task: int
    launches: int
    waits: list[str]


class Device:
    """What has happened on the stand-in."""

    def __init__(self):
        self.steps = []

    @contextlib.contextmanager
    def counting(self):
        """Yields the launches and the waits of the block."""
        counts = SimpleNamespace(launches=0, waits=[])
        with tensors.now(counts=(*NOW.counts, counts)):
            yield counts


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    device = CPU

    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.device = GPU if on_gpu(device) else CPU
        return made

    def set_state(self, state):
        if on_gpu(state):
            raise TypeError("RNG state must be a torch.ByteTensor")
        return super().set_state(state)


@contextlib.contextmanager
def gpu(installed=WITH_NVCC, *, interpreted=False, capability=(9, 0)):
    """`installed` names the fused backends. With `interpreted`, the Triton kernels really run."""
    device, step, cast = Device(), Stepper.device_step, torch.autocast.__init__
    group = torch.optim.Optimizer._group_tensors_by_device_and_dtype

    def counted(stepper, *columns):
        with device.counting() as counts:
            loss = step(stepper, *columns)
        device.steps.append(Step(stepper.strategy.tasks_done, counts.launches, counts.waits))
        return loss

    def grouped(*args, **kwargs):
        found = group(*args, **kwargs)
        return {(lists[0][0][0].device, dtype): lists for (_, dtype), lists in found.items()}

    card = SimpleNamespace(
        total_memory=80 << 30, name="stand-in", major=capability[0], minor=capability[1]
    )
    answers = {
        "torch.cuda.is_available": True,
        "torch.cuda.device_count": 1,
        "torch.cuda.get_device_properties": card,
        "torch.cuda.current_stream": SimpleNamespace(cuda_stream=0),
        "torch.cuda.device_of": contextlib.nullcontext(),
        "torch.cuda.get_rng_state": None,
        "torch.cuda.set_rng_state": None,
        "torch.cuda.is_current_stream_capturing": False,
        "torch.accelerator.is_available": False,
        "torch.accelerator.current_accelerator": None,
        "cltrain.training.gpu.graphs.Recorder.suits": False,
    }
    patches = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()} | {
        "torch.Generator": Generator,
        "torch.Tensor.pin_memory": lambda self: self,
        "torch.cuda.default_generators": (Generator(GPU),),
        "torch.autocast.__init__": lambda self, device_type, *a, **k: cast(self, "cpu", *a, **k),
        "torch.autograd._engine_run_backward": tensors.watched(torch.autograd._engine_run_backward),
        "torch.optim.Optimizer._group_tensors_by_device_and_dtype": staticmethod(grouped),
        "cltrain.training.stepper.Stepper.device_step": counted,
    }
    with contextlib.ExitStack() as stack:
        for target, replacement in patches.items():
            stack.enter_context(mock.patch(target, replacement))
        stack.enter_context(kernels.installed(installed, interpreted))
        stack.enter_context(tensors.Calls())
        stack.enter_context(tensors.Ops())
        yield device
