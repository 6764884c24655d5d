"""The running diagonal Fisher that `Refresh` ascends along."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clkernels.curvature.diagonal import diagonal_fisher
from clkernels.curvature.samples import Batches, read_batches
from clkernels.ops.ascent import fisher_ascent_
from clkernels.optim.growth import padded
from clkernels.optim.settings import Settings


class DiagonalCurvature:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.fisher: dict[str, Tensor] = {}
        self.mean = 0.0
        self.samples = 0
        self._fitted: dict[Tensor, Tensor] = {}

    def update(self, batches: Batches, generator: torch.Generator | None) -> None:
        params = dict(self.model.named_parameters())
        sizes = []

        def counted() -> Iterator[Any]:
            for batch in read_batches(batches, next(iter(params.values())).device):
                sizes.append(len(batch[0]))
                yield batch

        kind = self.settings.fisher_kind
        new = diagonal_fisher(self.model, counted(), kind=kind, generator=generator)
        for name, fisher in new.items():
            if not fisher.isfinite().all():
                raise FloatingPointError(f"the Fisher of {name} is not finite")
        for name, old in self.fisher.items():
            if name in params:
                decayed = self.settings.fisher_decay * _fit(name, old, params[name])
                new[name] = new[name].add_(decayed) if name in new else decayed
        elements = max(1, sum(fisher.numel() for fisher in new.values()))
        self.mean = sum(float(fisher.sum()) for fisher in new.values()) / elements
        self.fisher, self._fitted = new, {}
        self.samples += sum(sizes)

    def ascend(
        self, params: list[Tensor], grads: list[Tensor], rng: Tensor, saved: Sequence[Tensor] | None
    ) -> None:
        settings = self.settings
        temperature = 0.0
        if self.samples:
            temperature = 1 / self.samples if settings.temperature is None else settings.temperature
        # Dividing F by its mean is multiplying lr and λ by it, which needs no second copy of F.
        # A mean too small for that in fp32 is a Fisher of zeros.
        scale = self.mean if settings.relative_fisher and self.mean > 1e-20 else 1.0
        fisher_ascent_(
            params,
            grads,
            [self._fisher_of(param) for param in params],
            lr=settings.lr * scale,
            damping=settings.damping * scale,
            temperature=temperature,
            rng=rng,
            saved=saved,
            normalize=settings.normalize,
        )

    def _fisher_of(self, param: Tensor) -> Tensor:
        fisher = self._fitted.get(param)
        if fisher is None or fisher.shape != param.shape or fisher.device != param.device:
            name = next((n for n, p in self.model.named_parameters() if p is param), "")
            fisher = self._fitted[param] = _fit(name, self.fisher.get(name), param)
            if name in self.fisher:
                self.fisher[name] = fisher
        return fisher

    def state_dict(self) -> dict[str, Any]:
        return {"fisher": dict(self.fisher), "mean": self.mean, "samples": self.samples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        params = dict(self.model.named_parameters())
        if unknown := sorted(state["fisher"].keys() - params.keys()):
            raise ValueError(f"the stored Fisher is of another model: it has {', '.join(unknown)}")
        self.fisher = {name: _fit(name, old, params[name]) for name, old in state["fisher"].items()}
        self.mean, self.samples, self._fitted = state["mean"], state["samples"], {}


def _fit(name: str, fisher: Tensor | None, param: Tensor) -> Tensor:
    """The Fisher in the parameter's shape, memory order and device."""
    if fisher is None:
        return torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))
    if fisher.dim() != param.dim() or any(map(int.__gt__, fisher.shape, param.shape)):
        raise ValueError(
            f"{name} has shape {tuple(param.shape)}, but its Fisher has {tuple(fisher.shape)}; "
            "a parameter may only grow"
        )
    ours, theirs = ((t.shape, t.stride(), t.device) for t in (fisher, param))
    return fisher if ours == theirs else padded(fisher, param)
