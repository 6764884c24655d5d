import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from clkernels.ops import kfac_workspace
from tests.helpers import DTYPES, LAYOUTS, flat, laid_out, relative_error

WEIGHT_SHAPES = st.sampled_from([(3, 4), (3, 4), (1, 1), (2, 3, 2, 2), (5, 2, 3), (0, 2)])


def covariance(size, samples=7):
    rows = torch.randn(samples, size)
    return rows.T @ rows / samples


def dense_inverse(a, g, damping):
    return torch.linalg.inv(torch.kron(g, a).double() + damping * torch.eye(len(a) * len(g)))


def joined(weight, bias):
    columns = [weight.flatten(1), *([] if bias is None else [bias[:, None]])]
    return flat([torch.cat(columns, 1)])


@given(
    layers=st.lists(st.tuples(WEIGHT_SHAPES, st.booleans()), min_size=1, max_size=4),
    dtype=st.sampled_from(DTYPES),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
    widest_stacked=st.sampled_from([0, 128]),
)
def test_the_step_is_the_dense_inverse_times_the_gradient(
    device, monkeypatch, layers, dtype, layouts, widest_stacked
):
    monkeypatch.setitem(kfac_workspace._WIDEST_STACKED, device.type, widest_stacked)

    def draw(shape, layout):
        return laid_out(torch.randn(shape).to(device, dtype), layout)

    weights, grads = ([draw(shape, layout) for shape, _ in layers] for layout in layouts)
    biases, bias_grads = (
        [draw(s[:1], lay) if has else None for s, has in layers] for lay in layouts
    )
    pairs = [(covariance(torch.Size(s[1:]).numel() + has), covariance(s[0])) for s, has in layers]
    before = flat(map(joined, weights, biases))
    factors = [ck.kronecker_factor(a.to(device), g.to(device)) for a, g in pairs]
    options = {"lr": 5.0, "damping": 0.5, "temperature": 0.0}
    ck.kfac_ascent_(weights, grads, factors, biases=biases, bias_grads=bias_grads, **options)
    gradients = map(joined, grads, bias_grads)
    expected = flat(5 * dense_inverse(*p, 0.5) @ g for p, g in zip(pairs, gradients, strict=True))
    after = flat(map(joined, weights, biases))
    tolerance = 1e-5 * expected.norm() + torch.finfo(dtype).eps * after.norm()
    assert (after - before - expected).norm() <= tolerance


@pytest.mark.not_interpreted
def test_the_noise_has_the_dense_covariance(device):
    a, g, count = covariance(3, 2), covariance(2), 300
    factors = [ck.kronecker_factor(a.to(device), g.to(device))] * count
    grads, rng, draws = torch.ones(count, 2, 3, device=device), torch.tensor([5, 0]).to(device), []
    for _ in range(20):
        draws.append(weights := torch.zeros_like(grads))
        with torch.autocast(device.type, torch.bfloat16):
            ck.kfac_ascent_(
                [*weights], [*grads], factors, lr=0.5, damping=0.3, temperature=3, rng=rng
            )
    draws, inverse = torch.cat(draws).flatten(1).cpu(), dense_inverse(a, g, 0.3)
    assert relative_error(draws.T.cov(), 3 * inverse) < 0.06
    assert (draws.mean(0) - 0.5 * inverse.sum(1)).abs().max() < 0.12
    assert rng.tolist() == [5, 20]


def test_with_unit_factors_it_is_the_diagonal_op_noise_and_all(device):
    grads, scales = (
        [torch.rand(4, 5, device=device), torch.rand(2, 3, device=device)] for _ in "gs"
    )
    factors = [(*(torch.eye(n, device=device) for n in s.shape[::-1]), s) for s in scales]
    results = []
    for op, curvature in ((ck.kfac_ascent_, factors), (ck.fisher_ascent_, scales)):
        torch.manual_seed(1)
        results.append(weights := [torch.zeros_like(grad) for grad in grads])
        op(weights, grads, curvature, lr=1.0, damping=0.1)
    assert relative_error(*map(flat, results)) < 1e-6


