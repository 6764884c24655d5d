"""SLCA (Zhang et al., 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain import Outputs, Step, Strategy, StrategyContext, Task
from cltrain.methods.shared import fit, heads
from cltrain.options import Positive, Size, Weight

_DRAWS = 256


class SLCA(Strategy):
    """A slow backbone, with an aligned head.

    From the second task on, a copy of the head is refitted on features that are drawn from each
    class's Gaussian. That copy predicts, and training goes on with the original.
    """

    @dataclass(frozen=True)
    class Options(heads.StartOptions):
        backbone_factor: Weight = 0.01
        """The backbone's learning rate, as a multiple of the head's."""
        align_epochs: Size = 5
        """Passes over 256 draws of each class that refit the head."""
        align_lr: Positive = 0.01
        """The learning rate of that fit."""
        freeze_old_rows: bool = True
        """Keep momentum and weight decay from moving the head's rows for earlier tasks."""

    name = "slca"
    capture_blocker = None
    accepts = ()
    has_class_state = True
    relearns_classes = False
    defaults = {"heads": "per-task", "lr": 0.01, "backbone_lr": None, "clip_norm": 1.0}

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.moments = ck.nn.ClassGaussians(self.network.feature_width())
        self.aligned: list[Tensor] = []
        """The refitted weight and bias."""
        self._note_old_rows()

    def _note_old_rows(self) -> None:
        params = self.network.linear_head().parameters() if self.options.freeze_old_rows else ()
        self._old_rows = [param.detach()[: self.past_classes].clone() for param in params]

    def record(self, step: Step, logits: Tensor) -> None:
        super().record(step, logits)
        for param, rows in zip(
            self.network.linear_head().parameters(), self._old_rows, strict=False
        ):
            param.detach()[: len(rows)] = rows

    def rate_factors(self) -> list[tuple[Sequence[Tensor], float]]:
        return [(self.network.backbone_parameters(), self.options.backbone_factor)]

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self._note_old_rows()
        if self.options.warm_start:
            heads.set_to_means(self.network.linear_head(), task, self.features(task.train))

    def end_task(self, task: Task) -> None:
        classes, options = self.seen_classes, self.options
        self.moments.update(self.features(task.train), task.train.labels)
        if not (self.tasks_done and options.align_epochs):
            return
        head, sizes = self.network.linear_head(), self.context.task_sizes[: self.tasks_done + 1]
        bias = head.weight.new_zeros(classes) if head.bias is None else head.bias
        params = [part[:classes].detach().clone().requires_grad_() for part in (head.weight, bias)]
        tasks = torch.repeat_interleave(torch.tensor(sizes))
        features, labels = self.drawn(0.9 + 0.1 * (tasks + 1) / len(sizes))
        members = F.one_hot(tasks).to(features)

        def loss() -> Tensor:
            rows = torch.randint(len(labels), (_DRAWS,), generator=self.context.generator).to(
                self.device
            )
            logits = F.linear(features[rows], *params)
            norms = (logits.square() @ members + 1e-14).sqrt().mean(1, keepdim=True)
            return F.cross_entropy(logits / (0.1 * norms), labels[rows])

        optimizer = torch.optim.SGD(params, options.align_lr, momentum=0.9, weight_decay=5e-4)
        fit(optimizer, loss, options.align_epochs * classes)
        self.aligned = [param.detach() for param in params]

    def drawn(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Features and labels from each class's Gaussian, whose mean is multiplied by its scale."""
        parts, width = [], self.moments.means.shape[1]
        for label, mean in enumerate(self.moments.means.cpu() * scales[:, None]):
            values, vectors = torch.linalg.eigh(self.moments.covariance(label).cpu().double())
            root = (vectors * (values.clamp(min=0) + 1e-4).sqrt()).float()
            parts.append(
                mean + torch.randn(_DRAWS, width, generator=self.context.generator) @ root.T
            )
        labels = torch.arange(len(parts)).repeat_interleave(_DRAWS)
        return torch.cat(parts).to(self.device), labels.to(self.device)

    def scores(self, outputs: Outputs) -> Tensor:
        return F.linear(outputs.features, *self.aligned) if self.aligned else outputs.logits

    def state_dict(self) -> dict[str, Any]:
        return {"moments": tuple(self.moments.buffers()), "aligned": self.aligned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.moments.counts, self.moments.means, self.moments.scatter = state["moments"]
        self.aligned = state["aligned"]
        self._note_old_rows()
