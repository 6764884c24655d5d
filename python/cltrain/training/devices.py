"""Choosing a run's device, and the settings of torch that trade exactness for speed on a GPU."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch

from cltrain.data.augment import PRECISIONS
from cltrain.errors import InputError
from cltrain.features.passes import Passes
from cltrain.options.run import DeviceOptions

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


def available() -> list[torch.device]:
    """The CPU and every GPU."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *gpus]


def pick(name: str) -> torch.device:
    """The device that --device names. Under torchrun, the ranks take the GPUs in turn."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ and (gpus := torch.cuda.device_count()) > 1:
        name = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from error


def shared_by_ranks(name: str) -> bool:
    """Whether several of this machine's ranks would get the same GPU."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if ranks == 1 or pick(name).type != "cuda":
        return False
    return ":" in name or ranks > torch.cuda.device_count()


def check_precision(options: DeviceOptions, device: torch.device) -> None:
    """Refuses a precision that the GPU cannot compute in."""
    on_nvidia = device.type == "cuda" and not torch.version.hip
    if (
        options.precision == "bf16"
        and on_nvidia
        and torch.cuda.get_device_capability(device) < (8, 0)
    ):
        raise InputError(
            f"--precision bf16 needs a GPU of sm_80 or later, which {device} is not: give "
            "--precision fp16"
        )


def passes_for(options: DeviceOptions, device: torch.device) -> Passes:
    """What makes the passes for features, scoring and predictions."""
    if options.fp32_scoring:
        return Passes(torch.float32, functools.partial(tf32, device, False))
    return Passes(PRECISIONS[options.precision], functools.partial(tf32, device, options.tf32))


def forked_random_state(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Leaves the caller's random state as it was."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


@contextlib.contextmanager
def configured(options: DeviceOptions, device: torch.device) -> Iterator[None]:
    """Sets torch up for a run on a GPU, and then back. TF32 is off until a pass asks for it."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(tf32(device, False))
            benchmark = options.cudnn_benchmark is not False and not options.deterministic
            _set(stack, torch.backends.cudnn, "benchmark", benchmark)
            if options.deterministic:
                stack.enter_context(_deterministic())
        yield


@contextlib.contextmanager
def tf32(device: torch.device, allowed: bool) -> Iterator[None]:
    """Whether a GPU's fp32 products and convolutions may round their inputs to TF32."""
    if device.type != "cuda":
        yield
        return
    # torch has an old and a new form of these flags, and raises on reading the old form if the
    # two disagree. So both are set, and the new form is restored last.
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    newer: list[Any] = [matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    with contextlib.ExitStack() as stack:
        for owner in [*newer, torch.backends.mkldnn.matmul]:  # type: ignore[attr-defined]
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with contextlib.suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        matmul.allow_tf32 = cudnn.allow_tf32 = allowed
        for owner in newer:
            owner.fp32_precision = "tf32" if allowed else "ieee"
        yield


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _WORKSPACE not in os.environ:
            os.environ[_WORKSPACE] = ":4096:8"
            stack.callback(os.environ.pop, _WORKSPACE, None)
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)
        _set(stack, torch.backends.cudnn, "deterministic", True)
        # Nothing here reads new memory before writing it, and each fill would be a launch.
        _set(stack, torch.utils.deterministic, "fill_uninitialized_memory", False)
        try:
            yield
        except RuntimeError as error:
            op, found, _ = str(error).partition(" does not have a deterministic implementation")
            if found:
                raise InputError(
                    f"the run needs {op}, which torch cannot compute deterministically on a GPU: "
                    "choose another model, or leave --deterministic out"
                ) from error
            raise


def _set(stack: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
