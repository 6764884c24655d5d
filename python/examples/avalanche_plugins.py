"""Refresh learning, ProNC and the forgetting tracker as Avalanche plug-ins, on made-up data."""

import copy
import itertools
from typing import Any

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin, SupervisedPlugin
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import clkernels as ck


def batches_of(experience: Any) -> DataLoader:
    """Without augmentation, and without Avalanche's task labels."""

    def collate(samples: list[Any]) -> list[Tensor]:
        return torch.utils.data.default_collate([sample[:2] for sample in samples])

    # A generator of its own, so that reading it leaves the training's shuffles alone.
    return DataLoader(
        experience.dataset.eval(), 256, collate_fn=collate, generator=torch.Generator()
    )


class RefreshPlugin(SupervisedPlugin):
    """Puts the gradient of the unlearned point in `.grad`, for the strategy's own optimizer."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self.refresh = ck.optim.Refresh(torch.optim.SGD(model.parameters(), 0), model, **options)

    def before_training_exp(self, strategy: Any, **_: Any) -> None:
        # Avalanche's growing heads replace their parameters.
        self.refresh.param_groups[0]["params"] = list(strategy.model.parameters())

    def before_update(self, strategy: Any, **_: Any) -> None:
        passes, first = itertools.count(), (strategy.loss, strategy.mb_output)
        others = [plugin for plugin in strategy.plugins if plugin is not strategy.evaluator]

        def tell(event: str) -> None:
            for plugin in others:
                getattr(plugin, event, lambda _: None)(strategy)

        def closure() -> None:
            if next(passes):  # the strategy has made the first pass
                strategy.optimizer.zero_grad()
                strategy.mb_output = strategy.forward()
                strategy.loss = strategy.criterion()
                tell("before_backward")
                strategy.backward()
                tell("after_backward")

        self.refresh.step(closure)
        strategy.loss, strategy.mb_output = first

    def after_training_exp(self, strategy: Any, **_: Any) -> None:
        self.refresh.update_curvature(batches_of(strategy.experience))


class ProNCPlugin(SupervisedPlugin):
    """For a model head(body(x)), and labels that count from 0 in the order of arrival."""

    def __init__(self, body: nn.Module, head: nn.Linear, **weights: float) -> None:
        super().__init__()
        self.body, self.weights = body, weights
        self.etf = ck.nn.ProgressiveETF(head.in_features)
        self.teacher: nn.Module | None = None
        head.register_forward_pre_hook(lambda _, inputs: setattr(self, "features", inputs[0]))

    def before_training_exp(self, strategy: Any, **_: Any) -> None:
        if self.teacher is not None:
            self.etf.grow(len(strategy.experience.classes_in_this_experience))

    def before_backward(self, strategy: Any, **_: Any) -> None:
        if self.teacher is not None:
            old = self.teacher(strategy.mb_x)
            strategy.loss += self.etf.loss(self.features, strategy.mb_y, old, **self.weights)

    def after_training_exp(self, strategy: Any, **_: Any) -> None:
        self.teacher = copy.deepcopy(self.body).eval().requires_grad_(False)
        if not self.etf.num_classes:
            inputs, labels = zip(*batches_of(strategy.experience), strict=True)
            features = torch.cat([self.teacher(x.to(strategy.device)) for x in inputs])
            self.etf.to(strategy.device).fit(features, torch.cat(labels))

    def after_eval_forward(self, strategy: Any, **_: Any) -> None:
        if self.etf.num_classes:
            strategy.mb_output = torch.full_like(strategy.mb_output, -1)
            strategy.mb_output[:, : self.etf.num_classes] = self.etf(self.features)


class TrackerPlugin(SupervisedPlugin):
    def __init__(self, model: nn.Module, test_stream: Any) -> None:
        super().__init__()
        self.tracker, self.test_stream = ck.analysis.ForgettingTracker(model), test_stream

    def before_training_iteration(self, strategy: Any, **_: Any) -> None:
        self.tracker.before_step()

    def after_update(self, strategy: Any, **_: Any) -> None:
        self.tracker.after_step()

    def after_training_exp(self, strategy: Any, **_: Any) -> None:
        test = self.test_stream[strategy.experience.current_experience]
        self.tracker.end_task(batches_of(strategy.experience), batches_of(test))


def made_up_benchmark() -> Any:
    centres, parts = torch.randn(6, 20), []
    for labels in (torch.arange(4800) % 6, torch.arange(600) % 6):
        parts.append(TensorDataset(centres[labels] + torch.randn(len(labels), 20), labels))
    return nc_benchmark(*parts, n_experiences=3, task_labels=False, shuffle=False)


def train(model: nn.Module, benchmark: Any, plugins: list[SupervisedPlugin]) -> Any:
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.05),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=32,
        eval_mb_size=256,
        plugins=plugins,
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
    )
    for experience in benchmark.train_stream:
        strategy.train(experience)
    return strategy


def main() -> float:
    torch.manual_seed(0)
    benchmark = made_up_benchmark()
    body, head = nn.Sequential(nn.Linear(20, 64), nn.ReLU()), nn.Linear(64, 6)
    model = nn.Sequential(body, head)
    analysis = TrackerPlugin(model, benchmark.test_stream)
    plugins = [RefreshPlugin(model), ProNCPlugin(body, head, align=5, distill=5), analysis]
    strategy = train(model, benchmark, [ReplayPlugin(100), *plugins])
    rise = analysis.tracker.report()["expected_forgetting"]
    print(f"The test loss of past tasks rose by {rise:.3f}")
    (accuracy,) = strategy.eval(benchmark.test_stream).values()
    return 100 * accuracy


if __name__ == "__main__":
    print(f"accuracy on all tasks: {main():.1f}%")
