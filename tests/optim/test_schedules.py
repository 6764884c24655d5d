import pytest
import torch

from clkernels.optim import ConstantRate, ContinuousDecay, IntraTaskDecay


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("schedule", "divisors"),
    [
        (ConstantRate, [1, 1, 1, 1, 1, 1]),
        (IntraTaskDecay, [1, 2, 3, 1, 2, 3]),
        (ContinuousDecay, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_the_rates_of_two_tasks_also_through_a_state_dict(schedule, divisors):
    optimizer, rates = torch.optim.SGD([torch.ones(1)], lr=0.6), []
    scheduler = schedule(optimizer)
    for step in range(6):
        if step == 3:
            scheduler.next_task()
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
        state, own = scheduler.state_dict(), optimizer.state_dict()
        if step == 3:
            optimizer = torch.optim.SGD([torch.ones(1)], lr=9)
            scheduler = schedule(optimizer)
            optimizer.load_state_dict(own), scheduler.load_state_dict(state)
    assert rates == pytest.approx([0.6 / divisor for divisor in divisors])


def test_a_new_head_joins_the_schedule():
    optimizer = torch.optim.SGD([torch.ones(1)], lr=0.6)
    scheduler = ContinuousDecay(optimizer)
    optimizer.step(), scheduler.step()
    optimizer.add_param_group({"params": [torch.ones(1)]})
    scheduler.next_task()
    assert scheduler.get_last_lr() == [0.3, 0.3]
