"""What the prompt methods share: a frozen ViT, its queries, and a head for each task."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain.data.dataset import Samples
from cltrain.data.tasks import Task
from cltrain.errors import InputError
from cltrain.models.network import Network, Outputs
from cltrain.models.prompted import Prompted
from cltrain.strategies.base import FEATURE_BATCH, Setting, Step, Strategy
from cltrain.strategies.objective import Batch, Source, new_samples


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
            network = Network(model.to(example.device), example)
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
            batches = map(self.transform.plain, samples.inputs.split(FEATURE_BATCH))
            self._queries[samples] = torch.cat([self.model.queries(part) for part in batches])
        return self._queries[samples]

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self._last_features = None
        optimizer.state.clear()  # or momentum would go on moving the last task's head and prompts
        super().begin_task(task, optimizer)

    def training_samples(self, task: Task) -> Samples:
        if self.transform.augments:
            return task.train
        return dataclasses.replace(task.train, queries=self.queries(task.train))

    def draw(self, inputs: Tensor, labels: Tensor, queries: Tensor | None = None) -> Step:
        shown = self.transform.augmented(inputs)
        queries = self.model.queries(shown) if queries is None else queries
        batch = Batch(shown, labels, labels, queries=queries)
        return Step(Samples(inputs, labels), {new_samples: batch}, None)

    def forward(self, batch: Batch) -> Outputs:
        return self.network(batch.inputs, batch.queries)

    def features(self, samples: Samples) -> Tensor:
        """Only for a task's end, where several plug-ins may ask for the same."""
        if self._last_features is None or self._last_features[0] is not samples:
            self._last_features = samples, super().features(samples)
        return self._last_features[1]

    def outputs(self, samples: Samples, batch_size: int) -> Iterator[Outputs]:
        self.model.eval()
        queries = self.queries(samples).split(batch_size)
        for inputs, known in zip(samples.inputs.split(batch_size), queries, strict=True):
            yield self.network(self.transform.plain(inputs), known)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._queries.clear()
        self._last_features = None
