"""Reading the features of any classifier beside its logits."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cltrain.errors import InputError


class Outputs(NamedTuple):
    logits: Tensor
    features: Tensor
    """[B, d]. Of width 0 where the model does not end in a linear layer."""

    def split(self, sizes: list[int]) -> list["Outputs"]:
        return list(map(Outputs, self.logits.split(sizes), self.features.split(sizes)))


class Network:
    """A model whose features are the input of its last linear layer, the head."""

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        self.model = model
        self.example = example
        called = self._trace()
        linear = [(module, shape) for module, shape in called if isinstance(module, nn.Linear)]
        self.head = linear[-1][0] if linear and len(linear[-1][1]) == 2 else None
        self._relu = next((m for m, _ in reversed(called) if isinstance(m, nn.ReLU)), None)
        self._tapped: nn.Module | None = self.head

    def __call__(self, inputs: Tensor) -> Outputs:
        if self._tapped is None:
            logits = self.model(inputs)
            return Outputs(logits, logits[:, :0])
        seen: list[Tensor] = []
        # Hooked for this call only, so that the user's model can still be copied and pickled.
        with self._tapped.register_forward_pre_hook(lambda m, args: seen.append(_kept(m, args[0]))):
            logits = self.model(inputs)
        return Outputs(logits, seen[-1] if seen[-1].dim() == 2 else seen[-1].flatten(2).mean(2))

    def use_features(self, *, before_relu: bool = False) -> int:
        """Makes sure that there are features, and returns their width."""
        if self.head is None:
            raise InputError(
                "this method classifies by features, so the model must end in an nn.Linear that "
                "takes [batch, features]"
            )
        if before_relu and self._relu is None:
            raise InputError("features before the ReLU need a model with an nn.ReLU module")
        if before_relu:
            self._tapped = self._relu
        with torch.no_grad():
            return self(self.example).features.shape[1]

    def frozen_copy(self) -> "Network":
        twin = copy.deepcopy(self)
        twin.model.eval().requires_grad_(False)
        return twin

    def _trace(self) -> list[tuple[nn.Module, torch.Size]]:
        """The linear layers and ReLUs in the order of their calls, with their inputs' shapes."""
        called: list[tuple[nn.Module, torch.Size]] = []
        hooks = [
            module.register_forward_pre_hook(lambda m, args: called.append((m, args[0].shape)))
            for module in self.model.modules()
            if isinstance(module, nn.Linear | nn.ReLU)
        ]
        with torch.no_grad():
            self.model.eval()(self.example)
        for hook in hooks:
            hook.remove()
        return called


def _kept(module: nn.Module, inputs: Tensor) -> Tensor:
    return inputs.clone() if getattr(module, "inplace", False) else inputs
