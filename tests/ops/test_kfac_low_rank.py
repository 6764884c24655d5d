"""Low-rank factors and bf16 products, against the dense matrix that a factor stands for."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from tests.curvature.dense import truncated
from tests.helpers import DTYPES, LAYOUTS, flat, laid_out, relative_error
from tests.ops.test_kfac import WEIGHT_SHAPES, covariance, dense_inverse, joined


@given(
    layers=st.lists(st.tuples(WEIGHT_SHAPES, st.booleans()), min_size=1, max_size=3),
    rank=st.integers(1, 6),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(LAYOUTS),
    bf16=st.booleans(),
)
def test_the_step_is_the_dense_inverse_times_the_gradient(
    fused_device, layers, rank, dtype, layout, bf16
):
    def draw(shape):
        return laid_out(torch.randn(shape).to(fused_device, dtype), layout)

    weights, grads = ([draw(shape) for shape, _ in layers] for _ in range(2))
    biases, bias_grads = ([draw(s[:1]) if has else None for s, has in layers] for _ in range(2))
    pairs = [(covariance(torch.Size(s[1:]).numel() + has), covariance(s[0])) for s, has in layers]
    before = flat(map(joined, weights, biases))
    factors = [
        ck.kronecker_factor(a.to(fused_device), g.to(fused_device), rank=rank, bf16_products=bf16)
        for a, g in pairs
    ]
    options = {"lr": 5.0, "damping": 0.5, "temperature": 0.0, "bf16_products": bf16}
    ck.kfac_ascent_(weights, grads, factors, biases=biases, bias_grads=bias_grads, **options)
    expected = flat(
        5 * dense_inverse(truncated(a, rank), truncated(g, rank), 0.5) @ gradient
        for (a, g), gradient in zip(pairs, map(joined, grads, bias_grads), strict=True)
    )
    after = flat(map(joined, weights, biases))
    tolerance = (3e-2 if bf16 else 1e-5) * expected.norm() + torch.finfo(dtype).eps * after.norm()
    assert (after - before - expected).norm() <= tolerance


@pytest.mark.parametrize(("height", "width"), [(2, 4), (4, 2), (4, 3)])
def test_the_noise_has_the_dense_covariance_and_layers_are_independent(fused_device, height, width):
    a, g = (covariance(size, 3) + 0.1 * torch.eye(size) for size in (width, height))
    factor = ck.kronecker_factor(a.to(fused_device), g.to(fused_device), rank=2)
    draws = torch.zeros(40, 100, height, width, device=fused_device)
    rng = torch.tensor([5, 0]).to(fused_device)
    for weights in draws:
        grads = [*torch.zeros_like(weights)]
        ck.kfac_ascent_(
            [*weights], grads, [factor] * 100, lr=0.5, damping=0.3, temperature=3, rng=rng
        )
    root = torch.linalg.cholesky(3 * dense_inverse(truncated(a, 2), truncated(g, 2), 0.3))
    whitened = root.inverse() @ draws.view(4000, -1).cpu().double().T
    assert (whitened.cov() - torch.eye(height * width)).abs().max() < 0.07
    assert rng.tolist() == [5, 40]


@pytest.mark.parametrize("samples", [0, 5, 2000])
def test_a_wide_factor_is_not_decomposed_whole(monkeypatch, samples):
    rows = torch.randn(samples, 900) / torch.arange(1, 901) ** 0.5
    a, sizes, eigh = rows.T @ rows, [], torch.linalg.eigh
    expected, state = truncated(a, 12), torch.get_rng_state()
    monkeypatch.setattr(torch.linalg, "eigh", lambda m: sizes.append(len(m)) or eigh(m))
    vectors, _, (scales,) = ck.kronecker_factor(a, torch.ones(1, 1), rank=12)
    found = vectors * (scales[:-1] - scales[-1]) @ vectors.T + scales[-1] * torch.eye(900)
    assert relative_error(found, expected) < 1e-5
    assert relative_error(vectors.T @ vectors, torch.eye(12)) < 1e-6
    assert max(sizes) < 600
    assert torch.equal(torch.get_rng_state(), state)


def test_a_rank_that_no_factor_exceeds_changes_no_bit():
    a, g = covariance(5), covariance(3)
    assert torch.equal(flat(ck.kronecker_factor(a, g, rank=5)), flat(ck.kronecker_factor(a, g)))


def test_opcheck_and_a_gradient_that_is_another_layers_weight():
    factor = ck.kronecker_factor(covariance(4), covariance(3), rank=2)
    weights = [torch.randn(3, 4), torch.randn(3, 4)]
    lists = weights[:1], weights[1:], *([part] for part in factor), [], [], []
    scalars = torch.tensor(0.1), torch.tensor(1.0), torch.tensor(1.0), torch.tensor([1, 0])
    torch.library.opcheck(torch.ops.clkernels.kfac_ascent_.default, (*lists, *scalars, True))
    copies, options = [w.clone() for w in weights], {"lr": 1.0, "damping": 1.0, "temperature": 0.0}
    ck.kfac_ascent_(copies, weights[::-1], [factor] * 2, **options)
    ck.kfac_ascent_(weights, weights[::-1], [factor] * 2, **options)
    assert torch.equal(flat(weights), flat(copies))


def test_bad_ranks_and_scales_are_named():
    a, g, weight = covariance(4), covariance(3), torch.zeros(3, 4)
    for rank in (0, 2.5, True):
        with pytest.raises(ValueError, match="rank must be"):
            ck.kronecker_factor(a, g, rank=rank)
    factor = ck.kronecker_factor(a, g, rank=2)
    for scales, message in ((1 / factor.scales, "must be the least"), (a[:3], "has shapes")):
        with pytest.raises(ValueError, match=message):
            ck.kfac_ascent_([weight], [weight + 1], [(*factor[:2], scales)], lr=1.0, damping=1.0)
    assert not weight.any()
