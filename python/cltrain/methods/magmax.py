"""MagMax (Marczak et al., 2024), with task arithmetic (Ilharco et al., 2023) and averaging."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import clkernels as ck
from cltrain import Batch, InputError, Outputs, Strategy, StrategyContext, Task
from cltrain.methods.shared import heads
from cltrain.options import Positive, Weight

_SCALES = {"magmax": 0.5, "sum": 0.3, "mean": 1.0}


class MagMax(Strategy):
    """Fine-tuning, and a merge of all tasks' changes to the weights.

    Between tasks the model holds the merge, which training never starts from. The head is frozen:
    in place of the paper's text vectors, its rows are the class means under the first weights.
    The model trains in eval mode, so BatchNorm's statistics stay as they were.
    """

    @dataclass(frozen=True)
    class Options:
        rule: Literal["magmax", "sum", "mean"] = "magmax"
        """magmax keeps each weight's largest change. sum is task arithmetic, and mean averages."""
        scale: Weight | None = None
        """The factor on the merged change. If not given: 0.5, 0.3 for sum, and 1 for mean."""
        sequential: bool | None = None
        """Start a task from the last task's weights, not the first. If not given: unless sum."""
        cosine_scale: Positive = 20.0
        """The logits are this times the cosines with the head's rows."""

    name = "magmax"
    capture_blocker = None
    accepts = ()
    has_class_state = joins_batches = True
    defaults = {"heads": "per-task", "optimizer": "adamw", "lr": 1e-5, "backbone_lr": None}
    defaults |= {"schedule": "cosine", "clip_norm": 1.0}
    ops = heads.OPS

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.network.keeps_eval_mode = True
        for param in self.network.linear_head().parameters():
            param.requires_grad_(False).zero_()
        self.first = self.weights()
        if not self.first:
            raise InputError("magmax never trains the head, so it takes no --freeze or head alone")
        self.tuned = self.first
        """The weights as the last task's steps left them."""
        self.joined = self.first
        """The first weights plus the largest or the summed changes, before any scaling."""

    def weights(self) -> dict[str, Tensor]:
        """A copy of the weights that train."""
        return {n: p.detach().clone() for n, p in self.model.named_parameters() if p.requires_grad}

    def forward(self, batch: Batch) -> Outputs:
        features = self.network(batch.inputs).features
        return Outputs(self.options.cosine_scale * heads.cosines(self.network, features), features)

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.model.load_state_dict(self.first, strict=False)
        heads.set_to_means(self.network.linear_head(), task, self.features(task.train))
        sequential = self.options.sequential
        if self.options.rule != "sum" if sequential is None else sequential:
            self.model.load_state_dict(self.tuned, strict=False)
        optimizer.state.clear()

    def end_task(self, task: Task) -> None:
        rule, self.tuned = self.options.rule, self.weights()
        self.joined = ck.nn.merge_models(
            self.first, [self.joined, self.tuned], rule="sum" if rule == "mean" else rule
        )
        scale = _SCALES[rule] if self.options.scale is None else self.options.scale
        if rule == "mean":
            scale /= self.tasks_done + 1
        merged = ck.nn.merge_models(self.first, [self.joined], scale=scale)
        self.model.load_state_dict(merged, strict=False)

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first, "tuned": self.tuned, "joined": self.joined}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first, self.tuned, self.joined = state["first"], state["tuned"], state["joined"]
