"""What the prompt methods share: a frozen ViT, its queries, and a head for each task."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.errors import InputError
from cltrain.models.network import Network, Outputs
from cltrain.models.prompted import Prompted
from cltrain.strategy.base import FEATURE_BATCH, Setting, Strategy
from cltrain.strategy.step import Step
from cltrain.strategy.terms import Batch, Source, new_samples


@dataclass(frozen=True)
class KeyTerm:
    """Pulls the chosen keys toward the queries."""

    pool: Any
    weight: float
    source: Source = new_samples

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        return self.weight * self.pool.key_loss(batch.queries)


class PromptStrategy(Strategy):
    model: Prompted

    def __init__(
        self, setting: Setting, options: Any, blocks: int, pool: Callable[[int], nn.Module]
    ) -> None:
        """`pool` gets the ViT's width, and makes prefixes for its first `blocks` blocks."""
        example = setting.network.example
        try:
            backbone = ck.nn.PrefixViT(setting.network.model)
            if blocks > backbone.depth:
                raise ValueError(f"the prompts go into {blocks} blocks, of only {backbone.depth}")
            model = Prompted(backbone, pool(backbone.width), sum(setting.task_sizes))
            network = Network(model.to(example.device), example, setting.network.dtype)
        except ValueError as error:
            raise InputError(
                f"{error}. Check the --method.* options, and that --model is a ViT, such as "
                "facebook/dinov2-small"
            ) from error
        super().__init__(dataclasses.replace(setting, network=network), options)
        self._last_features: tuple[Samples, Tensor] | None = None
        self._queries = weakref.WeakKeyDictionary[Samples, Tensor]()

    def queries(self, samples: Samples) -> Tensor:
        """Without augmentation. They are computed once, since the network is frozen."""
        if samples not in self._queries:
            batches = (self.transform.plain(x) for x, *_ in samples.batches(FEATURE_BATCH))
            self._queries[samples] = torch.cat([self.model.queries(part) for part in batches])
        return self._queries[samples]

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self._last_features = None
        optimizer.state.clear()  # or momentum would go on moving the last task's head and prompts
        super().begin_task(task, optimizer)

    def training_samples(self, task: Task) -> Samples:
        if self.transform.augments:
            return task.train
        return task.train.annotated(task.train.labels, self.queries(task.train))

    def draw(self, inputs: Tensor, labels: Tensor, queries: Tensor | None = None) -> Step:
        step = super().draw(inputs, labels)
        if queries is None:
            with self.network.autocast():
                queries = self.model.queries(step.inputs).float()
        elif step.is_shared:
            queries = queries[self.ranks.own]
        batch = step.batches[new_samples]._replace(queries=queries)
        return step._replace(batches={new_samples: batch})

    def forward(self, batch: Batch) -> Outputs:
        return self.network.in_step(batch.inputs, batch.queries)

    def features(self, samples: Samples) -> Tensor:
        """Only for a task's end, where several plug-ins may ask for the same."""
        if self._last_features is None or self._last_features[0] is not samples:
            self._last_features = samples, super().features(samples)
        return self._last_features[1]

    def outputs(self, samples: Samples, batch_size: int) -> Iterator[Outputs]:
        return super().outputs(samples.annotated(samples.labels, self.queries(samples)), batch_size)
