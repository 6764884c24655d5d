import pytest
import torch
import torch.nn.functional as F
from torch import nn

import clkernels as ck

LABELS = torch.arange(30) % 3


@pytest.fixture
def features():
    return torch.eye(3, 8)[LABELS] + 0.1 * torch.randn(30, 8)


def test_it_fits_the_means_of_normalised_features_and_grows(features):
    head = ck.nn.ProgressiveETF(8)
    head.fit(features * torch.rand(30, 1), LABELS)
    means = F.normalize(features).view(10, 3, 8).mean(0)
    torch.testing.assert_close(head.vertices, ck.etf_vertices(ck.etf_basis(means)))
    head.grow(2)
    assert head(features).shape == (30, 5)
    assert torch.equal(head.predict(features, mask=torch.arange(5) < 3), LABELS)
    assert torch.equal(
        head.loss(features, LABELS, align=2), ck.etf_loss(features, head.vertices, LABELS, align=2)
    )


@pytest.mark.parametrize("classes", [0, 2, 7])
def test_it_loads_a_state_dict_of_any_size(features, classes):
    source, target = (nn.Sequential(ck.nn.ProgressiveETF(8)) for _ in range(2))
    source[0].grow(4)
    if classes:
        target[0].grow(classes)
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(features), source(features))
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Sequential(ck.nn.ProgressiveETF(9)).load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda head, x: head(x), "call fit or grow first"),
        (lambda head, x: head.fit(x, 2 * LABELS), r"classes \[1, 3\] have no samples"),
        (lambda head, x: head.fit(x, 0 * LABELS), "at least 2 classes"),
        (lambda head, x: head.fit(x, LABELS, num_classes=2), "labels run from 0 to 2"),
        (lambda head, x: head.fit(x[:, :4], LABELS), "width 8, but features has 4"),
        (lambda head, x: head.grow(9), "9 feature dimensions"),
    ],
)
def test_bad_input_leaves_it_unchanged(features, call, message):
    head = ck.nn.ProgressiveETF(8)
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(head, features)
    assert head.num_classes == 0


@pytest.mark.parametrize("refreshes", [False, True])
def test_a_grown_linear_head_keeps_its_rows_and_their_moments(features, refreshes):
    layer = nn.Linear(8, 3)
    optimizer = torch.optim.Adam(layer.parameters())
    if refreshes:
        optimizer = ck.optim.Refresh(optimizer, layer, interval=1)
        optimizer.update_curvature([(features, LABELS)])

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(layer(features), LABELS)
        loss.backward()
        return loss

    old_loss = optimizer.step(closure)  # users keep this alive, and its graph with it
    weight, moment = layer.weight.detach().clone(), optimizer.state[layer.weight]["exp_avg"].clone()
    ck.nn.grow_linear(layer, 5, optimizer)
    assert torch.equal(layer.weight, F.pad(weight, (0, 0, 0, 2)))
    assert torch.equal(optimizer.state[layer.weight]["exp_avg"], F.pad(moment, (0, 0, 0, 2)))
    assert optimizer.step(closure) > old_loss
    assert layer.weight[3:].all()