def test_a_second_call_reuses_the_workspaces_also_after_inference_mode():
    weight, factors = torch.zeros(50, 60), [ck.kronecker_factor(covariance(60), covariance(50))]
    arguments, options = ([weight], [weight + 1], factors), {"lr": 1.0, "damping": 1.0}
    with ck.use_backend("cpu"):
        with torch.inference_mode():
            ck.kfac_ascent_(*arguments, **options)
        ck.kfac_ascent_(*arguments, **options)
        with torch.profiler.profile(profile_memory=True) as profile:
            ck.kfac_ascent_(*arguments, **options)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 1000


def test_small_steps_add_up_in_bf16(fused_device):
    weight, one = torch.ones(16, 16, device=fused_device).bfloat16(), torch.eye(16).to(fused_device)
    factors, grads = [ck.kronecker_factor(0 * one, one)], [torch.ones_like(weight)]
    for _ in range(1000):
        ck.kfac_ascent_([weight], grads, factors, lr=1e-4, damping=1.0, temperature=0.0)
    assert float(weight.float().mean()) == pytest.approx(1.1, abs=0.01)


def test_singular_factors_and_a_tiny_damping_stay_finite(device):
    a, g = covariance(100, 2), covariance(100, 2)
    a[7], a[:, 7] = 0, 0
    factor, weight = ck.kronecker_factor(a.to(device), g.to(device)), torch.zeros_like(a).to(device)
    ck.kfac_ascent_([weight], [weight + 1], [factor], lr=0.03, damping=1e-8)
    assert factor.scales.min() >= 0
    assert weight.isfinite().all()


def test_opcheck_compile_and_autograds_version_check(fused_device):
    weight, grad = torch.randn(2, 3, 4, device=fused_device).clone().unbind()
    weight, bias, rng = weight.clone(), grad[:, 0].clone(), torch.tensor([1, 0]).to(fused_device)
    factor = ck.kronecker_factor(covariance(5).to(fused_device), covariance(3).to(fused_device))
    lists = [weight], [grad], *([part] for part in factor), [bias], [grad[:, 1]], [0]
    scalars = torch.tensor(0.1), torch.tensor(1.0), torch.tensor(1.0)
    torch.library.opcheck(torch.ops.clkernels.kfac_ascent_.default, (*lists, *scalars, rng))

    def step(weight, bias, rng, lr):
        options = {"lr": lr, "damping": 1.0, "rng": rng}
        ck.kfac_ascent_(
            [weight], [grad], [factor], biases=[bias], bias_grads=[grad[:, 1]], **options
        )

    ours, twin = [weight, bias, rng], [weight.clone(), bias.clone(), rng.clone()]
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for number in range(4):
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            compiled(*twin, 0.1 + number)
        step(*ours, 0.1 + number)
    assert torch.equal(flat(ours), flat(twin))
    loss = bias.requires_grad_().square().sum()
    step(*ours, 0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"factors": [(torch.eye(4), torch.eye(3))]}, "what kronecker_factor"),
        ({"factors": []}, "has 0 tensors"),
        ({"biases": [torch.ones(3)], "bias_grads": [torch.ones(3)]}, "3 outputs and 5 inputs"),
        ({"biases": [torch.ones(4)], "bias_grads": [torch.ones(4)]}, r"biases\[0\] has shape"),
        ({"biases": [torch.ones(3)]}, "None in the same places"),
        ({"grads": [torch.ones(4, 3)]}, r"grads\[0\] has shape"),
        ({"params": [torch.ones(3)]}, r"must be \[out, in\]"),
        ({"params": [torch.ones(4).expand(3, 4)]}, "overlap"),
        ({"damping": 0.0}, "damping must be positive"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(change, message):
    weight, factor = torch.zeros(3, 4), ck.kronecker_factor(covariance(4), covariance(3))
    arguments = {"params": [weight], "grads": [weight + 1], "factors": [factor], "damping": 1.0}
    with pytest.raises((ValueError, TypeError), match=message):
        ck.kfac_ascent_(**arguments | change, lr=1.0)
    assert not weight.any()


def test_a_bad_factor_is_named():
    with pytest.raises(ValueError, match="g holds NaN"):
        ck.kronecker_factor(torch.eye(2), torch.eye(2) / 0)
    with pytest.raises(ValueError, match="a must be a square"):
        ck.kronecker_factor(torch.ones(2, 3), torch.eye(2))
