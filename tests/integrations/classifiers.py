"""A small classifier with two tasks, for Lightning and Avalanche."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import flat
from tests.integrations.plain_loop import plain_loop


def problem():
    """The first task repeats one sample, so whichever is replayed is known."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
    first = torch.randn(2, 5)[:1].repeat(16, 1), torch.zeros(16, dtype=torch.long)
    return model, [first, (torch.randn(16, 5), torch.arange(16) % 3)]


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def by_hand(*, replay=True, tracker=None, **options):
    """The weights before and after both tasks, in steps of eight samples."""
    model, tasks = problem()
    start, plan = flat(model.parameters()), []
    for number, task in enumerate(tasks):
        batches = zip(*(part.split(8) for part in task), strict=True)
        plan.append(([(b, tasks[0] if number and replay else None) for b in batches], [task]))
    watch = None if tracker is None else tracker(model)
    return start, plain_loop(model, plan, cross_entropy, watch=watch, **options), watch
