"""Refresh learning, ProNC and the forgetting tracker in Lightning, on made-up data."""

import copy
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import clkernels as ck


class Learner(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(20, 64), nn.ReLU()), nn.Linear(64, 6)
        self.memory = ck.nn.ReplayBuffer(100)
        self.etf = ck.nn.ProgressiveETF(64)
        self.teacher: nn.Module | None = None
        # One optimizer for all tasks, since it holds their Fisher.
        self.refresh = ck.optim.Refresh(torch.optim.SGD(self.parameters(), lr=0.05), self)
        self.tracker = ck.analysis.ForgettingTracker(self)
        self.tracker.watch(self.refresh)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.refresh

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs))

    def on_train_batch_start(self, batch: Any, _index: int) -> None:
        """Refresh may run `training_step` twice in a step, so replay is drawn here."""
        self.memory.add(*batch)
        self.replayed = self.memory.sample(32)

    def training_step(self, batch: Any, _index: int) -> Tensor:
        inputs = torch.cat([batch[0], self.replayed["inputs"]])
        labels = torch.cat([batch[1], self.replayed["labels"]])
        features = self.body(inputs)
        loss = F.cross_entropy(self.head(features), labels)
        if self.teacher is None:
            return loss
        old = self.teacher.eval()(inputs)
        return loss + self.etf.loss(features, labels, old, align=5, distill=5)

    def learn(self, train: TensorDataset, test: TensorDataset, new_classes: int) -> None:
        if self.teacher is not None:
            self.etf.grow(new_classes)
        trainer = lightning.Trainer(max_epochs=1, devices=1, barebones=True)
        trainer.fit(self, DataLoader(train, 32, shuffle=True))
        self.refresh.update_curvature(DataLoader(train, 256))
        self.tracker.end_task(DataLoader(train, 256), DataLoader(test, 256))
        self.teacher = copy.deepcopy(self.body).requires_grad_(False)
        if not self.etf.num_classes:
            self.etf.fit(self.teacher.eval()(train.tensors[0]), train.tensors[1])


def made_up(centres: Tensor, labels: Tensor) -> TensorDataset:
    return TensorDataset(centres[labels] + torch.randn(len(labels), 20), labels)


def trained() -> tuple[Learner, TensorDataset]:
    torch.manual_seed(0)
    centres, learner = torch.randn(6, 20), Learner()
    for task in range(3):
        train, test = (made_up(centres, 2 * task + torch.arange(n) % 2) for n in (1600, 200))
        learner.learn(train, test, new_classes=2)
    return learner, made_up(centres, torch.arange(600) % 6)


def main() -> float:
    learner, test = trained()
    rise = learner.tracker.report()["expected_forgetting"]
    print(f"The test loss of past tasks rose by {rise:.3f}")
    inputs, labels = test.tensors
    return 100 * (learner.etf.predict(learner.body(inputs)) == labels).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy on all tasks: {main():.1f}%")
