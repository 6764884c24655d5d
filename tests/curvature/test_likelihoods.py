"""Every form of batch, output and likelihood, against the definition of the Fisher."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import clkernels as ck
from clkernels.curvature import diagonal, diagonal_fisher
from tests.curvature.networks import Wired
from tests.helpers import flat, relative_error


def network(outputs):
    return nn.Sequential(nn.Linear(4, 5), nn.PReLU(), nn.Linear(5, outputs)).double()


def log_likelihood(likelihood, logits, labels):
    kept = labels != -100
    logits, labels = logits[kept], labels[kept]
    if likelihood == "gaussian":
        return torch.distributions.Normal(logits, 1).log_prob(labels).sum()
    if likelihood == "bernoulli":
        return -F.binary_cross_entropy_with_logits(logits, labels.double(), reduction="sum")
    return -F.cross_entropy(logits, labels, reduction="sum")


def by_definition(model, inputs, labels, likelihood, kind):
    """The exact kind sums over every sequence of labels that is possible."""
    squares = []
    for sample, label in zip(inputs, labels, strict=True):
        logits, total = model(sample), 0
        logits, label = (logits[:-1], label[1:]) if likelihood == "next-token" else (logits, label)
        if not (kept := label != -100).any():
            continue
        choices = [label[kept]]
        if kind == "exact":
            values = range(2 if likelihood == "bernoulli" else logits.shape[-1])
            choices = map(torch.tensor, itertools.product(values, repeat=int(kept.sum())))
        for choice in choices:
            log_p = log_likelihood(likelihood, logits, label.masked_scatter(kept, choice.to(label)))
            grads = torch.autograd.grad(log_p, list(model.parameters()), retain_graph=True)
            total += flat(grads).square() * (1 if kind == "empirical" else log_p.exp().item())
        squares.append(total)
    return torch.stack(squares).mean(0)


def problem(likelihood, count, tokens):
    by_output = likelihood in ("bernoulli", "gaussian")
    inputs = torch.randn(count, 4) if by_output else torch.randn(count, tokens, 4)
    labels = torch.randint(2, (count, tokens))
    labels = labels.double() + (0.3 if likelihood == "gaussian" else 0) if by_output else labels
    labels[1:][torch.rand(count - 1, tokens) < 0.4] = -100
    return network(tokens if by_output else 3), inputs.double(), labels


@given(
    likelihood=st.sampled_from(["categorical", "next-token", "bernoulli", "gaussian"]),
    kind=st.sampled_from(["empirical", "weighted", "exact"]),
    count=st.integers(1, 6),
    tokens=st.integers(2, 3),
    size=st.integers(1, 4),
)
def test_each_likelihood_and_kind_is_its_definition(likelihood, kind, count, tokens, size):
    kind = "empirical" if (likelihood, kind) == ("gaussian", "exact") else kind
    model, inputs, labels = problem(likelihood, count, tokens)
    batches = zip(inputs.split(size), labels.split(size), strict=True)
    found = flat(diagonal_fisher(model, batches, kind=kind, likelihood=likelihood).values())
    assert relative_error(found, by_definition(model, inputs, labels, likelihood, kind)) < 1e-9


@pytest.mark.parametrize("likelihood", ["next-token", "bernoulli", "gaussian"])
def test_sampled_labels_average_to_the_exact_fisher(likelihood):
    model, inputs, labels = problem(likelihood, 3, 3)
    model[1].requires_grad_(False)
    many = torch.cat(4000 * [inputs]), torch.cat(4000 * [labels])
    sampled = diagonal_fisher(model, [many], likelihood=likelihood)
    exact = diagonal_fisher(model, [(inputs, labels)], kind="exact", likelihood=likelihood)
    assert relative_error(flat(sampled.values()), flat(exact.values())) < 0.05


class TwoInputs(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.inner, self.wrap = network(3), wrap

    def forward(self, inputs, scale):
        return self.wrap(self.inner(inputs * scale))


def unpack(model, batch):
    return model(batch.rows, 1), batch.targets


FORMS = {
    "tuple": (lambda x, y: ((x, torch.ones(4)), y), lambda z: (z, None), None),
    "mapping": (lambda x, y: ({"inputs": x, "scale": 1}, y), lambda z: {"logits": z}, None),
    "labels key": (
        lambda x, y: {"inputs": x, "scale": torch.ones_like(x), "labels": y},
        lambda z: SimpleNamespace(logits=z),
        None,
    ),
    "squeezed": (lambda x, y: ((x, 1), y), torch.squeeze, None),
    "an object": (lambda x, y: SimpleNamespace(rows=x, targets=y), lambda z: z, unpack),
    "features first": (
        lambda x, y: [x.T, y.expand(4, -1)],
        lambda z: z,
        lambda model, batch: (model(batch[0].T, 1), batch[1][0]),
    ),
}


@pytest.mark.parametrize("sizes", [(4, 1, 3), (1, 2, 5)])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_batch_and_output(form, sizes):
    pack, wrap, forward = FORMS[form]
    model, inputs, labels = TwoInputs(wrap), torch.randn(8, 4).double(), torch.arange(8) % 3
    labels[6] = -100
    batches = list(map(pack, inputs.split(sizes), labels.split(sizes)))
    found = flat(diagonal_fisher(model, batches, kind="empirical", forward=forward).values())
    expected = by_definition(model.inner, inputs[:, None], labels[:, None], "", "empirical")
    assert relative_error(found, expected) < 1e-9
    plain = [(inputs[labels >= 0], labels[labels >= 0])]
    factors = ck.curvature.kfac_factors(model, batches, kind="empirical", forward=forward)
    for name, pair in ck.curvature.kfac_factors(model.inner, plain, kind="empirical").items():
        assert relative_error(flat(factors[f"inner.{name}"]), flat(pair)) < 1e-9


def test_a_model_that_needs_autocast_keeps_it_and_the_closed_forms(monkeypatch):
    monkeypatch.delattr(diagonal, "_one_by_one")

    def body(model, inputs):
        with torch.autocast("cpu", torch.bfloat16, enabled=model.mixed):
            return model.a(inputs).tanh()

    model, batch = Wired(body, a=nn.Linear(4, 8), mixed=False), (torch.randn(9, 4), None)
    model(batch[0])
    expected = flat(diagonal_fisher(model, [batch], kind="exact").values())
    model.mixed = True
    with torch.autocast("cpu", torch.bfloat16):
        found = flat(diagonal_fisher(model, [batch], kind="exact").values())
    assert relative_error(found, expected) < 0.02
    with pytest.raises(RuntimeError, match="make this call under autocast"):
        diagonal_fisher(model, [batch])


X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0)).double()


@pytest.mark.parametrize(
    ("outputs", "batch", "options", "message"),
    [
        (1, (X, None), {}, "one output.*bernoulli"),
        (2, (X, torch.ones(3, 2)), {}, "multi-label"),
        (2, (X, None), {"likelihood": "poisson"}, "unknown likelihood"),
        (2, (X, None), {"likelihood": "next-token"}, r"needs logits \[B, T, C\]"),
        (2, (X, torch.ones(3)), {"likelihood": "bernoulli"}, "a label for each output"),
        (1, (X, X[:, 0] + 5), {"likelihood": "bernoulli", "kind": "empirical"}, "between 0 and 1"),
        (2, (X[None], torch.zeros(1, 2).long()), {}, "classes must come last"),
        (2, {"input": X}, {}, "needs the key 'labels'"),
        (2, (X, torch.full((3,), -100)), {}, "no sample is left"),
        (2, X, {"forward": lambda model, batch: model(batch)}, "must return the pair"),
        (
            9,
            (X.repeat(1, 30, 1), torch.zeros(1, 90).long()),
            {"kind": "weighted"},
            "whole sequence",
        ),
    ],
)
def test_what_has_no_right_answer_is_refused_with_a_remedy(outputs, batch, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        diagonal_fisher(network(outputs), [batch], **options)
