import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import clkernels as ck
from clkernels.backends import triton
from clkernels.ops import dispatch
from clkernels.selfcheck import CASES
from tests import stand_in
from tests.conftest import INTERPRETED


@pytest.fixture
def plant(monkeypatch):
    def plant(op, change):
        kernels = dispatch.registered()[op]
        monkeypatch.setitem(kernels.by_backend, "cpu", change(kernels.by_backend["cpu"]))
        monkeypatch.setitem(vars(kernels), "_retired", {})
        monkeypatch.setitem(vars(kernels), "_defaults", {})

    return plant


def test_every_op_has_a_case_and_a_kernel_that_needs_no_nvcc():
    assert CASES.keys() == ck.explain_backends().keys()
    with stand_in.gpu(stand_in.WITHOUT_NVCC):
        assert {choice.backend for choice in ck.explain_backends("cuda").values()} == {"triton"}


def test_the_check_leaves_no_trace():
    state = torch.get_rng_state()
    with ck.record_backends() as used, torch.inference_mode():
        checks = ck.check_kernels("cpu")
    assert {check.verdict for check in checks} == {"passed"}
    assert (used, torch.equal(torch.get_rng_state(), state)) == ({}, True)


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_a_slightly_wrong_kernel_is_replaced_and_no_other(plant, factor):
    plant("multi_dot", lambda kernel: lambda *lists: factor * kernel(*lists))
    assert ck.check_kernels("cpu", ["multi_dot"], replace=False)[0].verdict == "failed"
    assert ck.explain_backends()["multi_dot"].backend == "cpu"
    for _ in range(2):  # a later run in the same process hears of it too
        with pytest.warns(ck.FallbackWarning, match="cpu kernel of multi_dot differs"):
            checks = ck.check_kernels("cpu", ["multi_dot", "multi_gram"])
        assert [check.verdict for check in checks] == ["failed", "passed"]
    assert ck.multi_dot([torch.ones(3)], [torch.ones(3)]) == 3
    assert "differs" in ck.explain_backends()["multi_dot"].reason


def test_an_unknown_op_or_dtype_is_named():
    with pytest.raises(ValueError, match=r"no kernel for dot, torch\.float64"):
        ck.check_kernels("cpu", ["dot"], [torch.float64])


def test_triton_without_a_c_compiler_falls_back_with_a_warning(monkeypatch):
    class Driver:
        @property
        def active(self):
            raise RuntimeError("Failed to find C compiler. Please specify via CC")

    missing = dispatch._missing
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(triton, "missing", triton.missing.__wrapped__)
    with (
        stand_in.gpu(),
        mock.patch.object(dispatch, "_missing", missing),
        mock.patch.dict(sys.modules, {"triton.runtime": SimpleNamespace(driver=Driver())}),
        pytest.warns(ck.FallbackWarning, match="Failed to find C compiler.*gcc"),
    ):
        assert ck.etf_classify(*torch.eye(3, device="cuda").expand(2, 3, 3)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("backend", INTERPRETED)
def test_every_triton_kernel_passes_the_check_of_a_run(backend):
    with stand_in.gpu(stand_in.WITHOUT_NVCC, interpreted=True):
        checks = ck.check_kernels("cuda", replace=False)
    assert {(c.backend, c.verdict) for c in checks} == {("cuda", "skipped"), ("triton", "passed")}
