"""What the prompt methods share: a frozen ViT, its queries, and a head for each task."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.errors import InputError
from cltrain.methods.shared import heads
from cltrain.methods.shared.frozen import with_queries
from cltrain.models.network import Network, Outputs
from cltrain.options.defaults import VIT
from cltrain.strategy.base import FEATURE_BATCH, Strategy, StrategyContext
from cltrain.strategy.cache import Cache
from cltrain.strategy.step import Step
from cltrain.strategy.terms import Batch, LossTerm


class Prompted(nn.Module):
    """The pool maps a sample's query, its features without prompts, to its prefixes."""

    def __init__(self, backbone: ck.nn.PrefixViT, pool: nn.Module, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.pool = pool
        self.head = nn.Linear(backbone.width, classes)

    @torch.no_grad()
    def queries(self, inputs: Tensor) -> Tensor:
        return self.backbone(inputs)

    def forward(self, inputs: Tensor, queries: Tensor | None = None) -> Tensor:
        prefixes = self.pool(self.queries(inputs) if queries is None else queries)
        return self.head(self.backbone(inputs, prefixes))


def uniform_parameter(*shape: int) -> nn.Parameter:
    """Prompts and keys start between 0 and 1, as in the authors' code."""
    return nn.Parameter(torch.rand(shape))


def key_cosines(queries: Tensor, keys: Tensor) -> Tensor:
    """[queries, keys]."""
    return ck.etf_logits(queries, F.normalize(keys))


def key_term(pool: Any, weight: float) -> LossTerm:
    """Pulls the keys that the new samples choose toward their queries."""
    return LossTerm(lambda batch, _outputs: weight * pool.key_loss(batch.queries))


class PromptStrategy(Strategy):
    """Trains a pool of prompts and a head on a frozen ViT. A sample's query selects its prompts."""

    model: Prompted
    accepts: ClassVar[Sequence[str]] = ("ova",)
    own_head = joins_batches = True
    takes_texts = False
    relearns_classes = False
    defaults = {
        "model": VIT,
        "optimizer": "adam",
        "lr": 1e-3,
        "schedule": "cosine",
        "heads": "per-task",
    }
    ops: Sequence[str] = "etf_logits", "etf_logits_backward"

    def __init__(
        self, context: StrategyContext, options: Any, blocks: int, pool: Callable[[int], nn.Module]
    ) -> None:
        """`pool` gets the ViT's width, and makes prefixes for its first `blocks` blocks."""
        example = context.network.example
        try:
            backbone = ck.nn.PrefixViT(context.network.model)
            if blocks > backbone.depth:
                raise ValueError(f"the prompts go into {blocks} blocks, of only {backbone.depth}")
            model = Prompted(backbone, pool(backbone.width), sum(context.task_sizes))
            network = Network(model.to(example.device), example, context.network.dtype)
        except ValueError as error:
            raise InputError(
                f"{error}. Check the --method.* options, and that --model is a ViT, such as "
                "facebook/dinov2-small"
            ) from error
        # A query is what enters the ViT's own head, so the store has it from any frozen method.
        self._stored_queries = None
        if context.network.ends_in_head and context.network.feature_width() == backbone.width:
            passes, plain = context.passes, (context.network, context.transform)
            self._stored_queries = functools.partial(passes.features, *plain)
        context.network = network
        super().__init__(context, options)
        self._last_features: tuple[Samples, Tensor] | None = None
        self._queries = Cache[Tensor](torch.cat)

    def queries(self, samples: Samples) -> Tensor:
        """The frozen network's features of stored samples. They are computed only once."""
        return self._queries.get(samples, self._computed_queries)

    def _computed_queries(self, samples: Samples) -> Tensor:
        if self._stored_queries and type(self.model) is Prompted:
            with self.context.whole.keeping_modes():
                return self._stored_queries(samples, FEATURE_BATCH)
        batches = (self.transform.plain(x) for x, *_ in samples.batches(FEATURE_BATCH))
        with torch.no_grad(), self.context.passes.scoring(self.model, self.device):
            return torch.cat([self.model.queries(part).float() for part in batches])

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        optimizer.state.clear()  # Momentum would go on moving the last task's head and prompts.
        if self.options.warm_start:
            heads.set_to_means(self.model.head, task, self.queries(task.train))

    def training_samples(self, task: Task) -> Samples:
        if self.transform.augments:
            return task.train
        return task.train.annotated(task.train.labels, self.queries(task.train))

    def prepare(self, step: Step) -> Step:
        self._last_features = None  # the step changes the prompts
        return with_queries(self, step, self.model.queries)

    def forward(self, batch: Batch) -> Outputs:
        return self.network(batch.inputs, batch.queries)

    def features(self, samples: Samples) -> Tensor:
        """The latest are kept, since at a task's end several plug-ins may ask for the same."""
        if self._last_features is None or self._last_features[0] is not samples:
            self._last_features = samples, super().features(samples)
        return self._last_features[1]

    def outputs(self, samples: Samples, batch_size: int) -> Iterator[Outputs]:
        return super().outputs(samples.annotated(samples.labels, self.queries(samples)), batch_size)
