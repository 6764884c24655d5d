"""Each method's training of two tasks, with its work between them, beside its bare passes.

The floor repeats the run's passes through the backbone, with their backward passes, and nothing
else: no data, loss, optimizer or fit. The rows count the passes for each training sample, so that
one which the method's maths does not need shows too.
"""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import timm
import torch
from torch import Tensor, nn

import clkernels as ck
import cltrain
from bench.gaps import Gap, seconds_of
from bench.runs.protocol import made_up
from clkernels import torch_private
from cltrain.strategy import registry
from cltrain.training.trainer import Trainer

_NEED_OTHER_INPUT = "unified", "zeroshot", "textlda"
FEATURES = [name for name in registry.built_in(registry.METHOD) if name not in _NEED_OTHER_INPUT]
FEATURES += ["derpp+refresh", "derpp+pronc"]
# A ResNet, a ViT with the side of its images, the batch, and the samples of a task.
SIZES = {
    "small": ("slim-resnet18", "vit_tiny_patch16_224", 64, 16, 128),
    "large": ("resnet18", "vit_small_patch16_224", 96, 48, 96),
}
_BACKBONES = nn.Sequential, timm.models.VisionTransformer, ck.nn.PrefixViT, ck.nn.AdapterViT
# Their own defaults would make this benchmark take hours.
_SHORTER: dict[str, dict[str, Any]] = {
    "csrel": {"rounds": 2, "steps": 2, "reference_epochs": 1},
    "mas": {"samples": 16},
}


class _Pass(NamedTuple):
    module: nn.Module
    inputs: tuple[Any, ...]
    training: bool
    has_gradient: bool


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _with_gradient(tree: Any) -> list[Tensor]:
    """The tensors that need a gradient, also the parameters of modules such as adapters."""
    leaves = torch_private.leaves(tree)
    each = (leaf.parameters() if isinstance(leaf, nn.Module) else [leaf] for leaf in leaves)
    return [t for some in each for t in some if torch.is_tensor(t) and t.requires_grad]


@contextlib.contextmanager
def _recording(passes: list[_Pass]) -> Iterator[None]:
    """Notes each outermost call of a backbone on images."""
    depth = 0

    def recorded(forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, *inputs: Any) -> Any:
            nonlocal depth
            depth += 1
            try:
                outputs = forward(module, *inputs)
            finally:
                depth -= 1
            if not depth and inputs[0].dim() == 4:
                kept = torch_private.map_tensors(_fresh, inputs)
                passes.append(_Pass(module, kept, module.training, bool(_with_gradient(outputs))))
            return outputs

        return call

    with contextlib.ExitStack() as patches:
        for kind in _BACKBONES:
            patches.enter_context(mock.patch.object(kind, "forward", recorded(kind.forward)))
        yield


def _bare_seconds(passes: list[_Pass]) -> float:
    """On copies of the modules, so that the run goes on as it would."""
    copies = {one.module for one in passes}
    twins = {module: ck.nn.accelerate(copy.deepcopy(module)) for module in copies}
    seconds = 0.0
    for module, inputs, training, has_gradient in passes:
        twin = twins[module].train(training)
        trained = _with_gradient([inputs, twin]) if has_gradient else []
        start = time.process_time()
        with torch.set_grad_enabled(bool(trained)):
            outputs = _with_gradient(twin(*inputs))
        if outputs:
            ones = [*map(torch.ones_like, outputs)]
            torch.autograd.grad(outputs, trained, ones, allow_unused=True)
        seconds += time.process_time() - start
    return seconds


def measure(feature: str, size: str) -> Gap:
    resnet, vit, side, batch, samples = SIZES[size]
    method, _, added = feature.partition("+")
    options: dict[str, Any] = {"method": method, "model": resnet, "tasks": 2, "epochs": 2}
    options |= {"batch_size": batch, "buffer_size": samples // 2, "lr": 1e-3, "augment": True}
    options |= {"": {}, "refresh": {"refresh": "diagonal"}, "pronc": {"add": "pronc"}}[added]
    kind = registry.find(method, registry.METHOD)[1]
    if kind.own_head or "model" in kind.defaults:
        options |= {"model": vit, "weights": "random", "image_size": side}
    options["cache"] = False
    passes: list[_Pass] = []
    times, train_task = [], Trainer.train_task

    def timed(trainer: Trainer, task: cltrain.Task) -> None:
        earlier = len(passes)
        with _recording(passes):
            own = seconds_of(lambda: train_task(trainer, task))
        times.append((own, _bare_seconds(passes[earlier:])))

    with mock.patch.object(Trainer, "train_task", timed):
        data = made_up(2 * samples, (3, 32, 32), 8)
        cltrain.run(dataset=data, method_options=_SHORTER.get(method, {}), device="cpu", **options)
    own, floor = map(sum, zip(*times, strict=True))
    both, forward = (
        sum(len(one.inputs[0]) for one in passes if one.has_gradient == trains) / (2 * samples)
        for trains in (True, False)
    )
    counts = f"{both:.1f} passes with a gradient and {forward:.1f} without, for each sample"
    return Gap(f"{options['model']}, batch {batch}", own, floor, counts)
