"""Reading the features of any classifier beside its logits."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain.errors import InputError

Weights = dict[str, Tensor]
_UNREAD = torch.empty(0)


class Outputs(NamedTuple):
    logits: Tensor
    features: Tensor
    """[B, d]. Of width 0 where the model does not end in a linear layer."""

    def split(self, sizes: int | list[int]) -> list["Outputs"]:
        logits = self.logits.split(sizes)
        features = (
            [_UNREAD] * len(logits) if self.features is _UNREAD else self.features.split(sizes)
        )
        return list(map(Outputs, logits, features))

    @staticmethod
    def joined(parts: list["Outputs"]) -> "Outputs":
        return Outputs(*map(torch.cat, zip(*parts, strict=True))) if parts[1:] else parts[0]


class Network:
    """A model whose features are the input of its last linear layer, the head."""

    def __init__(
        self, model: nn.Module, example: Tensor, dtype: torch.dtype = torch.float32
    ) -> None:
        self.model = model
        self.example = example
        self.dtype = dtype
        """Of the passes within a step."""
        self.uses_compiled = False
        self._compiled: Callable[..., Outputs] | None = None
        self._reads_features = False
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

    def __call__(self, inputs: Tensor, *more: Tensor | None) -> Outputs:
        """In full precision, and with the features."""
        return self._with_features(inputs, more, None)

    def in_step(
        self, inputs: Tensor, *more: Tensor | None, weights: Weights | None = None
    ) -> Outputs:
        """With features only where a method uses them. `weights` stand in for the model's own."""
        run: Callable[..., Outputs] = self._with_features if self._reads_features else self._bare
        if self.uses_compiled and self._compiled is not None:
            run = self._compiled
        if self.dtype is torch.float32:
            return run(inputs, more, weights)
        with self.autocast():
            logits, features = run(inputs, more, weights)
        return Outputs(logits.float(), features.float())

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.dtype is torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.example.device.type, self.dtype, cache_enabled=False)

    @contextlib.contextmanager
    def compiling(self, enabled: bool) -> Iterator[None]:
        """Within it, `uses_compiled` chooses. One hook stays, for the compiler to see."""
        if not enabled:
            yield
            return
        called = _Last()

        def run(inputs: Tensor, more: tuple[Tensor, ...], weights: Weights | None) -> Outputs:
            logits = self._bare(inputs, more, weights).logits
            return Outputs(logits, _pooled(called.take()) if self._reads_features else _UNREAD)

        tapped = [self._tapped] if self._reads_features and self._tapped is not None else []
        # Each shape gets kernels of its own, so that they do not depend on where a run resumed.
        self._compiled = torch.compile(run, dynamic=False)
        try:
            with _watching(tapped, called), torch._dynamo.config.patch(recompile_limit=256):
                yield
        finally:
            self._compiled, self.uses_compiled = None, False

    def _bare(self, inputs: Tensor, more: tuple[Any, ...], weights: Weights | None) -> Outputs:
        if weights is None:
            return Outputs(self.model(inputs, *more), _UNREAD)
        return Outputs(torch.func.functional_call(self.model, weights, (inputs, *more)), _UNREAD)

    def _with_features(
        self, inputs: Tensor, more: tuple[Any, ...], weights: Weights | None
    ) -> Outputs:
        called: list[tuple[nn.Module, Tensor]] = []
        with _watching([] if self._tapped is None else [self._tapped], called):
            logits = self._bare(inputs, more, weights).logits
        return Outputs(logits, _pooled(called[-1][1]) if called else logits[:, :0])

    def use_features(self, *, before_relu: bool = False) -> int:
        """Makes sure that there are features, and returns their width."""
        self._reads_features = True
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

    @torch.no_grad()
    def grow(self, classes: int, optimizer: torch.optim.Optimizer) -> int:
        """Gives the model at least so many outputs, and returns how many it has."""
        if (outputs := self.model.eval()(self.example).shape[1]) >= classes:
            return outputs
        if self.head is None:
            raise InputError(
                f"the model has {outputs} outputs for {classes} classes, and does not end in an "
                "nn.Linear that could grow"
            )
        self.check_can_grow(classes)
        ck.nn.grow_linear(self.head, classes, optimizer)
        return classes

    @torch.no_grad()
    def load(self, state: Weights) -> None:
        """Takes a state dict whose head has grown more than its own, or less."""
        for name, param in self.model.named_parameters():
            in_head = self.head is not None and any(param is own for own in self.head.parameters())
            if in_head and (stored := state.get(name, param)).shape[:1] != param.shape[:1]:
                param.grad = None
                param.set_(param.new_empty(len(stored), *param.shape[1:]))  # type: ignore[call-overload]
                cast(nn.Linear, self.head).out_features = len(stored)
        self.model.load_state_dict(state)

    def frozen_copy(self) -> "Network":
        self._width()  # an activation that the model keeps can be copied only without its graph
        twin = copy.deepcopy(self)
        twin.model.requires_grad_(False)
        return twin

    @torch.no_grad()
    def _width(self) -> int:
        self.model.eval()
        return self(self.example).features.shape[1]


def _pooled(features: Tensor) -> Tensor:
    return features if features.dim() == 2 else features.flatten(2).mean(2)


class _Last:
    """In place of a list of calls, whose length the compiler would guard on."""

    inputs: Any = None

    def append(self, call: tuple[nn.Module, Tensor]) -> None:
        self.inputs = call[1]

    def take(self) -> Tensor:
        inputs, self.inputs = self.inputs, None
        return inputs


@contextlib.contextmanager
def _watching(
    modules: Iterable[nn.Module], called: list[tuple[nn.Module, Tensor]] | _Last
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
