"""Whether one pass over a step's batches can give each of them its own BatchNorm statistics."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cltrain.models.network import Network

_LAYERS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


class BatchStatistics:
    """The layers of a network that keep statistics of a batch. The `Objective` asks it each step.

    A joined pass equals separate ones only if each such layer is one of torch's BatchNorm layers,
    runs once in a pass, and gets one row for each sample. Passes of two sizes show that.
    """

    def __init__(self, network: Network) -> None:
        self.layers = nn.ModuleList(
            module for module in network.model.modules() if hasattr(module, "running_mean")
        )
        self._least_size = math.inf
        if not self.layers or any(type(layer) not in _LAYERS for layer in self.layers):
            return
        for inputs in (network.example, torch.cat([network.example] * 2)):
            shapes = _shapes(network.model, inputs, self.layers)
            if any([shape[0] for shape in calls] != [len(inputs)] for calls in shapes):
                return
        # A lone sample may give a channel one value. `Network` treats its pass specially.
        self._least_size = 2 if any(calls[0][2:].numel() == 1 for calls in shapes) else 1

    def can_keep_apart(self, sizes: Sequence[int]) -> bool:
        """Whether batches of these sizes may share a pass within `ck.nn.batch_segments`."""
        return min(sizes) >= self._least_size


@torch.no_grad()
def _shapes(model: nn.Module, inputs: Tensor, layers: nn.ModuleList) -> list[list[torch.Size]]:
    """For each layer, the shape of its output in each of its calls."""
    shapes: dict[nn.Module, list[torch.Size]] = {layer: [] for layer in layers}

    def note(layer: nn.Module, _: Any, output: Tensor) -> None:
        shapes[layer].append(output.shape)

    modes = [(module, module.training) for module in model.modules()]
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        model.eval()(inputs)
    for module, training in modes:
        module.training = training
    return list(shapes.values())
