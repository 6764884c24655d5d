"""Methods that turn a gradient which would raise the loss on stored samples."""

import dataclasses
from typing import Any

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

import clkernels as ck
from cltrain.data.tasks import Task
from cltrain.errors import InputError
from cltrain.options import GEMOptions
from cltrain.strategies.base import Setting, Step, Strategy
from cltrain.strategies.objective import Batch

_RIDGE = 1e-3


class EpisodicMemory(Strategy):
    """Each task leaves an equal share of the memory."""

    def __init__(self, setting: Setting, options: Any) -> None:
        super().__init__(setting, options)
        self.share = self.memory.capacity // setting.tasks
        self.counts: list[int] = []
        if not self.share:
            raise InputError(
                f"each task needs a stored sample: raise --buffer-size to {setting.tasks}"
            )

    def constraints(self, new: Batch) -> list[Batch]:
        """The batches whose loss a step must not raise."""
        raise NotImplementedError

    def draw(self, inputs: Tensor, labels: Tensor, queries: Tensor | None = None) -> Step:
        step = super().draw(inputs, labels)
        new = next(iter(step.batches.values()))
        return dataclasses.replace(step, constraints=self.constraints(new) if self.counts else [])

    def gradients(self, step: Step) -> list[list[Tensor]]:
        """The step's own, which is in `.grad`, and then each constraint's."""
        params = [param for param in self.model.parameters() if param.grad is not None]
        gradients = [[param.grad for param in params if param.grad is not None]]
        for batch in step.constraints:
            loss = self.label_loss.loss(batch.labels, self.forward(batch).logits)
            gradients.append(list(torch.autograd.grad(loss, params, materialize_grads=True)))
        return gradients

    def end_task(self, task: Task) -> None:
        rows = torch.randperm(len(task.train), generator=self.setting.generator)[: self.share]
        kept = task.train[rows]
        self.memory.replace(self.memory.samples() + kept if self.counts else kept)
        self.counts = [*self.counts, len(kept)]
        super().end_task(task)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"counts": self.counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.counts = state["counts"]


class AGEM(EpisodicMemory):
    """Averaged GEM (Chaudhry et al., 2019): one constraint, from one replayed batch."""

    def constraints(self, new: Batch) -> list[Batch]:
        return [batch for batch in [self.memory.labels(new)] if batch is not None]

    def adjust_gradients(self, step: Step) -> None:
        if step.constraints:
            own, replayed = self.gradients(step)
            (_, along), (_, square) = ck.multi_gram([own, replayed])
            ck.multi_add_(
                own, replayed, alpha=torch.where(along < 0, -along / square, 0).nan_to_num(0, 0)
            )


class GEM(EpisodicMemory):
    """Gradient Episodic Memory (Lopez-Paz and Ranzato, 2017): one constraint for each past task."""

    options: GEMOptions

    def constraints(self, new: Batch) -> list[Batch]:
        parts = self.memory.samples().batches(self.counts)
        return [Batch(self.transform.augmented(inputs), labels, labels) for inputs, labels in parts]

    def adjust_gradients(self, step: Step) -> None:
        if not step.constraints:
            return
        own, *stored = gradients = self.gradients(step)
        gram = ck.multi_gram(gradients).cpu().double().numpy()
        if np.isfinite(gram).all() and gram[0, 1:].min() < 0:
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
