"""`etf_loss` and `ova_loss` over tokens, some of which are left out."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from tests import stand_in

LOSSES = {
    "etf": lambda x, head, y, **options: ck.etf_loss(
        x, F.normalize(head[:, 0]), y, x.detach() + 1, **options
    ),
    "ova": ck.ova_loss,
}


@pytest.mark.parametrize("name", LOSSES)
@given(
    st.sampled_from([(6,), (2, 3), (1, 2, 3)]),
    st.lists(st.booleans(), min_size=6, max_size=6).filter(any),
    st.sampled_from([-100, -1, 3]),
    st.sampled_from(["mean", "sum", "none"]),
)
def test_the_loss_and_gradients_are_those_of_the_kept_rows(name, shape, kept, ignored, reduction):
    torch.manual_seed(0)
    features, head = torch.randn(*shape, 4), 0.05 * torch.randn(3, 2, 4)
    operands = features.requires_grad_(), head.requires_grad_()
    kept, labels = torch.tensor(kept).view(shape), torch.randint(3, shape)
    options = {"reduction": reduction} | ({} if ignored == -100 else {"ignore_index": ignored})
    found = LOSSES[name](features, head, labels.masked_fill(~kept, ignored), **options)
    wanted = LOSSES[name](features[kept], head, labels[kept], reduction=reduction)
    if reduction == "none":
        wanted = torch.zeros(shape).masked_scatter(kept, wanted)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), operands) for x in (found, wanted)))


@pytest.mark.parametrize("name", LOSSES)
def test_other_labels_out_of_range_are_still_refused(name):
    features, head = torch.randn(2, 4), torch.randn(3, 2, 4)
    for labels, ignored in (([-100, 3], -100), ([-100, 0], None), ([-1, 0], -100)):
        with pytest.raises(ValueError, match="label"):
            LOSSES[name](features, head, torch.tensor(labels), ignore_index=ignored)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("options", [{}, {"ignore_index": None}], ids=["default", "none"])
def test_no_call_waits_for_the_device(name, options):
    labels = torch.tensor([[0, 1, 2 if options else -100]])
    operands = torch.randn(1, 3, 4), torch.randn(3, 2, 4), labels
    wanted = LOSSES[name](*operands, **options)
    with stand_in.gpu() as device:
        features, head, labels = (part.to("cuda") for part in operands)
        with device.counting() as counts:
            found = LOSSES[name](features.requires_grad_(), head, labels, **options)
            found.backward()
        found = found.item()
    assert counts.waits == []
    assert found == pytest.approx(wanted.item(), rel=1e-5)
