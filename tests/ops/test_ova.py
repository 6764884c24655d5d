import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from clkernels.ops import checks
from tests.helpers import (
    DTYPES,
    LAYOUTS,
    assert_same_with_gradients,
    laid_out,
    relative_error,
    wide,
)

CASES = {
    "rows": st.integers(1, 7),
    "sizes": st.lists(st.sampled_from([1, 2, 5, 16, 17, 35]), min_size=1, max_size=3),
    "width": st.sampled_from([7, 16, 33]),
    "dtypes": st.tuples(*[st.sampled_from(DTYPES)] * 2),
    "layouts": st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
}


def problem(device="cpu", rows=6, sizes=(2, 3), width=9, dtypes=(None,) * 2, layouts=("",) * 3):
    values = torch.randn(rows, width), 0.05 * torch.randn(sum(sizes), 2, width)
    features, weight = (
        laid_out(tensor.to(device, dtype), layout).requires_grad_()
        for tensor, dtype, layout in zip(values, dtypes, layouts, strict=False)
    )
    return features, weight, laid_out(torch.randint(sum(sizes), (rows,)).to(device), layouts[2])


def two_logit_softmax(features, weight, temperature=0.05):
    """The paper's form: log p_c, and log(1 − p_c)."""
    logits = torch.einsum("bd,csd->bcs", F.normalize(features), weight) / temperature
    return logits.log_softmax(2).unbind(2)


def log_scores(features, weight, sizes, temperature=0.05):
    parts = two_logit_softmax(features, weight, temperature)[0].split(list(sizes), 1)
    return torch.stack([part.amax(1) for part in parts], 1)


def loss_by_formula(features, weight, labels, temperature=0.05, positive=0.6):
    inside, outside = two_logit_softmax(features, weight, temperature)
    own = F.one_hot(labels.cpu(), len(weight)).bool()
    return -torch.where(own, positive * inside, (1 - positive) * outside).sum(1)


def check_predictions(features, weight, logits, sizes, temperature=0.05):
    found = ck.ova_predict(features, weight, logits, sizes, temperature=temperature)
    routed = log_scores(wide(features), wide(weight), sizes, temperature)
    totals = wide(logits) + routed.repeat_interleave(torch.tensor(sizes), 1)
    assert found.tolist() == totals.argmax(1).tolist()


@given(**CASES)
def test_scores_and_predictions_match_float64(row_device, rows, sizes, width, dtypes, layouts):
    *inputs, _ = problem(row_device, rows, sizes, width, dtypes, layouts)
    found, exact = ck.ova_scores(*inputs, sizes, temperature=0.1), [*map(wide, inputs)]
    assert found.dtype == torch.float32
    assert_same_with_gradients(found, log_scores(*exact, sizes, 0.1).exp(), inputs, exact)
    logits = laid_out(0.2 * torch.randn(rows, sum(sizes)).to(row_device, dtypes[0]), layouts[2])
    check_predictions(*inputs, logits, sizes)


@given(**CASES, reduction=st.sampled_from(["mean", "sum", "none"]))
def test_loss_matches_float64(row_device, rows, sizes, width, dtypes, layouts, reduction):
    *inputs, labels = problem(row_device, rows, sizes, width, dtypes, layouts)
    found = ck.ova_loss(*inputs, labels, temperature=0.1, positive=0.7, reduction=reduction)
    exact = [*map(wide, inputs)]
    losses = loss_by_formula(*exact, labels, 0.1, 0.7)
    assert found.dtype == torch.float32
    expected = losses if reduction == "none" else getattr(losses, reduction)()
    assert_same_with_gradients(found, expected, inputs, exact)


