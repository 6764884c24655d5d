import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import clkernels as ck
from clkernels.analysis import ForgettingTracker
from tests.helpers import flat

OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.05),
    "momentum": lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
    "adam": lambda model: torch.optim.Adam(model.parameters(), 0.05),
}


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_on_a_quadratic_what_the_alignment_misses_is_the_second_order_term(kind, every):
    model = nn.Linear(4, 1, bias=False).double()
    tasks = [(torch.randn(30, 4).double(), torch.randn(30, 1).double()) for _ in range(3)]
    tracker = ForgettingTracker(
        model, lambda x, y, _: 0.5 * F.mse_loss(model(x), y), every=every, buffer_batches=1
    )
    tracker.watch(optimizer := OPTIMIZERS[kind](model))
    moves = []
    for inputs, targets in tasks:
        visited = [flat([model.weight]).clone()]
        for rows in torch.randperm(30).split(4):
            optimizer.zero_grad()
            F.mse_loss(model(inputs[rows]), targets[rows]).backward()
            optimizer.step()
            visited.append(flat([model.weight]).clone())
        moves.append(torch.stack([*visited[::every], visited[-1]]).diff(dim=0))
        tracker.end_task(
            iter([(inputs[:7], targets[:7]), (inputs[7:], targets[7:])]), [(inputs, -targets)]
        )
    own = tracker.report()["per_task"]
    for task in range(2):
        second_order = 0.5 * (torch.cat(moves[task + 1 :]) @ tasks[task][0].T).square().sum() / 30
        assert own["empirical_forgetting"][task] + own["cga"][task] == pytest.approx(
            float(second_order), rel=1e-9
        )


class Jittered(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 1e-6 * (random.random() + np.random.rand()), label


def train(tracked, refresh):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
    optimizer, tracker, losses = OPTIMIZERS["momentum"](model), ForgettingTracker(model), []
    optimizer = ck.optim.Refresh(optimizer, model) if refresh else optimizer
    shared, history = torch.Generator().manual_seed(0) if refresh else None, torch.zeros(4)
    model[3].bias.register_hook(lambda grad: history.lerp_(grad, 0.5).clone())
    if tracked:
        tracker.watch(optimizer)
    tasks = [
        [Jittered(torch.randn(n, 5), torch.randint(4, (n,))) for n in (40, 9)] for _ in range(3)
    ]
    for sets in tasks:
        loaders = [DataLoader(own, 8, shuffle=True, generator=shared) for own in sets]
        for batch in loaders[0]:

            def closure(batch=batch):
                optimizer.zero_grad()
                F.cross_entropy(model(batch[0]), batch[1]).backward()

            optimizer.step(closure)
        if tracked:
            tracker.end_task(*loaders)
            tracker.report()
        assert model.training
        with torch.no_grad():
            model.eval()
            losses.append(
                [
                    [float(F.cross_entropy(model(s.tensors[0]), s.tensors[1])) for s in t]
                    for t in tasks
                ]
            )
            model.train()
    state = flat([*model.state_dict().values(), *(param.grad for param in model.parameters())])
    return state, torch.tensor(losses), tracker.report()


@pytest.mark.parametrize("refresh", [False, True])
def test_measuring_changes_no_bit_of_the_training(refresh):
    (plain, *_), (tracked, _, report) = train(False, refresh), train(True, refresh)
    assert torch.equal(plain, tracked)
    assert all(report["per_task"]["cga"])


def test_each_measure_is_its_definition():
    _, losses, report = train(True, refresh=False)
    (first_train, first_test), (last_train, last_test) = losses.diagonal()[:, :2], losses[-1, :2].T
    expected = {
        "igg": first_train - first_test,
        "cgg": last_test - last_train,
        "empirical_forgetting": last_train - first_train,
        "expected_forgetting": last_test - first_test,
    }
    for name, values in expected.items():
        assert report["per_task"][name] == pytest.approx(values.tolist(), abs=1e-4)
        assert report[name] == pytest.approx(float(values.mean()), abs=1e-4)
        assert report["absolute"][name] == pytest.approx(float(values.abs().mean()), abs=1e-4)


def test_the_buffer_is_a_random_part_of_a_sorted_task_and_its_batches_take_turns():
    model, seen = nn.Linear(1, 1), []
    tracker = ForgettingTracker(
        model, lambda x, y, _: seen.append(y) or model(x).mean(), buffer_batch_size=50
    )
    batches = list(zip(torch.ones(2000, 1).split(64), torch.arange(2000).split(64), strict=True))
    tracker.end_task(batches, batches)
    seen.clear()
    for _ in range(5):
        tracker.before_step(), tracker.after_step()
    assert len(torch.cat(seen).unique()) == 200
    assert torch.equal(seen[0], seen[4])
    assert 850 < torch.cat(seen).float().mean() < 1150


def test_one_task_is_undefined_and_misuse_is_named():
    model = nn.Linear(2, 2)
    tracker, batches = ForgettingTracker(model, every=5), [(torch.ones(2, 2), torch.arange(2))]
    tracker.end_task(batches, batches)
    assert tracker.report()["igg"] is tracker.report()["absolute"]["cga"] is None
    with pytest.raises(ValueError, match="task 1 yielded no samples"):
        tracker.end_task([], batches)
    tracker.before_step(), ck.nn.grow_linear(model, 3)
    with pytest.raises(RuntimeError, match="grew within a task"):
        tracker.end_task(batches, batches)
    with pytest.raises(ValueError, match="every must be"):
        ForgettingTracker(model, every=0)
