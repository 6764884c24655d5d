from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from clkernels.backends.native import etf as native
from clkernels.backends.triton import etf as triton
from clkernels.ops import checks
from tests.helpers import (
    DTYPES,
    LAYOUTS,
    assert_same_with_gradients,
    laid_out,
    relative_error,
    wide,
)

dtypes, layouts = st.sampled_from(DTYPES), st.sampled_from(LAYOUTS)
widths = st.sampled_from([2, 7, 16, 33, 70])


def problem(device, rows=6, classes=5, width=9, dtype=torch.float32):
    features, teacher = torch.randn(2, rows, width).to(device, dtype)
    vertices = F.normalize(torch.randn(classes, width)).to(device)
    return features.requires_grad_(), vertices, torch.randint(classes, (rows,)).to(device), teacher


def loss_by_formula(features, vertices, labels, teacher, align=1.0, distill=1.0, reduction="mean"):
    unit = F.normalize(features)
    losses = align / 2 * ((unit * vertices[labels.cpu().long()]).sum(1) - 1) ** 2
    if teacher is not None:
        losses = losses + distill / 2 * ((unit * F.normalize(teacher)).sum(1) - 1) ** 2
    return losses if reduction == "none" else getattr(losses, reduction)()


@given(
    size=st.tuples(st.integers(1, 9), st.integers(1, 6), widths),
    dtype=st.tuples(dtypes, dtypes),
    layout=st.tuples(*[layouts] * 4),
    label_dtype=st.sampled_from([torch.int64, torch.int32, torch.uint8]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    distills=st.booleans(),
)
def test_loss_matches_float64(row_device, size, dtype, layout, label_dtype, reduction, distills):
    features, vertices, labels, teacher = problem(row_device, *size, dtype=dtype[0])
    tensors = features.detach(), vertices.to(dtype[1]), labels.to(label_dtype), teacher
    features, vertices, labels, teacher = map(laid_out, tensors, layout)
    inputs = features.requires_grad_(), vertices.requires_grad_()
    teacher, exact = teacher if distills else None, [*map(wide, inputs)]
    options = {"align": 3.0, "distill": 7.0, "reduction": reduction}
    found = ck.etf_loss(*inputs, labels, teacher, **options)
    expected = loss_by_formula(*exact, labels, wide(teacher), **options)
    assert found.dtype == torch.float32
    assert_same_with_gradients(found, expected, inputs, exact)


@pytest.mark.parametrize("upstream", [1.0, 3.0])
def test_a_wide_batch_with_tensor_weights_and_two_backward_passes(row_device, upstream):
    features, vertices, labels, teacher = problem(row_device, rows=70, width=1100)
    align, distill = torch.tensor([2.0, 5.0], device=row_device)
    found = ck.etf_loss(
        features, vertices, labels, teacher.requires_grad_(), align=align, distill=distill
    )
    torch.autograd.grad(upstream * found, features, retain_graph=True)[0].zero_()
    found.backward(retain_graph=True)
    assert teacher.grad is None
    exact = wide(features)
    expected = loss_by_formula(exact, wide(vertices), labels, wide(teacher), 2.0, 5.0)
    assert_same_with_gradients(found, expected, features, exact, torch.tensor(upstream))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_zeros_has_cosine_0_and_gradient_0(row_device, dtype):
    features, vertices, labels, teacher = problem(row_device, dtype=dtype)
    features.data[0], teacher[1] = 0, 0
    losses = ck.etf_loss(features, vertices, labels, teacher, align=0.0, reduction="none")
    cosines = ck.etf_logits(features, vertices)
    assert losses[:2].tolist() == [0.5, 0.5]
    assert not cosines[0].any()
    (ck.etf_loss(features, vertices, labels, teacher) + cosines.sum()).backward()
    assert not features.grad[0].any()
    assert features.grad.isfinite().all()
    assert ck.etf_classify(features, vertices)[0] == 0


def test_a_scaled_fp16_loss_keeps_gradients_that_would_underflow(row_device):
    features, vertices, labels, _ = problem(row_device, dtype=torch.float16)
    exact = wide(features)
    found = ck.etf_loss(features, vertices, labels, align=1e-7)
    expected = loss_by_formula(exact, wide(vertices), labels, None, align=1e-7)
    assert_same_with_gradients(found, expected, features, exact, torch.tensor(2.0**24))


@given(
    size=st.tuples(st.sampled_from([1, 5, 17]), st.sampled_from([1, 3, 40]), widths),
    dtype=st.tuples(dtypes, dtypes),
    layout=st.tuples(layouts, layouts),
)
def test_logits_match_float64(row_device, size, dtype, layout):
    tensors = problem(row_device, *size)[:2]
    inputs = [
        laid_out(t.detach().to(d), how).requires_grad_()
        for t, d, how in zip(tensors, dtype, layout, strict=True)
    ]
    exact = [*map(wide, inputs)]
    assert_same_with_gradients(
        ck.etf_logits(*inputs), F.normalize(exact[0]) @ exact[1].T, inputs, exact
    )


def test_logits_of_a_large_batch_under_autocast(row_device):
    features, vertices, labels, teacher = problem(row_device, 260, 70, 70, torch.bfloat16)
    exact = wide(features)
    expected = F.normalize(exact) @ wide(vertices).T
    with torch.autocast(row_device.type, torch.bfloat16):
        assert torch.equal(ck.etf_classify(features, vertices).cpu(), expected.argmax(1))
        found = ck.etf_logits(features, vertices) + ck.etf_loss(features, vertices, labels, teacher)
        expected = expected + loss_by_formula(exact, wide(vertices), labels, wide(teacher))
        assert_same_with_gradients(found, expected, features, exact)


@given(
    rows=st.sampled_from([1, 7, 18]),
    classes=st.sampled_from([1, 4, 16, 35, 70]),
    width=widths,
    dtype=dtypes,
    layout=st.tuples(*[layouts] * 3),
    masked=st.sampled_from(["no", "shared", "per sample"]),
    most_scores=st.sampled_from([0, triton.MOST_SCORES]),
)
def test_classify_takes_the_first_best_allowed_class(
    row_device, rows, classes, width, dtype, layout, masked, most_scores
):
    # Small whole numbers: the products are exact, and there are many ties.
    features, vertices = (torch.randint(-1, 2, (count, width)) for count in (rows, classes))
    mask = torch.rand((classes,) if masked == "shared" else (rows, classes)) < (
        2 if masked == "no" else 0.3
    )
    expected = [
        max(allowed.nonzero().flatten().tolist(), key=scores.__getitem__, default=-1)
        for scores, allowed in zip(
            (features @ vertices.T).tolist(), mask.expand(rows, classes), strict=True
        )
    ]
    tensors = features.to(row_device, dtype), vertices.to(row_device, dtype), mask.to(row_device)
    features, vertices, mask = map(laid_out, tensors, layout)
    with mock.patch.object(triton, "MOST_SCORES", most_scores):
        found = ck.etf_classify(features, vertices, mask=None if masked == "no" else mask)
    assert found.tolist() == expected


@pytest.mark.parametrize("most_scores", [0, triton.MOST_SCORES])
def test_the_first_of_equal_classes_far_apart_wins(row_device, monkeypatch, most_scores):
    monkeypatch.setattr(triton, "MOST_SCORES", most_scores)
    vertices = torch.zeros(600, 16, device=row_device)
    vertices[[270, 513, 526], 0] = 1
    features = torch.eye(16, device=row_device)[[0, 1] * 130]
    assert ck.etf_classify(features[: 2 if most_scores else None], vertices)[-2:].tolist() == [
        270,
        0,
    ]


@pytest.mark.parametrize("most", [100, 1000])
def test_classify_in_blocks_and_with_scores_that_are_not_finite(row_device, monkeypatch, most):
    monkeypatch.setattr(native, "_MOST_SCORES", most)
    monkeypatch.setattr(triton, "MOST_SCORES", most)
    features = torch.tensor([[1.0], [torch.nan], [-torch.inf], [1.0], [-1.0]], device=row_device)
    vertices = torch.arange(1.0, 41.0, device=row_device)[:, None]
    mask = torch.ones(5, 40, dtype=torch.bool, device=row_device)
    mask[:, :2], mask[3] = False, False
    assert ck.etf_classify(features, vertices, mask=mask).tolist() == [39, 2, 2, -1, 2]


def test_a_teacher_from_inference_mode_and_cosines_edited_in_place(row_device):
    features, vertices, labels, teacher = problem(row_device)
    exact = wide(features)
    with torch.inference_mode():
        inferred = teacher.clone()
    found = ck.etf_logits(features, vertices).div_(0.1) + ck.etf_loss(
        features, vertices, labels, inferred
    )
    expected = 10 * F.normalize(exact) @ wide(vertices).T
    expected = expected + loss_by_formula(exact, wide(vertices), labels, wide(teacher))
    assert_same_with_gradients(found, expected, features, exact)


def test_empty_input(row_device):
    features, vertices, labels, teacher = problem(row_device, rows=0)
    assert ck.etf_loss(features, vertices, labels, teacher).isnan()
    total = (
        ck.etf_loss(features, vertices, labels, reduction="sum")
        + ck.etf_logits(features, vertices).sum()
    )
    assert (total.item(), torch.autograd.grad(total, features)[0].shape) == (0, (0, 9))
    assert ck.etf_classify(features, vertices).shape == (0,)
    assert ck.etf_classify(vertices, features).tolist() == [-1] * 5


@pytest.mark.parametrize("label", [-1, 5, 2**40])
def test_a_label_out_of_range_raises_on_the_cpu_and_gives_nan_on_a_gpu(
    row_device, request, monkeypatch, label
):
    features, vertices, labels, teacher = problem(row_device)
    labels[2] = label
    if row_device.type == "cpu":
        with pytest.raises(ValueError, match="but there are 5 classes: count labels from 0"):
            ck.etf_loss(features, vertices, labels)
        if request.node.callspec.params["row_device"].startswith("cpu"):
            return  # the C++ kernel relies on that check; the others also serve GPUs
        monkeypatch.setattr(checks, "check_labels", lambda *_: None)
    losses = ck.etf_loss(features, vertices, labels, teacher, reduction="none")
    assert losses.isnan().tolist() == [False, False, True, False, False, False]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradcheck_to_the_second_order(reduction):
    features, vertices, labels, teacher = problem("cpu", dtype=torch.float64)
    inputs = features, wide(vertices)

    def loss(x, e):
        return ck.etf_loss(x, e, labels, teacher, align=2.0, distill=3.0, reduction=reduction)

    for function in (loss, ck.etf_logits):
        assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(function, inputs)


def test_opcheck(fused_row_device):
    features, vertices, labels, teacher = problem(fused_row_device)
    ops, grad = torch.ops.clkernels, torch.randn(6, 5, device=fused_row_device)
    weights = torch.tensor([2.0, 3.0])
    for op, arguments in [
        (ops.etf_loss, (features, vertices, labels, teacher, *weights, "mean", True)),
        (
            ops.etf_loss,
            (features, vertices.clone().requires_grad_(), labels, None, *weights, "none", False),
        ),
        (ops.etf_classify, (features, vertices, grad > 0)),
        (ops.etf_logits, (features, vertices)),
        (ops.etf_logits_backward, (grad, features.detach(), vertices)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_compiled_equals_eager_and_does_not_recompile_each_step(fused_row_device):
    def objective(features, vertices, labels, teacher, align):
        loss = ck.etf_loss(features, vertices, labels, teacher, align=align)
        return loss + ck.etf_logits(features, vertices).square().sum(), ck.etf_classify(
            features, vertices
        )

    compiled = torch.compile(objective, fullgraph=True)
    for index, rows in enumerate([32, 7, 32, 7, 11]):
        arguments = *problem(fused_row_device, rows), 0.5 + index
        with torch.compiler.set_stance("fail_on_recompile" if index > 2 else "default"):
            found, expected = compiled(*arguments), objective(*arguments)
        torch.testing.assert_close(found, expected)
        grads = (torch.autograd.grad(loss, arguments[0])[0] for loss, _ in (found, expected))
        assert relative_error(*grads) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vertices": torch.ones(5, 8)}, "vertices has width 8, but features has 9"),
        ({"features": torch.ones(9)}, "features must be a matrix"),
        ({"features": torch.ones(6, 9).long()}, "features is torch.int64"),
        ({"teacher": torch.ones(5, 9)}, r"teacher has shape \(5, 9\)"),
        ({"labels": torch.zeros(6)}, "labels is torch.float32"),
        ({"labels": torch.zeros(7).long()}, r"labels has shape \(7,\)"),
        ({"reduction": "max"}, "reduction must be one of"),
        ({"align": float("inf")}, "align must be finite"),
    ],
)
def test_bad_input_to_the_loss(change, message):
    arguments = dict(
        zip(("features", "vertices", "labels", "teacher"), problem("cpu"), strict=True)
    )
    with pytest.raises((ValueError, TypeError), match=message):
        ck.etf_loss(**arguments | change)


@pytest.mark.parametrize("mask", [torch.ones(5), torch.ones(6).bool(), torch.ones(1, 5).bool()])
def test_a_bad_mask(mask):
    with pytest.raises((ValueError, TypeError), match="mask"):
        ck.etf_classify(*problem("cpu")[:2], mask=mask)
