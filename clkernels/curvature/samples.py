"""What every Fisher estimate shares: the model's mode, its batches, and the kinds of Fisher."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from clkernels import distributed, torch_private

KINDS = ("sampled", "empirical", "weighted", "exact")

Batches = Iterable[Sequence[Tensor]]


def check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise ValueError(f"unknown kind of Fisher {kind!r}: choose {', '.join(KINDS)}")


@contextlib.contextmanager
def measuring(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode, eager, with gradients and without autocast; then all as it was."""
    modes = [(module, module.training) for module in model.modules()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(distributed.bypassing_ddp(model))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if any(isinstance(module, nn.RNNBase) for module, _ in modes):
            # cuDNN's recurrent layers have no backward in eval mode.
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if torch_private.compiler_is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            model.eval()
            yield
        finally:
            model.train(modes[0][1])  # a module may do more in `train` than set its flag
            for module, training in modes:
                module.training = training


def read_batches(batches: Batches, device: torch.device) -> Iterator[tuple[Tensor, Tensor | None]]:
    for batch in batches:
        if not isinstance(batch, Sequence) or len(batch) < 2 or not torch.is_tensor(batch[0]):
            raise TypeError("batches must yield pairs (inputs, labels) of tensors")
        inputs, labels = batch[:2]
        if len(inputs):
            yield inputs.to(device), None if labels is None else labels.to(device)


def logits_of(model: nn.Module, inputs: Tensor) -> Tensor:
    logits = model(inputs.clone())  # a model may change its input in place
    if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) != len(inputs):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"the model must return logits [{len(inputs)}, classes], not {found}")
    return logits


class Targets:
    """The classes whose gradients a batch contributes, and their weights."""

    def __init__(
        self, kind: str, logits: Tensor, labels: Tensor | None, generator: torch.Generator | None
    ) -> None:
        self.dtype = logits.dtype
        wide = torch.promote_types(logits.dtype, torch.float32)
        self.probabilities = logits.detach().softmax(1, dtype=wide)
        self.weighted = kind in ("weighted", "exact")
        count, classes = logits.shape
        if kind == "exact":
            self.classes = torch.arange(classes, device=logits.device)[:, None].expand(-1, count)
        elif kind == "sampled":
            self.classes = self._sample(generator)[None]
        else:
            self.classes = _checked(labels, count, classes)[None]

    def logit_gradients(self, rows: slice = slice(None)) -> Iterator[Tensor]:
        """√weight·(p − onehot): backpropagated and squared, these sum to the Fisher."""
        probabilities = self.probabilities[rows]
        for chosen in self.classes[:, rows, None]:
            others = probabilities.scatter(1, chosen, 0.0)
            # Summing the other classes keeps p − 1 accurate where p rounds to 1.
            gradient = others.scatter(1, chosen, -others.sum(1, keepdim=True))
            if self.weighted:
                gradient *= probabilities.gather(1, chosen).sqrt()
            yield gradient.to(self.dtype)

    def _sample(self, generator: torch.Generator | None) -> Tensor:
        # One uniform number a sample, so that on the CPU the batch size does not change the draw.
        cumulative = self.probabilities.cumsum(1)
        device = cumulative.device if generator is None else generator.device
        uniform = torch.rand(len(cumulative), 1, generator=generator, device=device)
        uniform = uniform.to(cumulative, non_blocking=cumulative.is_cuda)
        return (cumulative[:, :-1] <= uniform * cumulative[:, -1:]).sum(1)


def _checked(labels: Tensor | None, count: int, classes: int) -> Tensor:
    if labels is None or labels.shape != (count,) or labels.is_floating_point():
        raise ValueError(f"this kind of Fisher needs {count} integer labels for {count} inputs")
    lowest, highest = map(int, labels.aminmax())
    if lowest < 0 or highest >= classes:
        raise ValueError(
            f"labels run from {lowest} to {highest}, but the model has {classes} classes"
        )
    return labels.long()
