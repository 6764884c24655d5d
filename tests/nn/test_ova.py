import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck


def two_tasks(prototypes):
    head, centres = ck.nn.OVAHead(16), 1 + torch.randn(5, 16)
    optimizer = torch.optim.Adam(head.parameters(), 0.02)
    for classes in (torch.arange(2), torch.arange(2, 5)):
        head.grow(len(classes), optimizer)
        labels = classes.repeat(10)
        features = (centres[labels] + 0.2 * torch.randn(len(labels), 16)).requires_grad_()
        for _ in range(60):
            optimizer.zero_grad()
            head.loss(features, labels).backward()
            optimizer.step()
        assert features.grad is None
        head.remember(features, labels, prototypes)
    return head, centres


def test_prototypes_keep_the_first_task_routed():
    head, centres = two_tasks(prototypes=6)
    assert head(centres).argmax(1).tolist() == [0, 0, 1, 1, 1]
    assert head(centres)[:2, 0].min() > 0.9
    assert head.predict(centres, torch.eye(5)).tolist() == [0, 1, 2, 3, 4]
    head, centres = two_tasks(prototypes=0)
    assert head(centres)[:2, 0].min() < 0.5


@given(counts=st.lists(st.integers(1, 9), min_size=1, max_size=5), count=st.integers(0, 30))
def test_prototypes_are_as_balanced_as_the_samples_allow(counts, count):
    head, counts = ck.nn.OVAHead(1), torch.tensor(counts)
    head.grow(len(counts))
    labels = torch.arange(len(counts)).repeat_interleave(counts)
    head.remember(torch.arange(len(labels))[:, None].float(), labels, count)
    kept, rows = head.prototype_labels.bincount(minlength=len(counts)), head.prototypes[:, 0].long()
    assert len(rows.unique()) == min(count, len(labels))
    assert torch.equal(labels[rows], head.prototype_labels)
    assert ((kept == counts) | (kept >= kept.max() - 1)).all()


def test_a_new_head_loads_a_grown_state_into_the_same_parameter():
    (head, centres), twin = two_tasks(prototypes=4), ck.nn.OVAHead(16)
    weight = twin.weight
    twin.load_state_dict(head.state_dict())
    assert twin.weight is weight
    assert twin.task_sizes == [2, 3]
    assert torch.equal(twin.loss(centres, torch.arange(5)), head.loss(centres, torch.arange(5)))
    with pytest.raises(RuntimeError, match="size mismatch"):
        ck.nn.OVAHead(8).load_state_dict(head.state_dict())


def test_misuse_is_named():
    head = ck.nn.OVAHead(4)
    with pytest.raises(RuntimeError, match="call grow first"):
        head(torch.ones(1, 4))
    head.grow(2)
    with pytest.raises(ValueError, match="there are 2 classes"):
        head.remember(torch.ones(1, 4), torch.tensor([2]))
    with pytest.raises(ValueError, match="features has 3"):
        head.loss(torch.ones(1, 3), torch.tensor([0]))
