"""What every Fisher estimate shares: its options, and the mode in which the model runs."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from clkernels import distributed, torch_private
from clkernels.curvature.accelerated import without_accelerates_autocast
from clkernels.curvature.batches import Forward

KINDS = ("sampled", "empirical", "weighted", "exact")
LIKELIHOODS = ("categorical", "next-token", "bernoulli", "gaussian")
T = TypeVar("T")


def check_kind(kind: str | None) -> None:
    if kind not in KINDS:
        raise ValueError(f"unknown kind of Fisher {kind!r}: choose {', '.join(KINDS)}")


@dataclass(frozen=True)
class Estimate:
    """Which Fisher to measure. The fields are the arguments of `diagonal_fisher`."""

    kind: str | None
    """None is "weighted" where a sample has one class label, and otherwise "sampled"."""
    likelihood: str = "categorical"
    forward: Forward | None = None

    def __post_init__(self) -> None:
        if self.kind is not None:
            check_kind(self.kind)
        if self.likelihood not in LIKELIHOODS:
            raise ValueError(
                f"unknown likelihood {self.likelihood!r}: choose {', '.join(LIKELIHOODS)}"
            )
        if self.forward is not None and not callable(self.forward):
            raise TypeError(
                "forward must be a function of (model, batch): it gives (logits, labels)"
            )


class Precision:
    """Runs a model without autocast, unless it works only under the autocast of its caller."""

    def __init__(self, device: torch.device) -> None:
        self.device_type, self.needed = device.type, False
        available = torch.amp.is_autocast_available(device.type)
        enabled = available and torch.is_autocast_enabled(device.type)
        self.dtype = torch.get_autocast_dtype(device.type) if enabled else None

    def run(self, forward_pass: Callable[[], T]) -> T:
        if not self.needed:
            try:
                return forward_pass()
            except RuntimeError as error:
                if self.dtype is None and "type" in str(error):
                    error.add_note("If the model needs autocast, make this call under autocast.")
                if self.dtype is None or "type" not in str(error):
                    raise
        with torch.autocast(self.device_type, self.dtype, cache_enabled=False):
            result = forward_pass()
        self.needed = True
        return result


@contextlib.contextmanager
def measuring(model: nn.Module, device: torch.device) -> Iterator[Precision]:
    """Eval mode, eager, with gradients and without autocast. Afterwards all is as it was."""
    modes = [(module, module.training) for module in model.modules()]
    precision = Precision(device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(distributed.bypassing_ddp(model))
        stack.enter_context(without_accelerates_autocast(model))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if any(isinstance(module, nn.RNNBase) for module, _ in modes):
            # cuDNN's recurrent layers have no backward in eval mode.
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        if torch.amp.is_autocast_available(device.type):
            # A cast that was cached without gradients would hide its parameter from later passes.
            torch.clear_autocast_cache()
            stack.enter_context(torch.autocast(device.type, enabled=False, cache_enabled=False))
        if torch_private.compiler_is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            model.eval()
            yield precision
        finally:
            model.train(modes[0][1])  # a module may do more in `train` than set its flag
            for module, training in modes:
                module.training = training
