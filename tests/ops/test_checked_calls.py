"""`check_calls`, on the stand-in GPU with planted kernels, and on the real ones."""

import warnings
from unittest import mock

import pytest
import torch

import clkernels as ck
from clkernels.ops import dispatch
from clkernels.selfcheck import calls, cases
from tests import stand_in
from tests.conftest import INTERPRETED, TRITON, on_each

triton_device = on_each([*TRITON, *INTERPRETED])


@pytest.fixture
def plant(monkeypatch):
    """Makes `change(reference, *arguments)` an op's Triton kernel, on the stand-in."""

    def plant(op, change):
        backends = dispatch.registered()[op].by_backend
        kernel = mock.Mock(side_effect=lambda *given: change(backends["reference"], *given))
        monkeypatch.setitem(backends, "triton", kernel)
        return kernel

    with stand_in.gpu():
        yield plant


def randn(*shape):
    return torch.randn(shape, device="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_real_kernel_passes_and_gives_the_bits_of_an_unchecked_call(triton_device, dtype):
    def outputs(case):
        torch.manual_seed(0)
        return case(lambda *shape: torch.randn(shape).to(triton_device, dtype))

    def few_rows(draw):
        return [(draw(5, 200).requires_grad_(), draw(70, 200) / 14)]

    passed = set()
    with (
        mock.patch.object(cases, "_features", few_rows),
        mock.patch.object(calls, "_checked", set()),
    ):
        for case in dict.fromkeys(cases.CASES[op] for op in calls.WRITTEN):
            with ck.check_calls() as checks:
                found = outputs(case)
            passed |= {check.op for check in checks if check.verdict == "passed"}
            assert all(map(torch.equal, found, outputs(case)))
    assert passed == calls.WRITTEN.keys()


def test_each_kind_of_call_is_checked_once_but_not_in_a_capture(plant):
    kernel = plant("etf_logits", lambda reference, *given: reference(*given))
    features, vertices = randn(9, 32), randn(5, 32)
    with ck.check_calls() as checks:
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
            ck.etf_logits(features, vertices)
        assert not checks
        for given in (features, 2 * features, features[:3], features.half(), features):
            ck.etf_logits(given, vertices)
    ck.etf_logits(features[:2], vertices)
    assert [check.verdict for check in checks] == ["passed"] * 3
    assert kernel.call_count == 7 + 3


@pytest.mark.parametrize("factor", [1.01, torch.nan, None], ids=["wrong", "nan", "cannot start"])
def test_a_kernel_that_fails_at_one_width_writes_nothing(plant, factor):
    def change(reference, total, inputs, *others):
        reference(total, inputs * (factor if inputs.shape[1] == 64 else 1), *others)

    plant("accumulate_gradient_squares_", change)
    assert ck.check_kernels("cuda", ["accumulate_gradient_squares_"])[0].verdict == "passed"
    total, inputs, grads = randn(8, 64).zero_(), randn(3, 5, 64), randn(3, 5, 8)
    with ck.check_calls(), ck.use_backend("triton"), pytest.raises(ck.BackendError, match="shape"):
        ck.accumulate_gradient_squares_(total, inputs, grads)
    with ck.check_calls() as checks, pytest.warns(ck.FallbackWarning, match=r"\(8, 64, 1, 1\)"):
        ck.accumulate_gradient_squares_(total, inputs, grads)
    assert [check.verdict for check in checks] == ["failed"]
    assert torch.allclose(total, (grads.mT @ inputs).square().sum(0), rtol=1e-4, atol=1e-4)
    assert ck.explain_backends("cuda")["accumulate_gradient_squares_"].backend == "reference"


def test_results_that_cancel_or_overflow_raise_no_alarm(plant):
    plant("project_keys", lambda reference, x, q: reference(x.double(), q.double()).float())
    basis = torch.linalg.qr(randn(64, 8)).Q.T
    within, state = randn(20, 8) @ basis, torch.get_rng_state()
    with ck.check_calls() as checks, warnings.catch_warnings(action="error"):
        ck.project_keys(within, basis)
        ck.project_keys(within[:5] * torch.inf, basis)
    assert [check.verdict for check in checks] == ["passed"] * 2
    assert checks[0].error > 0.1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("rows", "verdict"), [(1, "passed"), (10, "failed")])
def test_a_few_winners_may_differ(plant, rows, verdict):
    def change(reference, *given):
        winners = reference(*given)
        winners[:rows] += 1
        return winners

    plant("etf_classify", change)
    with ck.check_calls() as checks, warnings.catch_warnings(action="ignore"):
        ck.etf_classify(randn(100, 32), randn(7, 32))
    assert checks[0].verdict == verdict


def test_a_check_without_memory_is_skipped(plant, monkeypatch):
    plant("etf_logits", lambda reference, *given: reference(*given))
    monkeypatch.setattr(calls, "error_of", mock.Mock(side_effect=torch.OutOfMemoryError))
    with ck.check_calls() as checks:
        assert ck.etf_logits(randn(3, 8), randn(2, 8)).shape == (3, 2)
    assert checks[0].verdict == "skipped"
    assert ck.explain_backends("cuda")["etf_logits"].backend == "triton"
