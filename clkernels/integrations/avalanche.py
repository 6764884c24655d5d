"""Continual learning in Avalanche's supervised strategies."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from avalanche.models import MultiTaskModule
from avalanche.training.plugins import (
    CoPEPlugin,
    EvaluationPlugin,
    GSS_greedyPlugin,
    SupervisedPlugin,
)
from avalanche.training.templates.update_type import SGDUpdate
from torch import Tensor, nn
from torch.utils.data import DataLoader

from clkernels import distributed
from clkernels.curvature.batches import cloned
from clkernels.integrations.continual import Continual

__all__ = ["Continual", "ContinualPlugin", "forward_with_tasks"]

# Their `after_forward` adds the batch to their prototypes or their memory, and nothing to the loss.
_RECORDING = CoPEPlugin, GSS_greedyPlugin


def forward_with_tasks(model: nn.Module, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The `forward=` of `Continual` for a `MultiTaskModule`, which has a head for each task."""
    return model(batch[0], batch[-1]), batch[1]


class ContinualPlugin(SupervisedPlugin):
    """Makes each training experience one task. List it before a plug-in that clips gradients.

    Args:
        continual: the same object for every task.
        test_stream: the benchmark's, for the scores and the tracker.
    """

    supports_distributed = True

    def __init__(self, continual: Continual, test_stream: Any = None) -> None:
        super().__init__()
        if continual.tracker is not None and test_stream is None:
            raise ValueError("the tracker needs each task's test set: give test_stream=")
        if isinstance(continual.model, MultiTaskModule) and continual.estimate.forward is None:
            raise ValueError("this model needs task labels: give forward=forward_with_tasks")
        self.continual, self.test_stream = continual, test_stream
        self._batch: Any = None

    def before_train_dataset_adaptation(self, strategy: Any, *_: Any, **__: Any) -> None:
        if not any(part is self.continual.model for part in strategy.model.modules()):
            raise ValueError("Continual and the strategy need the same model")
        test = None
        if self.continual.scores and self.test_stream is not None:
            test = self.test_stream[strategy.experience.current_experience]
        settings = {"train_epochs": strategy.train_epochs, "train_mb_size": strategy.train_mb_size}
        self.continual.take_up(test=test, settings=settings | {"strategy": type(strategy).__name__})

    def before_training_exp(self, strategy: Any, *_: Any, **__: Any) -> None:
        own_loop = type(strategy).training_epoch is not SGDUpdate.training_epoch
        if own_loop and self.continual.repeats_batches:
            raise ValueError(
                f"{type(strategy).__name__} has its own training_epoch, whose loss refresh and "
                "replay cannot repeat: use a strategy such as Naive, with plug-ins"
            )
        loader = _loader(strategy, strategy.experience)
        self.continual.begin_task(loader, distributed.group_of(strategy.model, None))

    def before_training_iteration(self, strategy: Any, *_: Any, **__: Any) -> None:
        self._batch = cloned(strategy.mbatch)  # a plug-in or the model may change it

    def before_update(self, strategy: Any, *_: Any, **kwargs: Any) -> None:
        def backward(batches: Sequence[Any], replayed: bool) -> None:
            (strategy.mbatch,) = batches
            if replayed:  # without the other plug-ins, whose terms the step has already
                strategy.mb_output = strategy.forward()
                strategy.loss = strategy.criterion()
                strategy.backward()
            else:
                _repeat_passes(strategy, kwargs)

        before = {name: vars(strategy)[name] for name in ("plugins", "mbatch", "mb_output", "loss")}
        strategy.plugins = [p for p in strategy.plugins if not isinstance(p, EvaluationPlugin)]
        try:
            self.continual.complete_gradients(strategy.optimizer, [self._batch], backward)
        finally:
            vars(strategy).update(before)

    def after_training_exp(self, strategy: Any, *_: Any, **__: Any) -> None:
        self._batch, experience = None, strategy.experience
        self.continual.end_task(
            lambda: _loader(strategy, experience),
            lambda: _loader(strategy, self.test_stream[experience.current_experience]),
            lambda test: _score(strategy, test),
        )


def _score(strategy: Any, experience: Any) -> dict[str, Any]:
    """The evaluator's metrics of one experience, under names without its number."""
    mark = f"/Exp{experience.current_experience:03}"
    metrics = strategy.eval([experience]).items()
    return {
        name.split("/")[0]: x for name, x in metrics if "/eval_" in name and name.endswith(mark)
    }


def _repeat_passes(strategy: Any, kwargs: dict[str, Any]) -> None:
    """The forward and backward passes of one iteration, with the other plug-ins' terms."""
    strategy.loss = strategy._make_empty_loss()
    strategy._before_forward(**kwargs)
    strategy.mb_output = strategy.forward()
    plugins = strategy.plugins
    strategy.plugins = [plugin for plugin in plugins if not isinstance(plugin, _RECORDING)]
    strategy._after_forward(**kwargs)
    strategy.plugins = plugins
    strategy.loss += strategy.criterion()
    strategy._before_backward(**kwargs)
    strategy.backward()
    strategy._after_backward(**kwargs)


def _loader(strategy: Any, experience: Any) -> DataLoader:
    """This rank's share of the samples, shuffled and without augmentation."""
    dataset = experience.dataset.eval()
    if (group := distributed.group_of(strategy.model, None)) is not None:
        ranks = dist.get_world_size(group)
        dataset = dataset.subset(list(range(dist.get_rank(group), len(dataset), ranks)))
    return DataLoader(dataset, strategy.train_mb_size, shuffle=True, collate_fn=dataset.collate_fn)
