import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from clkernels.objective import relation_distillation, supervised_contrastive


def relations(rows, i, temperature):
    scores = F.cosine_similarity(rows[i, None], rows) / temperature
    others = [k for k in range(len(rows)) if k != i]
    return dict(zip(others, scores[others].log_softmax(0).tolist(), strict=True))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=9))
def test_both_losses_equal_a_loop_over_the_rows(rows):
    labels, anchors = map(torch.tensor, zip(*rows, strict=True))
    z, teacher = torch.randn(2, len(rows), 4, dtype=torch.float64)
    contrast = distillation = 0
    for i, (label, is_anchor) in enumerate(rows):
        p, q = relations(z, i, 0.2), relations(teacher, i, 0.01)
        same = [p[k] for k in p if labels[k] == label]
        contrast -= is_anchor * sum(same) / max(1, len(same)) / len(rows)
        distillation -= sum(math.exp(q[k]) * p[k] for k in p) / len(rows)
    z.requires_grad_()
    values = (
        supervised_contrastive(z, labels, temperature=0.2, anchors=anchors),
        relation_distillation(z, teacher),
    )
    assert [value.item() for value in values] == pytest.approx([contrast, distillation])
    assert torch.autograd.grad(sum(values), z)[0].isfinite().all()


def test_equal_embeddings_give_the_logarithm_of_their_number():
    loss = supervised_contrastive(torch.ones(8, 3), torch.arange(8) % 4)
    assert loss.item() == pytest.approx(math.log(7), rel=1e-5)
    with pytest.raises(ValueError, match="labels has shape"):
        supervised_contrastive(torch.ones(8, 3), torch.arange(4))
