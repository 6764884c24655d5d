"""Methods that turn a gradient which would raise the loss on stored samples."""

from typing import Any

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

import clkernels as ck
from cltrain.config.options import GEMOptions
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.errors import InputError
from cltrain.strategy.base import Setting, Strategy
from cltrain.strategy.step import Step, assembled
from cltrain.strategy.terms import Pick

_RIDGE = 1e-3


class EpisodicMemory(Strategy):
    """Each task leaves an equal share of the memory."""

    def __init__(self, setting: Setting, options: Any) -> None:
        super().__init__(setting, options)
        self.share = self._share_of(setting.tasks)
        self.counts: list[int] = []

    def _share_of(self, tasks: int) -> int:
        if self.memory.capacity < tasks:
            raise InputError(f"each task needs a stored sample: raise --buffer-size to {tasks}")
        return self.memory.capacity // tasks

    def make_room(
        self, sizes: tuple[int, ...], tasks: int, optimizer: torch.optim.Optimizer
    ) -> None:
        self.share = self._share_of(tasks)
        super().make_room(sizes, tasks, optimizer)

    def constraints(self, new: Pick) -> list[Pick]:
        """The batches whose loss a step must not raise."""
        raise NotImplementedError

    def draw(self, inputs: Tensor, labels: Tensor, queries: Tensor | None = None) -> Step:
        step = super().draw(inputs, labels)
        if not self.counts:
            return step
        picks = self.constraints(Pick(inputs, None, labels, labels))
        batches, _ = assembled(
            {n: [own] for n, own in enumerate(picks)}, self.transform, self.ranks
        )
        return step._replace(constraints=list(batches.values()))

    def gradients(self, step: Step, scale: float | Tensor) -> list[list[Tensor]]:
        """The step's own, which is in `.grad`, and then each constraint's, at the same scale."""
        params = [param for param in self.model.parameters() if param.grad is not None]
        gradients = [[param.grad for param in params if param.grad is not None]]
        for batch in step.constraints:
            weight = scale if batch.whole is None else scale * self.ranks.weight(batch.whole)
            loss = weight * self.label_loss.loss(batch.labels, self.forward(batch).logits)
            own = torch.autograd.grad(loss, params, materialize_grads=True)
            gradients.append(self.ranks.average(list(own)))
        return gradients

    def end_task(self, task: Task) -> None:
        rows = torch.randperm(len(task.train), generator=self.setting.generator)[: self.share]
        earlier = self.memory.samples().batches(self.counts) if self.counts else ()
        # A share shrinks when a finished run goes on to more tasks.
        kept = [*(Samples(*own)[: self.share] for own in earlier), task.train[rows]]
        self.memory.replace(Samples.joined(kept))
        self.counts = list(map(len, kept))
        super().end_task(task)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"counts": self.counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.counts = state["counts"]


class AGEM(EpisodicMemory):
    """Averaged GEM (Chaudhry et al., 2019): one constraint, from one replayed batch."""

    def constraints(self, new: Pick) -> list[Pick]:
        return self.memory.labels(new)

    def adjust_gradients(self, step: Step, scale: float | Tensor) -> None:
        if step.constraints:
            own, replayed = self.gradients(step, scale)
            (_, along), (_, square) = ck.multi_gram([own, replayed])
            ck.multi_add_(
                own, replayed, alpha=torch.where(along < 0, -along / square, 0).nan_to_num(0, 0)
            )


class GEM(EpisodicMemory):
    """Gradient Episodic Memory (Lopez-Paz and Ranzato, 2017): one constraint for each past task."""

    options: GEMOptions
    waits_for_device = "GEM solves for its weights on the host"

    def constraints(self, new: Pick) -> list[Pick]:
        parts = self.memory.samples().batches(self.counts)
        return [Pick(inputs, None, labels, labels) for inputs, labels in parts]

    def adjust_gradients(self, step: Step, scale: float | Tensor) -> None:
        if not step.constraints:
            return
        own, *stored = gradients = self.gradients(step, scale)
        gram = ck.multi_gram(gradients).cpu().double().numpy() / float(scale) ** 2
        if not np.isfinite(gram).all():
            own[0].mul_(torch.nan)  # so that a scaler skips the step, or else the run stops
        elif gram[0, 1:].min() < 0:
            weights = dual_solution(gram[1:, 1:], gram[0, 1:], self.options.margin)
            for weight, gradient in zip(weights.tolist(), stored, strict=True):
                ck.multi_add_(own, gradient, alpha=weight)


def dual_solution(gram: np.ndarray, alignments: np.ndarray, margin: float) -> np.ndarray:
    """Minimises ½ vᵀ(GGᵀ + 0.001·I)v + (Gg)ᵀv over v ≥ margin, as non-negative least squares."""
    values, vectors = np.linalg.eigh(gram)
    roots = np.sqrt(values.clip(0) + _RIDGE)
    matrix = roots[:, None] * vectors.T
    target = -(vectors.T @ alignments) / roots - margin * matrix.sum(1)
    return margin + scipy.optimize.nnls(matrix, target, maxiter=100 * len(gram))[0]
