"""Gradient episodic memory: projecting a gradient that would raise the loss on stored samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

import clkernels as ck
from cltrain import InputError, Pick, Samples, Step, Strategy, StrategyContext, Task, assembled
from cltrain.options import Weight

_RIDGE = 1e-3


class EpisodicMemory(Strategy):
    """What GEM and A-GEM share. Each task leaves an equal share of the memory."""

    fills_memory = True
    ops = "multi_gram", "multi_add_"

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.share = self._share_of(context.tasks)
        self.counts: list[int] = []

    def _share_of(self, tasks: int) -> int:
        if self.memory.capacity < tasks:
            raise InputError(f"each task needs a stored sample: raise --buffer-size to {tasks}")
        return self.memory.capacity // tasks

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        self.share = self._share_of(self.context.tasks)

    def constraints(self, new: Pick) -> list[Pick]:
        """The batches whose loss a step must not raise."""
        raise NotImplementedError

    def prepare(self, step: Step) -> Step:
        if not self.counts:
            return step
        new = step.stored
        picks = self.constraints(Pick(new.inputs, None, new.labels, new.labels))
        batches, _ = assembled(
            {n: [pick] for n, pick in enumerate(picks)}, self.transform, self.ranks
        )
        return step._replace(constraints=list(batches.values()))

    def gradients(self, step: Step, scale: float | Tensor) -> list[list[Tensor]]:
        """The step's gradient, which is in `.grad`, and then each constraint's, at one scale."""
        params = [param for param in self.model.parameters() if param.grad is not None]
        for param in params:  # A projection adds to every row of a sparse gradient.
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.to_dense()
        gradients = [[param.grad for param in params if param.grad is not None]]
        for batch in step.constraints:
            weight = scale if batch.whole is None else scale * self.ranks.weight(batch.whole)
            with self.network.in_step:
                loss = weight * self.label_loss.loss(batch.labels, self.forward(batch).logits)
            grads = torch.autograd.grad(loss, params, materialize_grads=True)
            gradients.append(self.ranks.average([grad.to_dense() for grad in grads]))
        return gradients

    def end_task(self, task: Task) -> None:
        rows = torch.randperm(len(task.train), generator=self.context.generator)[: self.share]
        earlier = self.memory.samples().batches(self.counts) if self.counts else ()
        # A share shrinks when a finished run goes on to more tasks.
        kept = [*(Samples(*part)[: self.share] for part in earlier), task.train[rows]]
        self.memory.replace(Samples.joined(kept))
        self.counts = list(map(len, kept))

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = state["counts"]


class AGEM(EpisodicMemory):
    """Averaged gradient episodic memory.

    One replayed batch gives one constraint (Chaudhry et al., 2019).
    """

    name = "agem"
    capture_blocker = None

    def constraints(self, new: Pick) -> list[Pick]:
        return self.memory.labels(new)

    def adjust_gradients(self, step: Step, scale: float | Tensor) -> None:
        if step.constraints:
            current, replayed = self.gradients(step, scale)
            (_, along), (_, square) = ck.multi_gram([current, replayed])
            ck.multi_add_(
                current, replayed, alpha=torch.where(along < 0, -along / square, 0).nan_to_num(0, 0)
            )


class GEM(EpisodicMemory):
    """Gradient episodic memory.

    Each past task gives one constraint (Lopez-Paz and Ranzato, 2017).
    """

    @dataclass(frozen=True)
    class Options:
        margin: Weight = 0.5
        """The least weight of each past task's gradient in a projected step."""

    name = "gem"
    capture_blocker = "GEM solves for its weights on the host"

    def constraints(self, new: Pick) -> list[Pick]:
        parts = self.memory.samples().batches(self.counts)
        return [Pick(inputs, None, labels, labels) for inputs, labels in parts]

    def adjust_gradients(self, step: Step, scale: float | Tensor) -> None:
        if not step.constraints:
            return
        current, *stored = gradients = self.gradients(step, scale)
        gram = ck.multi_gram(gradients).cpu().double().numpy() / float(scale) ** 2
        if not np.isfinite(gram).all():
            current[0].mul_(torch.nan)  # so that a scaler skips the step, or else the run stops
        elif gram[0, 1:].min() < 0:
            weights = dual_solution(gram[1:, 1:], gram[0, 1:], self.options.margin)
            for weight, gradient in zip(weights.tolist(), stored, strict=True):
                ck.multi_add_(current, gradient, alpha=weight)


def dual_solution(gram: np.ndarray, alignments: np.ndarray, margin: float) -> np.ndarray:
    """Minimises ½ vᵀ(GGᵀ + 0.001·I)v + (Gg)ᵀv over v ≥ margin, as non-negative least squares."""
    values, vectors = np.linalg.eigh(gram)
    roots = np.sqrt(values.clip(0) + _RIDGE)
    matrix = roots[:, None] * vectors.T
    target = -(vectors.T @ alignments) / roots - margin * matrix.sum(1)
    return margin + scipy.optimize.nnls(matrix, target, maxiter=100 * len(gram))[0]
