"""Methods and plug-ins as users write them, with public names only."""

from dataclasses import dataclass

import torch.nn.functional as F

import cltrain


class Mixed(cltrain.Strategy):
    """A main term on all samples, beside a replay term that reads the features."""

    stores = True

    def main_term(self):
        return cltrain.LossTerm(self.cross_entropy, cltrain.all_samples)

    def terms(self):
        return [cltrain.LossTerm(self.small_features, self.memory.labels)]

    def cross_entropy(self, batch, outputs):
        return F.cross_entropy(outputs.logits, batch.labels)

    def small_features(self, batch, outputs):
        return outputs.features.square().mean()


class Near(cltrain.Plugin):
    """Holds the features near the teacher's."""

    @dataclass(frozen=True)
    class Options:
        weight: float = 0.5
        """Weight of the distance to the teacher's features."""

    needs_teacher = True

    def terms(self):
        return [cltrain.LossTerm(self.distance)] if self.strategy.tasks_done else []

    def distance(self, batch, outputs):
        return self.options.weight * F.mse_loss(outputs.features, batch.teacher.features)
