"""Reading the features of any classifier beside its logits."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain.errors import InputError


class Outputs(NamedTuple):
    logits: Tensor
    features: Tensor
    """[B, d]. Of width 0 where the model does not end in a linear layer."""

    def split(self, sizes: int | list[int]) -> list["Outputs"]:
        return list(map(Outputs, self.logits.split(sizes), self.features.split(sizes)))


class Network:
    """A model whose features are the input of its last linear layer, the head."""

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        self.model = model
        self.example = example
        called: list[tuple[nn.Module, Tensor]] = []
        kinds = (module for module in model.modules() if isinstance(module, nn.Linear | nn.ReLU))
        with torch.no_grad(), _watching(kinds, called):
            logits = model.eval()(example)
        self._relu = next((m for m, _ in reversed(called) if isinstance(m, nn.ReLU)), None)
        self.head: nn.Linear | None = None
        for module, inputs in called:
            if isinstance(module, nn.Linear):
                fits = (*inputs.shape[:-1], module.out_features) == logits.shape
                self.head = module if fits else None
        self._tapped: nn.Module | None = self.head

    def __call__(
        self, inputs: Tensor, *more: Tensor | None, weights: dict[str, Tensor] | None = None
    ) -> Outputs:
        """`weights` stand in for the model's parameters of those names."""
        called: list[tuple[nn.Module, Tensor]] = []
        with _watching([] if self._tapped is None else [self._tapped], called):
            if weights is None:
                logits = self.model(inputs, *more)
            else:
                logits = torch.func.functional_call(self.model, weights, (inputs, *more))
        features = called[-1][1] if called else logits[:, :0]
        return Outputs(logits, features if features.dim() == 2 else features.flatten(2).mean(2))

    def use_features(self, *, before_relu: bool = False) -> int:
        """Makes sure that there are features, and returns their width."""
        if self.head is None:
            raise InputError(
                "this method classifies by features, so the model must end in an nn.Linear from "
                "[batch, features] to the logits"
            )
        if before_relu:
            self._tapped = self._relu
            if self._width() != self.head.in_features:
                raise InputError(
                    "features before the ReLU need a last nn.ReLU module whose channels are the "
                    f"head's {self.head.in_features} inputs: use features head-input"
                )
        return self.head.in_features

    def check_can_grow(self, classes: int) -> None:
        if self.head is None or self.head.out_features >= classes:
            return
        twin = self.frozen_copy()
        try:
            ck.nn.grow_linear(cast(nn.Linear, twin.head), classes)
            twin._width()
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"the model's head cannot grow ({error}): give it all {classes} outputs"
            ) from error

    def frozen_copy(self) -> "Network":
        self._width()  # an activation that the model keeps can be copied only without its graph
        twin = copy.deepcopy(self)
        twin.model.requires_grad_(False)
        return twin

    @torch.no_grad()
    def _width(self) -> int:
        self.model.eval()
        return self(self.example).features.shape[1]


@contextlib.contextmanager
def _watching(
    modules: Iterable[nn.Module], called: list[tuple[nn.Module, Tensor]]
) -> Iterator[None]:
    """Notes each call and its input. No hook stays, so the user's model can still be pickled."""

    def note(module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs = (*args, *kwargs.values())[0]
        called.append((module, inputs.clone() if getattr(module, "inplace", False) else inputs))

    hooks = [module.register_forward_pre_hook(note, with_kwargs=True) for module in modules]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
