"""The diagonal Fisher, summed over tasks."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from clkernels import distributed
from clkernels.curvature.batches import Batches, Forward
from clkernels.curvature.diagonal import measure_diagonal
from clkernels.curvature.running.names import ByName, renamed, same_but_for_wrappers
from clkernels.curvature.samples import Estimate
from clkernels.ops.ascent import fisher_ascent_
from clkernels.ops.layout import padded


class Step(NamedTuple):
    """As the arguments of `fisher_ascent_`."""

    lr: float | Tensor
    damping: float
    temperature: float | Tensor
    normalize: bool = False


class RunningDiagonal:
    """F ← decay·F + F_new. It follows a parameter that grows or moves to another device."""

    # An optimizer that an earlier version pickled has neither.
    likelihood = "categorical"
    forward: Forward | None = None
    is_sharded = False

    def __init__(
        self, model: nn.Module, estimate: Estimate, decay: float, group: distributed.Group
    ) -> None:
        if not self.is_sharded:
            distributed.refuse_sharded(model)
        self.model = model
        self._group = group
        self.params = ByName(model)
        self.kind, self.likelihood, self.forward = (
            estimate.kind,
            estimate.likelihood,
            estimate.forward,
        )
        self.decay = decay
        self.fisher: dict[str, Tensor] = {}
        self.mean = 0.0
        """Of the Fisher's diagonal, over all parameters."""
        self.samples = 0
        self._fitted: dict[Tensor, Tensor] = {}

    @property
    def group(self) -> distributed.Group:
        # Looked up each time, since a process group cannot be copied or pickled.
        return distributed.group_of(self.model, vars(self).get("_group"))

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.kind, self.likelihood, self.forward)

    def update(self, batches: Batches, generator: torch.Generator | None) -> None:
        new, samples = measure_diagonal(self.model, batches, self.estimate, generator, self.group)
        check_finite(new)
        self.add_diagonal(new)
        self.note(mean_of(list(self.fisher.values())), samples)

    def note(self, mean: float, samples: int) -> None:
        """The mean is the first rank's, as a sum's rounding varies with the thread count."""
        means, counts = zip(*distributed.gathered((mean, samples), self.group), strict=True)
        self.mean, self.samples = means[0], self.samples + sum(counts)

    def add_diagonal(self, new: dict[str, Tensor]) -> None:
        params = dict(self.model.named_parameters())
        for name, old in renamed(self.model, self.fisher).items():
            if name in params:
                decayed = self.decay * fit(name, old, params[name])
                new[name] = new[name].add_(decayed) if name in new else decayed
        self.fisher, self._fitted = new, {}

    def forget(self, names: Collection[str]) -> None:
        self.fisher = {name: part for name, part in self.fisher.items() if name not in names}
        self._fitted = {}

    def coverage(self) -> dict[str, str]:
        """For each measured parameter, its kind of curvature."""
        return dict.fromkeys(self.fisher, "diagonal")

    def tied_together(self) -> list[list[str]]:
        """The names of parameters that can only take a step together."""
        return []

    def ascend(
        self,
        params: list[Tensor],
        grads: list[Tensor],
        step: Step,
        rng: Tensor,
        saved: Sequence[Tensor] | None = None,
    ) -> None:
        fishers = [self.fisher_of(param) for param in params]
        fisher_ascent_(params, grads, fishers, rng=rng, saved=saved, **step._asdict())

    def fisher_of(self, param: Tensor) -> Tensor:
        fisher = self._fitted.get(param)
        if fisher is None or fisher.shape != param.shape or fisher.device != param.device:
            name = next((n for n, p in self.model.named_parameters() if p is param), "")
            if name not in self.fisher:  # a part of the model may have been wrapped since
                name = next((n for n in self.fisher if self._is_named(param, n, name)), "")
            fisher = self._fitted[param] = fit(name, self.fisher.get(name), param)
            if name in self.fisher:
                self.fisher[name] = fisher
        return fisher

    def _is_named(self, param: Tensor, stored: str, current: str) -> bool:
        return same_but_for_wrappers(stored, current) and self.params[stored] is param

    def state_dict(self) -> dict[str, Any]:
        return {"fisher": dict(self.fisher), "mean": self.mean, "samples": self.samples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if ("blocks" in state) != ("blocks" in self.state_dict()):
            raise ValueError("the stored curvature is of the other kind, diagonal or kfac")
        params, fisher = dict(self.model.named_parameters()), renamed(self.model, state["fisher"])
        if unknown := sorted(fisher.keys() - params.keys()):
            raise ValueError(f"the stored Fisher is of another model: it has {', '.join(unknown)}")
        self.fisher = {name: fit(name, old, params[name]) for name, old in fisher.items()}
        self.mean, self.samples, self._fitted = state["mean"], state["samples"], {}


def check_finite(curvature: Mapping[str, Tensor]) -> None:
    for name, values in curvature.items():
        if not values.isfinite().all():
            raise FloatingPointError(f"the Fisher of {name} is not finite")


def mean_of(tensors: list[Tensor]) -> float:
    return sum(float(tensor.sum()) for tensor in tensors) / max(1, sum(map(Tensor.numel, tensors)))


def fit(name: str, stored: Tensor | None, param: Tensor) -> Tensor:
    """What is stored for a parameter, in its shape, memory order and device."""
    if stored is None:
        return torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))
    if stored.dim() != param.dim() or any(map(int.__gt__, stored.shape, param.shape)):
        raise ValueError(
            f"{name} has shape {tuple(param.shape)}, but its Fisher has {tuple(stored.shape)}; "
            "a parameter may only grow"
        )
    ours, theirs = ((t.shape, t.stride(), t.device) for t in (stored, param))
    return stored if ours == theirs else padded(stored, param)
