"""Recognising how a torch call uses a parameter, and tapping the gradient of its output.

Calls are watched, not modules. So a subclass, a functional call or a padding mode needs no case of
its own, and there are no hooks to leave behind.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Use:
    """One call that uses parameters."""

    kind: str
    """One of "linear", "conv2d", "broadcast" and the norms."""
    names: Mapping[str, str]
    """From "weight" and "bias" to the names of the watched parameters in those roles."""
    options: Mapping[str, Any]
    """The call's arguments, its input aside."""


Receiver = Callable[[Use, Tensor, Tensor], None]
"""Gets a use, its input and the gradient of its output, during the backward pass."""

_AFFINE = ("weight", "bias")
_SIGNATURES: dict[Any, tuple[str, tuple[str, ...]]] = {
    F.linear: ("linear", ("input", *_AFFINE)),
    F.conv2d: ("conv2d", ("input", *_AFFINE, "stride", "padding", "dilation", "groups")),
    F.batch_norm: (
        "batch_norm",
        ("input", "running_mean", "running_var", *_AFFINE, "training", "momentum", "eps"),
    ),
    F.instance_norm: (
        "instance_norm",
        ("input", "running_mean", "running_var", *_AFFINE, "use_input_stats", "momentum", "eps"),
    ),
    F.group_norm: ("group_norm", ("input", "num_groups", *_AFFINE, "eps")),
    F.layer_norm: ("layer_norm", ("input", "normalized_shape", *_AFFINE, "eps")),
    F.rms_norm: ("rms_norm", ("input", "normalized_shape", "weight", "eps")),
}
_ELEMENTWISE = {torch.add, torch.mul, Tensor.add, Tensor.mul, Tensor.__rmul__, Tensor.__radd__}


class _Tap(torch.autograd.Function):
    """The identity. Asking for the probe's gradient runs every tap, and no weight gradient."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, _probe: Tensor, source: Tensor, use: Use, receive: Receiver
    ) -> Tensor:
        ctx.save_for_backward(source)
        ctx.use, ctx.receive = use, receive
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.receive(ctx.use, *ctx.saved_tensors, gradient)
        return gradient, None, None, None, None


class Taps(TorchFunctionMode):
    """Taps each known use of the watched parameters during one forward pass."""

    def __init__(self, watched: Mapping[str, Tensor], batch_size: int, receive: Receiver) -> None:
        super().__init__()
        self.watched = watched
        self.names = {id(param): name for name, param in watched.items()}
        self.batch_size = batch_size
        self.receive = receive
        self.uses: Counter[str] = Counter()
        self._direct: set[str] | None = None
        self.probe = torch.zeros((), requires_grad=True)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_grad_enabled():
            if func in _SIGNATURES:
                kind, parameters = _SIGNATURES[func]
                return self._layer(func, kind, dict(zip(parameters, args, strict=False)) | kwargs)
            if func in _ELEMENTWISE and len(args) == 2 and all(map(torch.is_tensor, args)):
                first, second = args
                args = self._broadcast(first, second), self._broadcast(second, first)
            elif func is Tensor.expand and id(args[0]) in self.names:
                args = self._broadcast(args[0], func(*args, **kwargs)), *args[1:]
        return func(*args, **kwargs)

    def covered(self, output: Tensor) -> set[str]:
        """The parameters that reach `output` through one tapped use, and in no other way."""
        return {name for name in self.watched if self.uses[name] == 1} - self._untapped(output)

    def used(self, output: Tensor) -> set[str]:
        return set(self.uses) | self._untapped(output)

    def _untapped(self, output: Tensor) -> set[str]:
        if self._direct is None:
            self._direct = {self.names[id(t)] for t in _leaves(output) if id(t) in self.names}
        return self._direct

    def backward(self, output: Tensor, gradient: Tensor) -> None:
        if output.requires_grad:
            torch.autograd.grad(output, self.probe, gradient, retain_graph=True, allow_unused=True)

    def _layer(self, func: Any, kind: str, arguments: dict[str, Any]) -> Tensor:
        source = arguments["input"]
        names = {
            r: self.names[id(arguments[r])] for r in _AFFINE if id(arguments.get(r)) in self.names
        }
        least = 4 if kind == "conv2d" else 1 + len(arguments.get("normalized_shape", (0,)))
        if not names or source.dim() < least or len(source) != self.batch_size:
            return func(**arguments)
        arguments |= {role: arguments[role].detach() for role in names}
        output = func(**arguments)
        del arguments["input"]
        return self._tap(output, source, Use(kind, names, arguments))

    def _broadcast(self, param: Tensor, batched: Tensor) -> Tensor:
        """A parameter that is broadcast over the batch, as one tapped copy for each sample."""
        name = self.names.get(id(param))
        padding = batched.dim() - param.dim()
        if name is None or padding < 0 or batched.shape[:1] != (self.batch_size,):
            return param
        shape = (1,) * padding + param.shape
        if shape[0] != 1 or (param.dtype != batched.dtype and not param.dim()):
            return param
        copies = param.detach().reshape(shape).expand(self.batch_size, *shape[1:])
        return self._tap(copies, copies, Use("broadcast", {"weight": name}, {}))

    def _tap(self, output: Tensor, source: Tensor, use: Use) -> Tensor:
        self.uses.update(use.names.values())
        return _Tap.apply(output, self.probe, source.detach(), use, self.receive)


def _leaves(output: Tensor) -> Collection[Tensor]:
    leaves, seen, waiting = [], set(), [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if node.name() == "CheckpointFunctionBackward":
                raise ValueError("a reentrant checkpoint hides gradients: use use_reentrant=False")
            waiting.extend(following for following, _ in node.next_functions)
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves
