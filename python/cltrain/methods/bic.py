"""Bias correction (Wu et al., 2019)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain import FEATURE_BATCH, Outputs, Samples, StrategyContext, Task
from cltrain.methods.shared import DistilsWithExemplars

# A few held-out samples may be separable. This pull toward no correction keeps the fit finite.
_RIDGE = 1e-3
# Later tasks train through α, so a large one multiplies their steps and can make them diverge.
_MAX_SCALE = 2.0


class BiC(DistilsWithExemplars):
    """Bias correction.

    After each task, the new classes' logits z become α·z + β. The two numbers are fitted to
    held-out samples, equally many of each class, and α is at most 2.
    """

    name = "bic"
    capture_blocker = None
    accepts = ("pronc", "cpr")

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.corrections = torch.zeros(2, 0, device=self.device)
        """For each class, its task's α and β."""

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().begin_task(task, optimizer)
        none = torch.tensor([[1.0], [0.0]], device=self.device).expand(2, len(task.new_classes))
        self.corrections = torch.cat([self.corrections, none], 1)

    def corrected(self, logits: Tensor) -> Tensor:
        scales, shifts = self.corrections[:, : logits.shape[1]]  # A teacher's head may be narrower.
        return logits[:, : len(scales)] * scales + shifts

    def scores(self, outputs: Outputs) -> Tensor:
        return self.corrected(outputs.logits)

    def split(self, task: Task) -> tuple[Samples, Samples]:
        """The samples to train on, and those held out: a tenth of an old class's quota of each."""
        samples = super().training_samples(task)
        if not (self.past_classes and task.new_classes and len(self.memory)):
            return samples, samples[:0]
        count = max(1, self.memory.room(self.past_classes) // self.past_classes // 10)
        labels, rows = samples.labels.sort(stable=True)
        places = torch.arange(len(labels), device=self.device)
        after = torch.searchsorted(labels, labels, right=True) - places
        is_held = (after <= count) & (places > torch.searchsorted(labels, labels))
        return samples[rows[~is_held]], samples[rows[is_held]]

    def training_samples(self, task: Task) -> Samples:
        return self.split(task)[0]

    def end_task(self, task: Task) -> None:
        held = self.split(task)[1]
        if (held.labels < self.past_classes).any():
            with torch.no_grad():
                logits = torch.cat(list(map(self.scores, self.outputs(held, FEATURE_BATCH))))
            pair = fitted_correction(logits.cpu().double(), held.labels.cpu(), self.past_classes)
            self.corrections[:, self.past_classes :] = pair.to(self.corrections)[:, None]
        super().end_task(task)

    def state_dict(self) -> dict[str, Any]:
        return {"corrections": self.corrections}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.corrections = state["corrections"]


@torch.enable_grad()
def fitted_correction(logits: Tensor, labels: Tensor, old_classes: int) -> Tensor:
    """The α and β for the later classes' logits that give the least cross-entropy.

    α is positive and at most 2.
    """
    log_scale, shift = (logits.new_zeros((), requires_grad=True) for _ in range(2))

    def fit(*free: Tensor) -> None:
        optimizer = torch.optim.LBFGS(free, max_iter=50, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            new = logits[:, old_classes:] * log_scale.exp() + shift
            value = F.cross_entropy(torch.cat([logits[:, :old_classes], new], 1), labels)
            value = value + _RIDGE * (log_scale.square() + shift.square())
            value.backward()
            return value

        optimizer.step(loss)

    fit(log_scale, shift)
    if log_scale > math.log(_MAX_SCALE):
        log_scale = logits.new_tensor(math.log(_MAX_SCALE))
        fit(shift)
    return torch.stack([log_scale.exp(), shift]).detach()
