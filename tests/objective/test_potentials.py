import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from clkernels.objective import GaussianEntropy, NegativeEntropy, Potential, Quadratic, SquaredNorm
from tests.helpers import flat, relative_error, wide

ROOT = torch.randn(6, 6, generator=torch.Generator().manual_seed(0)).double()
NAMED = {
    "squared norm": SquaredNorm(),
    "entropy": NegativeEntropy(),
    "warm entropy": NegativeEntropy(2.0),
    "diagonal": Quadratic(ROOT[0].abs()),
    "matrix": Quadratic(ROOT @ ROOT.T),
    "gaussian": GaussianEntropy(),
}


def by_definition(named):
    """The same Φ without its closed forms, as a user would write it."""
    parts = {"value": lambda _, x: named.value(x), "from_logits": lambda _, x: named.from_logits(x)}
    return type("Plain", (Potential,), parts)()


def assert_same(found, expected, inputs):
    assert relative_error(found, expected) < 1e-9
    grads = (
        flat(torch.autograd.grad(x.sum(), inputs, retain_graph=True)) for x in (found, expected)
    )
    assert relative_error(*grads) < 1e-9


@given(name=st.sampled_from(list(NAMED)), rows=st.integers(1, 5), reverse=st.booleans())
def test_each_closed_form_is_the_bregman_definition(name, rows, reverse):
    named, inputs = NAMED[name], [wide(torch.randn(rows, 6)) for _ in range(2)]
    plain = by_definition(named)
    logits = [named.moments(*x.chunk(2, 1)) for x in inputs] if name == "gaussian" else inputs
    points = [named.from_logits(x) for x in logits]
    assert_same(named.divergence(*points), plain.divergence(*points), inputs)
    assert_same(*(each.loss(*logits, reverse=reverse) for each in (named, plain)), inputs)
    assert (named.divergence(*points) > 0).all()


def test_the_special_cases_are_what_their_papers_write():
    logits, other, labels = wide(torch.randn(4, 6)), wide(torch.randn(4, 6)), torch.arange(4)
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    distilled = F.kl_div((logits / 2).log_softmax(1), (other / 2).softmax(1), reduction="batchmean")
    for make in (lambda named: named, by_definition):
        kl, warm, squared = map(make, (NegativeEntropy(), NegativeEntropy(2), SquaredNorm()))
        assert_same(kl.loss(labels, logits), F.cross_entropy(logits, labels), logits)
        assert_same(squared.loss(other, logits), F.mse_loss(logits, other), logits)
        assert_same(warm.loss(other, logits), distilled, logits)
        projected = kl.loss(0 * other, logits, reverse=True)
        assert_same(projected, torch.tensor(6).double().log() - entropy, logits)
    halves = [*logits.chunk(2, 1), *other.chunk(2, 1)]
    new, old = (torch.distributions.Normal(halves[i], (halves[i + 1] / 2).exp()) for i in (0, 2))
    assert_same(
        GaussianEntropy.between(*halves), torch.distributions.kl_divergence(new, old).sum(1), logits
    )


def test_a_users_potential_works_without_gradients_and_compiled():
    plain, (p, q) = by_definition(SquaredNorm()), torch.randn(2, 3, 4)
    with torch.no_grad():
        assert relative_error(plain.loss(p, q), F.mse_loss(p, q)) < 1e-5
    compiled = torch.compile(plain.loss, fullgraph=True, backend="aot_eager")
    assert relative_error(compiled(p, q), F.mse_loss(p, q)) < 1e-5


def test_masked_and_extreme_logits_stay_finite():
    logits = torch.tensor([[0, 500, -torch.inf]], requires_grad=True)
    loss = NegativeEntropy().loss(torch.tensor([[500, 0, -torch.inf]]), logits)
    assert float(loss.detach()) == 500
    assert torch.autograd.grad(loss, logits)[0].tolist() == [[-1, 1, 0]]


def test_misuse_is_named():
    logits = torch.randn(2, 3)
    with pytest.raises(ValueError, match="not finite"):
        NegativeEntropy().loss(torch.arange(2), logits, reverse=True)
    with pytest.raises(ValueError, match=r"integer labels \(2,\) or logits \(2, 3\)"):
        SquaredNorm().loss(torch.ones(2), logits)
    with pytest.raises(ValueError, match="one number for each point"):
        type("Summed", (Potential,), {"value": lambda _, x: x.sum()})().loss(logits, logits)
    with pytest.raises(ValueError, match="fisher must be"):
        Quadratic(logits)
