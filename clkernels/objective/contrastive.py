"""Losses on the similarities of a batch's embeddings with each other."""

import torch
import torch.nn.functional as F
from torch import Tensor


def supervised_contrastive(
    embeddings: Tensor, labels: Tensor, *, temperature: float = 0.1, anchors: Tensor | None = None
) -> Tensor:
    """The supervised contrastive loss (Khosla et al., 2020), as the mean over all rows.

    Row i's loss is the mean, over the other rows p of its class, of
    −log softmax_{k≠i}(z_i·z_k/τ)_p. It is 0 for a row that is alone in its class.

    Args:
        embeddings: [N, d], with all views of all samples. z is each row, normalised.
        labels: [N].
        anchors: [N] booleans. A row that is not an anchor has the loss 0, but still counts in N.
    """
    if labels.shape != embeddings.shape[:1]:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, for {len(embeddings)} embeddings"
        )
    positives = (labels[:, None] == labels) & ~_diagonal(embeddings)
    losses = -(_log_relations(embeddings, temperature) * positives).sum(1)
    losses = losses / positives.sum(1).clamp(min=1)
    return (losses if anchors is None else losses * anchors).mean()


def relation_distillation(
    embeddings: Tensor,
    teacher: Tensor,
    *,
    temperature: float = 0.2,
    teacher_temperature: float = 0.01,
) -> Tensor:
    """Co2L's distillation (Cha et al., 2021): the mean over rows i of −Σ_{k≠i} q_ik·log p_ik.

    p_i is the softmax over k ≠ i of the cosines with row i, divided by the temperature, and q_i is
    the teacher's.

    Args:
        embeddings, teacher: [N, d] each. The teacher gets no gradient.
    """
    targets = _log_relations(teacher.detach(), teacher_temperature).exp()
    return -(targets * _log_relations(embeddings, temperature)).sum(1).mean()


def _diagonal(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=torch.bool, device=like.device)


def _log_relations(embeddings: Tensor, temperature: float) -> Tensor:
    """log p_ik, with 0 on the diagonal."""
    if embeddings.dim() != 2 or temperature <= 0:
        raise ValueError("the embeddings must be [N, d], and the temperature positive")
    unit = F.normalize(embeddings.to(torch.promote_types(embeddings.dtype, torch.float32)))
    scores, diagonal = unit @ unit.T / temperature, _diagonal(unit)
    # A finite mask keeps a batch of one row free of NaN.
    masked = scores.masked_fill(diagonal, torch.finfo(scores.dtype).min)
    return masked.log_softmax(1).masked_fill(diagonal, 0)
