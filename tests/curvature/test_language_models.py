import copy

import pytest
import torch
import torch.nn.functional as F

import clkernels as ck
from clkernels.curvature import diagonal
from tests.curvature.language_models import MODELS, gpt2, padded_batch, transformers
from tests.helpers import flat, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def sequence_losses(model, batches, shifted):
    """One sequence at a time, without its padding."""
    for batch in batches:
        for ids, mask, labels in zip(*batch.values(), strict=True):
            ids, labels = ids[mask.bool()][None], labels[None]
            if model.config.is_encoder_decoder:
                logits = model(input_ids=ids, labels=labels).logits[0]
            else:
                logits = model(input_ids=ids).logits[0]
                labels = labels[:, : len(logits)] if labels.dim() > 1 else labels
            logits, labels = (logits[:-1], labels[0, 1:]) if shifted else (logits, labels[0])
            yield F.cross_entropy(logits, labels, reduction="sum")


def by_definition(model, batches, shifted):
    model = copy.deepcopy(model).double().eval()
    params = [param for param in model.parameters() if param.requires_grad]
    losses = sequence_losses(model, batches, shifted)
    grads = [flat(torch.autograd.grad(loss, params, materialize_grads=True)) for loss in losses]
    return torch.stack(grads).square().mean(0).split([param.numel() for param in params])


@pytest.mark.parametrize("name", MODELS)
def test_the_fisher_is_that_of_a_float64_loop_and_takes_no_loop(monkeypatch, name):
    monkeypatch.delattr(diagonal, "_one_by_one")
    make, likelihood, labels = MODELS[name]
    # One batch is as long as it is large, and the last has no padding.
    model, batches = make(), [padded_batch(*shape, labels) for shape in ((5, 5), (3, 7), (1, 4))]
    given = [transformers.BatchEncoding(batch) for batch in batches]
    found = ck.curvature.diagonal_fisher(model, given, kind="empirical", likelihood=likelihood)
    expected = by_definition(model, batches, likelihood == "next-token")
    for (parameter, fisher), exact in zip(found.items(), expected, strict=True):
        # The gradient of a key's bias is 0 but for rounding.
        assert (fisher.flatten() - exact).norm() <= 1e-4 * exact.norm() + 1e-12, parameter


def test_kfac_covers_conv1d_and_ignores_padding():
    model, batch = gpt2(), padded_batch(4, 6)
    options = {"kind": "empirical", "likelihood": "next-token"}
    factors = ck.curvature.kfac_factors(model, [batch], **options)
    assert len(factors) == len(factors.transposed) == 8
    layer, seen, a, g = model.transformer.h[0].mlp.c_fc, [], 0, 0
    layer.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
    for loss in sequence_losses(model, [batch], True):
        inputs, output = seen.pop()
        inputs = F.pad(inputs[0, :-1], (0, 1), value=1)  # the last token predicts nothing
        delta = torch.autograd.grad(loss, output)[0][0]
        a, g = a + inputs.T @ inputs / len(inputs) / 4, g + delta.T @ delta / 4
    assert max(map(relative_error, factors["transformer.h.0.mlp.c_fc"], (a, g))) < 1e-5


def test_the_penalty_and_the_step_turn_a_weight_that_is_stored_transposed():
    model, batch = gpt2().requires_grad_(False), padded_batch(4, 6)
    layer = model.transformer.h[0].mlp.c_fc.requires_grad_()
    options = {"likelihood": "next-token", "fisher_kind": "empirical", "curvature": "kfac"}
    factors = ck.curvature.kfac_factors(model, [batch], kind="empirical", likelihood="next-token")
    ((a, g),) = factors.values()
    first, penalty = (ck.objective.WeightPenalty(model, **options) for _ in range(2))
    natural = ck.optim.NaturalGradient(layer.parameters(), model, 1.0, **options)
    first.update([batch]), natural.update_curvature([batch])
    penalty.load_state_dict(first.state_dict())

    def joined(weight, bias):
        return flat([torch.cat([weight.T, bias[:, None]], 1)])

    fisher, anchor = torch.kron(g, a).double(), joined(layer.weight, layer.bias)
    layer.weight.data += torch.randn(8, 32)
    penalty.add_to_grads_()
    before, gradient = joined(layer.weight, layer.bias), joined(layer.weight.grad, layer.bias.grad)
    assert relative_error(gradient, 2 * fisher @ (before - anchor)) < 1e-5
    natural.step()
    step = torch.linalg.solve(fisher + torch.eye(len(fisher)), gradient)
    assert relative_error(before - joined(layer.weight, layer.bias), step) < 1e-4


def test_the_tracker_takes_sequences_of_any_length():
    model, batches = gpt2(), [padded_batch(3, 5), padded_batch(4, 7)]
    tracker = ck.analysis.ForgettingTracker(model, likelihood="next-token", buffer_batches=1)
    tracker.end_task(batches, batches[:1])
    before, params = sum(sequence_losses(model, batches, True)) / 7, list(model.parameters())
    gradient, changes = torch.autograd.grad(before, params), [p * 0.01 for p in params]
    tracker.before_step()
    with torch.no_grad():
        torch._foreach_sub_(params, changes)
    tracker.after_step()
    tracker.end_task(batches, batches)
    report, after = tracker.report(), sum(sequence_losses(model, batches, True)) / 7
    assert report["empirical_forgetting"] == pytest.approx((after - before).item(), abs=1e-5)
    assert report["cga"] == pytest.approx(float(flat(gradient) @ flat(changes)), rel=1e-3)


def test_defaults_that_would_be_nonsense_are_refused_or_replaced():
    model, batches = gpt2(), [padded_batch(3, 5)]
    with pytest.raises(ValueError, match="likelihood='next-token'"):
        ck.curvature.diagonal_fisher(model, batches)
    penalty = ck.objective.WeightPenalty(model, likelihood="next-token")
    penalty.update(batches, generator=torch.Generator().manual_seed(1))
    sampled = ck.curvature.diagonal_fisher(
        model, batches, likelihood="next-token", generator=torch.Generator().manual_seed(1)
    )
    assert torch.equal(
        flat(penalty.state_dict()["curvature"]["fisher"].values()), flat(sampled.values())
    )
