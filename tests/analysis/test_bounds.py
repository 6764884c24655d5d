import pytest
import torch
import torch.nn.functional as F

import clkernels as ck
from clkernels.optim import ConstantRate, ContinuousDecay, IntraTaskDecay

SAMPLES, WIDTH, STEPS = 40, 4, 25
# Of the logistic loss on unit vectors.
CONSTANTS = {"lipschitz": 1.0, "smoothness": 0.25}


def signed_inputs(count):
    """y·x, which is all that the loss reads."""
    inputs = F.normalize(torch.randn(count, WIDTH, dtype=torch.float64) + 0.5)
    return inputs * torch.randn(count, 1).add(0.5).sign()


def loss(weights, samples):
    return F.softplus(-(weights * samples).sum(-1))


@pytest.mark.parametrize("schedule", [ConstantRate, IntraTaskDecay, ContinuousDecay])
@pytest.mark.parametrize("changed", [0, 1, 2])
def test_the_gap_bound_holds_for_coupled_runs_averaged_over_the_position(schedule, changed):
    """Run 0 is the original. In run j + 1, sample j of one task is another."""
    weights = torch.zeros(SAMPLES + 1, WIDTH, dtype=torch.float64, requires_grad=True)
    optimizer, rates, differences = torch.optim.SGD([weights], lr=0.2), [], []
    scheduler, probes = schedule(optimizer), signed_inputs(200)
    for task in range(3):
        data = signed_inputs(SAMPLES).repeat(SAMPLES + 1, 1, 1)
        if task == changed:
            data[1:].diagonal().neg_()
        for index in torch.randint(SAMPLES, (STEPS,)):
            rates += [optimizer.param_groups[0]["lr"]] if task == changed else []
            optimizer.zero_grad()
            loss(weights, data[:, index]).sum().backward()
            optimizer.step(), scheduler.step()
        scheduler.next_task()
        losses = loss(weights.detach()[:, None], probes)
        differences.append(float((losses[1:] - losses[0]).abs().amax(1).mean()))
    bound = ck.analysis.gap_bound(rates, SAMPLES, **CONSTANTS)
    assert all(bound / 10 < difference <= bound for difference in differences[changed:])


def test_the_forgetting_bound_holds_and_is_nearer_than_its_first_term():
    model, tasks = (
        torch.nn.Linear(WIDTH, 1, bias=False).double(),
        [signed_inputs(SAMPLES), -signed_inputs(SAMPLES)],
    )
    tracker = ck.analysis.ForgettingTracker(model, lambda x, *_: loss(model.weight, x).mean())
    tracker.watch(optimizer := torch.optim.SGD(model.parameters(), lr=0.5))
    for data in tasks:
        for sample in data:
            optimizer.zero_grad()
            loss(model.weight, sample).sum().backward()
            optimizer.step()
        tracker.end_task(*[[(data, data)]] * 2)
    report = tracker.report()
    bound = ck.analysis.forgetting_bound(report["cga"], [0.5] * SAMPLES, **CONSTANTS)
    assert -report["cga"] < report["empirical_forgetting"] <= bound
    assert bound == pytest.approx(1.25 - report["cga"])


def test_a_rate_past_the_assumption_is_refused():
    with pytest.raises(ValueError, match="up to 2/smoothness = 8"):
        ck.analysis.gap_bound([9.0], 10, **CONSTANTS)
    with pytest.raises(ValueError, match="each rate must be"):
        ck.analysis.forgetting_bound(0.0, [-1.0], **CONSTANTS)
