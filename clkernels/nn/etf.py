"""The head of ProNC (Progressive Neural Collapse, arXiv 2505.24254)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels import distributed
from clkernels.nn.buffers import Growing
from clkernels.nn.geometry import etf_basis, etf_vertices, grow_etf_basis
from clkernels.ops.checks import check_labels, check_matrices
from clkernels.ops.etf import etf_classify, etf_logits, etf_loss


class ProgressiveETF(Growing):
    """A classifier without parameters, whose classes are the vertices of a growing simplex ETF.

    `fit` it to the first task's features, then `grow` it before each later task. Growing it
    without a fit starts from a random ETF. It loads a state dict of any number of classes.
    """

    growing: ClassVar[Mapping[str, int]] = {"basis": 0, "vertices": 0}
    basis: Tensor
    vertices: Tensor

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.in_features = in_features
        self.register_buffer("basis", torch.empty(0, in_features))
        self.register_buffer("vertices", torch.empty(0, in_features))

    @property
    def num_classes(self) -> int:
        return len(self.basis)

    @torch.no_grad()
    def fit(
        self,
        features: Tensor,
        labels: Tensor,
        num_classes: int | None = None,
        *,
        group: distributed.Group = None,
    ) -> None:
        """Becomes the ETF nearest to the class means of the normalised features [N, d].

        The classes are 0 to `num_classes` − 1, by default up to the highest label. With a process
        `group`, the means are over all of its ranks' features.
        """
        check_matrices(features=features, head=self.basis.to(features.device))
        if num_classes is None:
            num_classes = max(
                distributed.gathered(int(labels.max()) + 1 if labels.numel() else 0, group)
            )
        features, labels = features.cpu().double(), labels.cpu()
        check_labels(labels, len(features), num_classes, features.device)
        sums = features.new_zeros(num_classes, self.in_features)
        on_rank = (
            sums.index_add_(0, labels.long(), F.normalize(features)),
            labels.bincount(minlength=num_classes),
        )
        sums, counts = (torch.stack(distributed.gathered(part, group)).sum(0) for part in on_rank)
        if empty := (counts == 0).nonzero().flatten().tolist():
            raise ValueError(
                f"classes {empty[:10]} have no samples, so no mean to fit: give each class at "
                "least one, and count labels from 0"
            )
        self._adopt(etf_basis(sums / counts[:, None]), group)

    def grow(
        self,
        new_classes: int,
        *,
        generator: torch.Generator | None = None,
        group: distributed.Group = None,
    ) -> None:
        self._adopt(grow_etf_basis(self.basis, new_classes, generator=generator), group)

    def forward(self, features: Tensor) -> Tensor:
        """The cosines [B, K]."""
        return etf_logits(features, self._vertices())

    def loss(
        self, features: Tensor, labels: Tensor, teacher: Tensor | None = None, **options: Any
    ) -> Tensor:
        """`etf_loss` on this head's vertices, with its options: align, distill and reduction."""
        return etf_loss(features, self._vertices(), labels, teacher, **options)

    def predict(self, features: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """`etf_classify` on this head's vertices."""
        return etf_classify(features, self._vertices(), mask=mask)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, num_classes={self.num_classes}"

    def _vertices(self) -> Tensor:
        if self.num_classes == 0:
            raise RuntimeError("this ProgressiveETF has no classes yet: call fit or grow first")
        return self.vertices

    @torch.inference_mode(False)  # or the buffers could not be loaded into later
    def _adopt(self, basis: Tensor, group: distributed.Group) -> None:
        basis = distributed.first(basis, group)
        self.basis, self.vertices = (
            basis.to(self.basis, copy=True),
            etf_vertices(basis).to(self.vertices),
        )
