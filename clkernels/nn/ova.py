"""KOPPA's one-versus-all head."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from clkernels import distributed
from clkernels.nn.buffers import Growing
from clkernels.ops.checks import check_labels, check_matrices
from clkernels.ops.ova import ova_loss, ova_predict, ova_scores
from clkernels.optim.growth import grow_rows


class OVAHead(Growing):
    """Scores which task a sample belongs to. It grows by a task at a time, and keeps prototypes.

    Args:
        in_features: d.
        temperature, positive: as for `ova_loss`.
    """

    growing: ClassVar[Mapping[str, int]] = dict.fromkeys(
        ["weight", "classes_of_tasks", "prototypes", "prototype_labels"], 0
    )
    classes_of_tasks: Tensor
    prototypes: Tensor
    prototype_labels: Tensor

    def __init__(self, in_features: int, *, temperature: float = 0.05, positive: float = 0.6):
        super().__init__()
        self.in_features = in_features
        self.temperature = temperature
        self.positive = positive
        self.weight = nn.Parameter(torch.empty(0, 2, in_features))
        self.register_buffer("classes_of_tasks", torch.empty(0, dtype=torch.int64))
        self.register_buffer("prototypes", torch.empty(0, in_features))
        self.register_buffer("prototype_labels", torch.empty(0, dtype=torch.int64))
        self.task_sizes: list[int] = []
        """`classes_of_tasks` on the host, where reading it waits for no device."""

    @torch.inference_mode(False)
    def grow(self, new_classes: int, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Adds a task, whose rows start at zero. Old rows keep their momentum in `optimizer`."""
        if not isinstance(new_classes, int) or new_classes < 1:
            raise ValueError(f"new_classes must be a count of at least 1, not {new_classes!r}")
        grow_rows(self.weight, len(self.weight) + new_classes, optimizer)
        self.task_sizes = [*self.task_sizes, new_classes]
        self.classes_of_tasks = self.classes_of_tasks.new_tensor(self.task_sizes)

    @torch.inference_mode(False)
    def remember(
        self,
        features: Tensor,
        labels: Tensor,
        count: int = 100,
        *,
        balanced: bool = True,
        generator: torch.Generator | None = None,
        group: distributed.Group = None,
    ) -> None:
        """Keeps `count` random rows of a task's features [n, d]: if `balanced`, class by class."""
        check_matrices(features=features, head=self.prototypes.to(features.device))
        check_labels(labels.cpu(), len(features), len(self.weight), torch.device("cpu"))
        if count < 0:
            raise ValueError(f"count must be at least 0, not {count}")
        if group is not None:
            features, labels = (
                torch.cat(distributed.gathered(on_rank.detach().cpu(), group))
                for on_rank in (features, labels)
            )
        device = "cpu" if generator is None else generator.device
        rows = torch.randperm(len(labels), generator=generator, device=device).to(labels.device)
        if balanced:  # every class's first, then every class's second, and so on
            ordered, by_class = labels[rows].sort(stable=True)
            rank = torch.arange(len(rows), device=rows.device) - torch.searchsorted(
                ordered, ordered
            )
            rows = rows[by_class[rank.argsort(stable=True)]]
        rows = distributed.first(rows, group)
        for name, values in (("prototypes", features), ("prototype_labels", labels)):
            old = getattr(self, name)
            setattr(self, name, torch.cat([old, values.detach()[rows[:count]].to(old)]))

    def forward(self, features: Tensor) -> Tensor:
        """Each task's score, [B, T]."""
        return ova_scores(features, self._weight(), self.task_sizes, temperature=self.temperature)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """`ova_loss` over the features and all prototypes. It trains this head alone."""
        check_matrices(features=features, head=self.prototypes)
        return self.loss_on(
            torch.cat([features.detach().to(self.prototypes), self.prototypes]),
            torch.cat([labels, self.prototype_labels]),
        )

    def loss_on(self, features: Tensor, labels: Tensor) -> Tensor:
        """`ova_loss` over just these features."""
        return ova_loss(
            features,
            self._weight(),
            labels,
            temperature=self.temperature,
            positive=self.positive,
            ignore_index=None,
        )

    def predict(self, features: Tensor, logits: Tensor) -> Tensor:
        """`ova_predict`, for logits [B, C] of the classes so far."""
        weight, sizes = self._weight(), self.task_sizes
        return ova_predict(features, weight, logits, sizes, temperature=self.temperature)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, task_sizes={self.task_sizes}"

    def _weight(self) -> Tensor:
        if not self.task_sizes:
            raise RuntimeError("this OVAHead has no classes yet: call grow first")
        return self.weight

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self.task_sizes = self.classes_of_tasks.tolist()
