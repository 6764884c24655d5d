"""Reading the input of a layer's call, and the gradient of its output, in a backward pass."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Receiver = Callable[["Use", Tensor, Tensor], None]
"""Gets a use, its input and the gradient of its output. Both start with [samples, rows of each]."""


@dataclass(eq=False)
class Use:
    """One call that uses parameters. It treats each of its rows alone and alike."""

    kind: str
    """One of "linear", "conv", "embedding", "broadcast" and the norms."""
    names: Mapping[str, str]
    """From a role, such as "weight" or "bias", to the watched parameter's name."""
    options: Mapping[str, Any]
    """The call's arguments, its input aside."""
    row_dims: int
    """How many leading dimensions of the input and the output count rows."""
    samples: int | None
    """The batch size if each sample has an equal run of the rows, in their order. Else None."""
    transposed: bool = False
    """Whether the call gets the transpose of the weight that is stored."""
    places: Tensor | None = None
    """Where `samples` is None: [B, P], each sample's rows, padded with −1."""
    receive: Receiver | None = None
    probe: Tensor = field(default_factory=lambda: torch.zeros((), requires_grad=True, device="cpu"))
    """Asking for its gradient runs the tap, and computes no gradient of a weight."""

    def by_sample(self, tensor: Tensor, *, zero_padding: bool) -> Tensor:
        """[B, P, ...]. While the rows' samples are unknown, each row counts as a sample."""
        rows, rest = tensor.shape[: self.row_dims].numel(), tensor.shape[self.row_dims :]
        if self.samples is not None:
            return tensor.reshape(self.samples, rows // self.samples, *rest)
        if self.places is None:
            return tensor.reshape(rows, 1, *rest)
        gathered = tensor.reshape(rows, *rest)[self.places.clamp_min(0)]
        padding = (self.places < 0).view(*self.places.shape, *[1] * len(rest))
        return gathered.masked_fill_(padding, 0) if zero_padding else gathered


class _Tap(torch.autograd.Function):
    """The identity, which hands its gradient to the use's receiver."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, _probe: Tensor, source: Tensor, use: Use) -> Tensor:
        ctx.save_for_backward(source)
        ctx.tapped_use = use
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if (use := ctx.tapped_use).receive is not None:
            inputs = use.by_sample(*ctx.saved_tensors, zero_padding=False)
            use.receive(use, inputs, use.by_sample(gradient, zero_padding=True))
        return gradient, None, None, None


def tap(output: Tensor, source: Tensor, use: Use) -> Tensor:
    return _Tap.apply(output, use.probe, source.detach(), use)


def backward(output: Tensor, gradient: Tensor, uses: Collection[Use], receive: Receiver) -> None:
    """Runs as much of the backward pass as these uses need, and keeps the graph."""
    for use in uses:
        use.receive = receive
    try:
        if probes := [use.probe for use in uses]:
            torch.autograd.grad(output, probes, gradient, retain_graph=True, allow_unused=True)
    finally:
        for use in uses:
            use.receive = None


def sources_of(output: Tensor) -> Iterator[Use | Tensor | None]:
    """For each node of the output's graph: a tap's use, a leaf's tensor, or else None."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if node.name() == "CheckpointFunctionBackward":
                raise ValueError("a reentrant checkpoint hides gradients: use use_reentrant=False")
            waiting.extend(following for following, _ in node.next_functions)
            yield getattr(node, "tapped_use", getattr(node, "variable", None))


def generic_gradient(logits: Tensor) -> Tensor:
    """A fixed gradient with no pattern, so that nothing that reaches the logits cancels in it."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    sizes = logits.shape[:-1].numel(), logits.shape[-1]
    rows, columns = (torch.arange(n, device=logits.device, dtype=wide).mul_(2.4) for n in sizes)
    return torch.outer(rows.sin() + 1.5, columns.cos() + 0.3).view(logits.shape).to(logits.dtype)
