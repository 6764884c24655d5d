"""What the Triton backend launches, and how its own products round."""

from unittest import mock

import numpy as np
import pytest
import torch

import clkernels as ck
from clkernels.backends.triton import etf
from clkernels.ops.batch_norm import segment_batch_norm
from tests import stand_in
from tests.conftest import INTERPRETED, TRITON, on_each
from tests.helpers import relative_error
from tests.stand_in import kernels
from tools import check_triton_code

triton_device = on_each([*TRITON, *INTERPRETED])


@pytest.fixture
def launches(monkeypatch):
    """Forces Triton on the stand-in. The list gets each launch, with its grid."""
    found = []

    def note(launcher, *arguments, **constants):
        found.append(mock.call(launcher.kernel, *arguments, grid=launcher.grid, **constants))

    monkeypatch.setattr(kernels._Launcher, "__call__", note)
    with stand_in.gpu(), ck.use_backend("triton"):
        yield found


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def images(*shape):
    return randn(*shape).contiguous(memory_format=torch.channels_last)


def step(sizes):
    """Every op whose kernels depend on shapes, forward and backward."""
    rows = sum(sizes)
    inputs, features = images(rows, 32, 4, 4).requires_grad_(), randn(rows, 64, requires_grad=True)
    vertices, weight, keys = randn(7, 64), randn(7, 2, 64), randn(2, 6, 64, requires_grad=True)
    labels = torch.zeros(rows, dtype=torch.int64, device="cuda")
    outputs = [
        segment_batch_norm(inputs, sizes, relu=True),
        ck.etf_loss(features, vertices, labels),
        ck.etf_logits(features, vertices),
        ck.ova_loss(features, weight, labels),
        ck.prompt_mix(features.detach(), keys, randn(2, 6, 1, 8), attention=keys, frozen=3),
    ]
    sum(output.sum() for output in outputs).backward()
    ck.etf_classify(features, vertices, mask=randn(rows, 7) > 0)
    ck.accumulate_gradient_squares_(randn(32, 32, 3, 3), inputs, inputs, padding=1)


@pytest.mark.skipif(bool(INTERPRETED), reason="the interpreter compiles nothing")
def test_a_short_batch_or_a_first_step_needs_no_other_binary(launches):
    def binaries(sizes):
        launches.clear()
        step(sizes)
        return {(c.args[0].__name__, check_triton_code.binary_of(c)[0].hash()) for c in launches}

    usual = binaries([32, 32, 32])
    assert len(usual) == 13
    for sizes in ([7, 32, 32], [1, 32, 32], [16, 1], [32], [1]):
        assert binaries(sizes) == usual


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_scores_that_can_be_stored_are_torchs_product(launches, dtype):
    features, vertices = randn(64, 96, dtype=dtype), randn(100, 96, dtype=dtype)
    with mock.patch("torch.mm", wraps=torch.mm) as product:
        ck.etf_classify(features, vertices)
        ck.etf_logits(features, vertices)
        ck.project_keys(features, vertices)
    assert [call.args[0].dtype for call in product.call_args_list] == [dtype] * 3
    ck.ova_scores(features, vertices.view(50, 2, 96), [50])
    ck.prompt_mix(features, vertices.view(5, 20, 96), randn(5, 20, 1, 8))
    assert [call.kwargs["grid"] for call in launches] == [(64,)] * 3 + [(64 + 100,)]


def test_a_resnets_stem_fills_a_large_gpu(launches):
    operands = randn(64, 3, 3, 3), images(32, 3, 32, 32), images(32, 64, 32, 32)
    ck.accumulate_gradient_squares_(*operands, padding=1)
    assert [call.kwargs["grid"] for call in launches] == [(256,)]


@pytest.fixture
def tf32(monkeypatch, matmul_settings):
    """Allows TF32, and makes the interpreter drop an operand's last bits as a tensor core does."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def truncated(operand):
        bits = np.ascontiguousarray(operand.data).view(np.int32)
        return TensorHandle((bits & -(1 << 13)).view(np.float32), operand.dtype)

    def as_on_a_gpu(builder, left, right, *others):
        return exact(builder, truncated(left), truncated(right), *others)

    exact = InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", as_on_a_gpu)
    matmul_settings.fp32_precision = "tf32"


def test_tf32_rounds_and_so_shrinks_no_product(triton_device, tf32):
    inputs, grads = torch.rand(2, 2, 40, 32).to(triton_device)
    total = inputs.new_zeros(32, 32)
    ck.accumulate_gradient_squares_(total, inputs, grads)
    exact = (grads.double().mT @ inputs.double()).square().sum(0)
    assert 1e-6 < relative_error(total, exact) < 2e-4
    assert abs(float((total / exact).mean()) - 1) < 5e-5  # truncating gives 1.3e-3


def test_tf32_takes_the_nearest_value_and_keeps_nan(triton_device, tf32, monkeypatch):
    monkeypatch.setattr(etf, "MOST_SCORES", 0)
    vertices = torch.tensor([[1.0], [1 + 0.4 / 1024], [1 + 0.6 / 1024]], device=triton_device)
    assert ck.etf_classify(vertices[:1], vertices).tolist() == [2]
    vertices.view(torch.int32)[1] = 0x7FFFFFFF  # the NaN of a GPU, which a carry would make zero
    assert ck.etf_classify(vertices[:1], vertices).tolist() == [1]
