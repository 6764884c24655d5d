"""An adapter on a frozen model: clkernels run --model NAME --method adapter:Adapted"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import cltrain


class Adapted(cltrain.Strategy):
    """A small residual layer on the features, which stays near the last task's."""

    needs_teacher = True
    defaults = {"optimizer": "adam", "lr": 1e-2, "heads": "per-task"}

    def __init__(self, context: cltrain.StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        for param in self.network.backbone_parameters():
            param.requires_grad_(False)
        self.network.keeps_eval_mode = True
        width = self.network.feature_width()
        self.adapter = nn.Sequential(nn.Linear(width, 16), nn.GELU(), nn.Linear(16, width))

    def forward(self, batch: cltrain.Batch) -> cltrain.Outputs:
        features = self.network(batch.inputs).features
        return self.network.from_features(features + self.adapter(features))

    def terms(self) -> list[cltrain.LossTerm]:
        return [cltrain.LossTerm(self.stay_near)] if self.tasks_done else []

    def stay_near(self, batch: cltrain.Batch, outputs: cltrain.Outputs) -> Tensor:
        assert batch.teacher is not None
        return F.mse_loss(outputs.features, batch.teacher.features)