def test_many_rows_tasks_and_classes_under_autocast(row_device):
    sizes = [3] * 18 + [210, 1]
    *inputs, labels = problem(row_device, 21, sizes, 1100, (torch.bfloat16, None))
    exact, temperature = [*map(wide, inputs)], torch.tensor(0.05, device=row_device)
    with torch.autocast(row_device.type, torch.bfloat16):
        scores = ck.ova_scores(*inputs, sizes, temperature=temperature)
        loss = ck.ova_loss(*inputs, labels, temperature=temperature, positive=12 * temperature)
        check_predictions(*inputs, torch.randn(21, 265).to(row_device), sizes)
        assert_same_with_gradients(loss, loss_by_formula(*exact, labels).mean(), inputs, exact)
    assert relative_error(scores, log_scores(*exact, sizes).exp()) < 1e-5


def test_a_batch_that_is_shared_among_threads(fused_row_device):
    *inputs, labels = problem(fused_row_device, 701, (30, 7, 23), 300)
    exact = [*map(wide, inputs)]
    scores = ck.ova_scores(*inputs, (30, 7, 23))
    assert relative_error(scores, log_scores(*exact, (30, 7, 23)).exp()) < 1e-5
    check_predictions(*inputs, torch.randn(701, 60).to(fused_row_device), (30, 7, 23))
    loss = ck.ova_loss(*inputs, labels)
    assert_same_with_gradients(loss, loss_by_formula(*exact, labels).mean(), inputs, exact)


@pytest.mark.parametrize("margin", [-3000.0, -60.0, -9.0, -0.3, 0.0, 1.0, 20.0, 60.0, 3000.0])
def test_both_tails_are_accurate(row_device, margin):
    features, weight = torch.ones(1, 1), torch.tensor([[[margin], [0.0]]])
    inputs, exact = (t.to(row_device) for t in (features, weight)), torch.tensor(margin).double()
    features, weight = inputs
    loss = ck.ova_loss(features, weight, features[0].long() - 1, temperature=1.0, positive=1.0)
    score = ck.ova_scores(features, weight, [1], temperature=1.0)
    assert float(loss) == pytest.approx(float(-F.logsigmoid(exact)), rel=1e-5, abs=1e-37)
    assert float(score) == pytest.approx(float(exact.sigmoid()), rel=1e-5, abs=1e-37)


def test_scores_that_underflow_still_route_and_ties_go_to_the_lowest(row_device):
    features = torch.ones(3, 1, device=row_device)
    weight = torch.tensor([[0, 900], [0, 500], [0, 500], [0, 500.0]], device=row_device)[..., None]
    logits = torch.tensor([[9, 1, 1, 1], [9, 0, 1, 1], [-torch.inf] * 4], device=row_device)
    assert ck.ova_predict(features, weight, logits, [1, 2, 1]).tolist() == [1, 2, 0]


def test_nan_is_passed_on(row_device):
    features, weight, labels = problem(row_device)
    weight.data[3, 0, 0] = torch.nan
    assert ck.ova_scores(features, weight, [2, 3]).isnan().tolist() == [[False, True]] * 6
    assert ck.ova_loss(features, weight, labels, reduction="none").isnan().all()
    assert ck.ova_predict(features, weight, features[:, :5], [2, 3]).tolist() == [2] * 6


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_zeros_scores_one_half_and_has_gradient_0(row_device, dtype):
    features, weight, labels = problem(row_device, dtypes=(dtype, dtype))
    features.data[0] = 0
    scores = ck.ova_scores(features, weight, [2, 3])
    (scores.sum() + ck.ova_loss(features, weight, labels)).backward()
    assert scores[0].tolist() == [0.5, 0.5]
    assert not features.grad[0].any()
    assert weight.grad.isfinite().all()


def test_no_rows_and_no_classes(row_device):
    features, weight, labels = problem(row_device)
    assert ck.ova_scores(features[:0], weight, [2, 3]).shape == (0, 2)
    assert ck.ova_loss(features[:0], weight, labels[:0], reduction="sum") == 0
    assert ck.ova_scores(features, weight[:0], []).shape == (6, 0)
    assert ck.ova_predict(features, weight[:0], features[:, :0], []).tolist() == [-1] * 6


