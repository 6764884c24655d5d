"""Against curvlinops, which the `bench` extra installs. Both must give the same numbers."""

import pytest
import torch
from torch import nn

import clkernels as ck
from bench import timing
from cltrain import models

curvlinops = pytest.importorskip("curvlinops", reason='needs pip install ".[bench]"')

CASES = {"mlp": ((1, 28, 28), 1024, 128), "resnet18": ((3, 32, 32), 32, 32)}
ROUNDS = {"mlp": 15, "resnet18": 3}
DAMPING = 1e-2


def assert_close(ours, theirs, tolerance):
    assert (ours - theirs).norm() <= tolerance * theirs.norm()


def problem(name, device):
    """The layers, and our estimate and theirs, each as a function."""
    shape, samples, batch_size = CASES[name]
    model = models.build(name, shape, 10).to(device, memory_format=torch.contiguous_format).eval()
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    # curvlinops has no curvature for norm layers, so neither side measures them.
    params = [param for layer in layers.values() for param in layer.parameters()]
    model.requires_grad_(False)
    for param in params:
        param.requires_grad_()
    inputs, labels = torch.randn(samples, *shape), torch.randint(10, (samples,))
    batches = list(
        zip(*(part.to(device).split(batch_size) for part in (inputs, labels)), strict=True)
    )

    def ours():
        return ck.curvature.kfac_factors(model, batches, kind="empirical")

    def theirs():
        options = {"fisher_type": "empirical", "separate_weight_and_bias": False}
        known = {"check_deterministic": False, "num_data": samples, "num_per_example_loss_terms": 1}
        operator = curvlinops.KFACLinearOperator(
            model, nn.CrossEntropyLoss(), params, batches, **options, **known
        )
        operator.compute_kronecker_factors()
        return operator

    return layers, ours, theirs


@pytest.mark.parametrize("name", CASES)
def test_estimate(compare, device, name):
    (_, samples, batch_size), (_, ours, theirs) = CASES[name], problem(name, device)
    factors, state = ours(), theirs().state_dict()
    for layer, (a, g) in factors.items():
        assert_close(a, state["input_covariances"][layer], 1e-5)
        assert_close(g, state["gradient_covariances"][layer], 1e-5)
    title = f"`kfac_factors`, {name}, {samples} samples in batches of {batch_size}"
    compare(title, {timing.OURS: ours, "curvlinops": theirs}, rounds=ROUNDS[name])


@pytest.mark.parametrize("name", CASES)
def test_inverse_product(compare, device, name):
    layers, ours, theirs = problem(name, device)
    factors, operator = ours(), theirs()
    params = [param for layer in layers.values() for param in layer.parameters()]
    # Exact damping is (G ⊗ A + λI)⁻¹, as ours. Both keep their decompositions between calls.
    inverse = curvlinops.KFACInverseLinearOperator(operator, DAMPING, use_exact_damping=True)
    decomposed = [ck.kronecker_factor(*factors[layer]) for layer in layers]
    grads, sums = ({p: draw(p) for p in params} for draw in (torch.randn_like, torch.zeros_like))
    weights, biases = ([getattr(m, role) for m in layers.values()] for role in ("weight", "bias"))

    def our_step():
        ck.kfac_ascent_(
            [sums[weight] for weight in weights],
            [grads[weight] for weight in weights],
            decomposed,
            biases=list(map(sums.get, biases)),
            bias_grads=list(map(grads.get, biases)),
            lr=1.0,
            damping=DAMPING,
            temperature=0.0,
        )

    def their_step():
        torch._foreach_add_(list(sums.values()), inverse @ list(grads.values()))

    our_step()
    for found, expected in zip(sums.values(), inverse @ list(grads.values()), strict=True):
        assert_close(found, expected, 1e-3)
    title = f"K-FAC's inverse product, added to the weights, {name}"
    compare(title, {timing.OURS: our_step, "curvlinops": their_step}, rounds=ROUNDS[name])