@pytest.mark.parametrize("label", [-1, 5, 1 << 40])
def test_what_a_gpu_cannot_refuse_gives_nan(row_device, request, monkeypatch, label):
    features, weight, labels = problem(row_device)
    labels[2] = label
    if row_device.type == "cpu":
        with pytest.raises(ValueError, match="there are 5 classes"):
            ck.ova_loss(features, weight, labels)
        if request.node.callspec.params["row_device"].startswith("cpu"):
            return
        monkeypatch.setattr(checks, "check_labels", lambda *_: None)
        monkeypatch.setattr(checks, "check_scalar", lambda *_, **__: None)
    losses = ck.ova_loss(features, weight, labels, reduction="none")
    assert losses.isnan().tolist() == [row == 2 for row in range(6)]
    bad = torch.tensor(-1.0, device=row_device)
    assert ck.ova_scores(features, weight, [5], temperature=bad).isnan().all()
    assert ck.ova_loss(features, weight, 0 * labels, positive=bad).isnan()


def test_gradcheck():
    *inputs, labels = problem(rows=3, width=4)
    for function in (lambda *x: ck.ova_loss(*x, labels), lambda *x: ck.ova_scores(*x, [2, 3])):
        assert torch.autograd.gradcheck(function, [*map(wide, inputs)])
        assert torch.autograd.gradgradcheck(function, [*map(wide, inputs)])


def test_opcheck(fused_row_device):
    features, weight, labels = problem(fused_row_device)
    ops, scalar = torch.ops.clkernels, torch.tensor(0.5)
    torch.library.opcheck(ops.ova_scores.default, (features, weight, [2, 3], scalar))
    torch.library.opcheck(ops.ova_loss.default, (features, weight, labels, scalar, scalar, "mean"))
    plain = features.detach(), weight.detach(), features.detach()[:, :5]
    torch.library.opcheck(ops.ova_predict.default, (*plain, [2, 3], scalar))


def test_compile_with_a_changing_temperature_and_batch(fused_row_device):
    def step(features, weight, labels, temperature):
        loss = ck.ova_loss(features, weight, labels, temperature=temperature)
        return loss, ck.ova_predict(features, weight, features[:, :5], (2, 3))

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for number, rows in enumerate((32, 7, 9, 11)):
        arguments = *problem(fused_row_device, rows), 0.05 + number
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            found = compiled(*arguments)
        expected = step(*arguments)
        torch.testing.assert_close(found, expected)
        grads = (torch.autograd.grad(loss, arguments[1])[0] for loss, _ in (found, expected))
        assert relative_error(*grads) < 1e-6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w, y: ck.ova_scores(x, w, [2, 2]), "adds up to 4 classes, but weight has 5"),
        (lambda x, w, y: ck.ova_scores(x, w, [6, -1]), "task_sizes holds -1"),
        (lambda x, w, y: ck.ova_scores(x, w[:, 0], [5]), r"\[classes, sides=2, width=9\]"),
        (lambda x, w, y: ck.ova_scores(x[0], w, [5]), "features has shape"),
        (lambda x, w, y: ck.ova_scores(x, w, [5], temperature=0), "temperature must be positive"),
        (lambda x, w, y: ck.ova_predict(x, w, x, [5]), "logits has shape"),
        (lambda x, w, y: ck.ova_loss(x, w, y, positive=1.5), "positive must be at most 1"),
        (lambda x, w, y: ck.ova_loss(x, w, y[:2]), "labels has shape"),
        (lambda x, w, y: ck.ova_loss(x, w, y, reduction="all"), "reduction must be"),
        (lambda x, w, y: ck.ova_loss(x, w.to("meta"), y), "weight.* is on meta"),
        (lambda x, w, y: ck.ova_loss(x, w, y.to("meta")), "labels.* is on meta"),
        (lambda x, w, y: ck.ova_predict(x, w, x[:, :5].to("meta"), [5]), "logits.* is on meta"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*problem())
