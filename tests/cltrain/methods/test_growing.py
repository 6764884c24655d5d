"""DER-net and FOSTER against their formulas, and the later stages of a task."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import cltrain
from cltrain.methods.foster import class_weights
from tests.cltrain.experiments import experiment, learn
from tests.helpers import flat, relative_error

PAPERS = {"method.warm_start": False, "method.compression_weight": 1, "method.least_count": 1}


def state(model):
    return flat(model.state_dict().values())


def step_on_all_classes(run, task):
    samples = run.strategy.training_samples(task)[::5]
    assert samples.labels.unique().numel() == run.strategy.seen_classes
    run.strategy.context.whole.train()
    return run.stepper.objective.draw(samples.inputs, samples.labels, samples.queries)


def assert_is_the_loss(run, step, expected):
    found = run.stepper.objective.loss(step).total
    params = [param for param in run.stepper.parameters() if param.requires_grad]
    grads = (torch.autograd.grad(x, params, materialize_grads=True) for x in (found, expected))
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(*map(flat, grads)) < 1e-4


def soft_cross_entropy(logits, probabilities):
    return -(probabilities * (logits / 2).log_softmax(1)).sum(1).mean()


@pytest.mark.parametrize("augment", [False, True])
def test_dernets_loss_is_its_two_cross_entropies(arrays, augment):
    run = experiment(arrays, method="dernet", buffer_size=24, augment=augment)
    strategy, earlier = run.strategy, []
    for task in run.tasks[:2]:
        run.train_task(task)
        earlier.append(copy.deepcopy(strategy.model))
    head = copy.deepcopy(strategy.head)
    run.stepper.begin_task(run.tasks[2])
    assert torch.equal(strategy.head.weight[:4, :200], head.weight)
    assert torch.equal(strategy.head.bias[:4], head.bias)
    assert torch.equal(state(strategy.model[:-1]), state(earlier[1][:-1]))

    step = step_on_all_classes(run, run.tasks[2])
    parts = [model[:-1](step.inputs) for model in (*earlier, strategy.model)]
    labels, auxiliary = step.stored.labels, strategy.model[-1](parts[2])[:, 3:]
    expected = F.cross_entropy(strategy.head(torch.cat(parts, 1)), labels)
    expected += F.cross_entropy(auxiliary, torch.tensor([0, 0, 0, 0, 1, 2])[labels])
    assert_is_the_loss(run, step, expected)


def test_dernets_old_backbones_keep_their_bits_and_their_statistics(arrays):
    options = {"model": "convnet", "momentum": 0.9, "weight_decay": 0.01, "augment": True}
    run, ends = experiment(arrays, method="dernet", train_per_class=8, **options), []
    for task in run.tasks:
        run.train_task(task)
        ends.append(state(run.strategy.model))
    assert not torch.equal(ends[0], ends[1])
    for network, end in zip(run.strategy.frozen, ends[:2], strict=True):
        assert torch.equal(state(network.model), end)


def test_dernet_aligns_its_new_rows_or_refits_its_head_alone(arrays):
    ends = {}
    for kind in ("none", "align", "refit"):
        options = {"method.balancing": kind, "method.refit_steps": 200}
        run = experiment(arrays, method="dernet", buffer_size=8, **options)
        learn(run, 2)
        ends[kind] = run.strategy
    old, new = ends["none"].head.weight.split(2)
    aligned = torch.cat([old, new * old.norm(dim=1).mean() / new.norm(dim=1).mean()])
    assert relative_error(ends["align"].head.weight, aligned) < 1e-6
    assert torch.equal(state(ends["refit"].model), state(ends["none"].model))
    held = ends["refit"].memory.samples()
    losses = {
        kind: F.cross_entropy(next(own.outputs(held, 8)).logits, held.labels)
        for kind, own in ends.items()
    }
    assert losses["refit"] < losses["none"] / 2


@pytest.mark.parametrize("method", ["dernet", "foster"])
def test_without_augmentation_a_frozen_backbone_sees_each_sample_once(arrays, method):
    kind = type(experiment(arrays, method=method).strategy)
    passed = collections.Counter()

    class Counting(kind):
        def pass_frozen(self, inputs, copies):
            passed.update((own, row.numpy().tobytes()) for own in copies for row in inputs)
            return super().pass_frozen(inputs, copies)

    # With no memory, no sample serves in two tasks.
    run = experiment(arrays, method=Counting, epochs=3, buffer_size=0)
    run.train(None, progress=False)
    assert len(passed) >= 3 * 80
    assert set(passed.values()) == {1}


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.integers(1, 600), min_size=1, max_size=6), st.floats(0, 0.999))
def test_fosters_class_weights_are_their_formula(counts, beta):
    expected = torch.tensor([(1 - beta) / (1 - beta**count) for count in counts])
    found = class_weights(torch.tensor(counts), beta)
    assert relative_error(found, expected / expected.mean()) < 1e-6
    assert class_weights(torch.tensor(counts[:1] * 3), beta).tolist() == [1, 1, 1]


@pytest.mark.parametrize("as_paper", [True, False])
def test_fosters_two_stages_are_their_formulas(arrays, as_paper):
    run = experiment(arrays, method="foster", buffer_size=12, **PAPERS if as_paper else {})
    strategy, model, task = run.strategy, run.strategy.model, run.tasks[1]
    learn(run, 1)
    last = copy.deepcopy(model).requires_grad_(False)
    run.stepper.begin_task(task)
    step = step_on_all_classes(run, task)
    for _ in range(3):
        run.stepper.descend(step)

    def pair(second):
        return strategy.head(torch.cat([net[:-1](step.inputs) for net in (last, second)], 1))

    counts = torch.tensor([6, 6, 40, 40] if as_paper else [20, 20, 40, 40])
    weights, labels = class_weights(counts, 0.96), step.stored.labels
    expected = F.cross_entropy(pair(model) / weights, labels)
    expected += F.cross_entropy(model(step.inputs)[:, :4], labels)
    expected += soft_cross_entropy(pair(model)[:, :2], (last(step.inputs)[:, :2] / 2).softmax(1))
    assert_is_the_loss(run, step, expected)

    boosted = copy.deepcopy(model)
    run.stepper.begin_next_stage(task)
    assert torch.equal(state(model[:-1]), state((last if as_paper else boosted)[:-1]))
    if as_paper:
        assert torch.equal(model[-1].weight[:2], last[-1].weight[:2])
    else:
        twice = model[:-1](step.inputs).repeat(1, 2)
        assert relative_error(model(step.inputs)[:, :4], strategy.head(twice)) < 1e-5
    step = step_on_all_classes(run, task)
    taught = (pair(boosted).detach() / 2).softmax(1) * class_weights(counts, 0.97)
    expected = soft_cross_entropy(model(step.inputs)[:, :4], taught / taught.sum(1, keepdim=True))
    assert_is_the_loss(run, step, expected if as_paper else 4 * expected)


def test_foster_is_scored_by_one_backbone(arrays):
    run = experiment(arrays, method="foster")
    strategy, samples = run.strategy, run.tasks[0].test
    for task in run.tasks:
        run.train_task(task)
        assert not strategy.frozen
        expected = strategy.model(strategy.transform.plain(samples.inputs))
        found = next(strategy.outputs(samples, 100)).logits
        assert relative_error(found, expected[:, : strategy.seen_classes]) < 1e-6


def test_a_stage_has_its_own_epochs_rate_and_decay(arrays):
    steps = []

    class TwoStages(cltrain.Strategy):
        def later_stages(self):
            return [cltrain.Stage(self.freeze, epochs=3, lr=0.5, weight_decay=0)]

        def begin_task(self, task, optimizer):
            self.model.requires_grad_(True)
            (self.group,) = optimizer.param_groups

        def freeze(self, task, optimizer):
            self.model[:-1].requires_grad_(False)

        def record(self, step, logits):
            first = self.model[1].weight.grad is not None
            steps.append((self.context.stage, self.group["lr"], self.group["weight_decay"], first))

    options = {"lr": 0.1, "first_lr": 0.2, "weight_decay": 0.01, "batch_size": 80}
    run = experiment(arrays, method=TwoStages, **options)
    learn(run, 2)
    later = 3 * [(1, 0.5, 0, False)]
    assert steps == [(0, 0.2, 0.01, True), *later, (0, 0.1, 0.01, True), *later]
    assert run.strategy.context.stage == 0


@pytest.mark.parametrize("method", ["dernet", "foster"])
def test_a_model_without_a_linear_head_is_refused_before_training(arrays, method):
    model = nn.Sequential(nn.Conv2d(1, 6, 8), nn.Flatten())
    with pytest.raises(cltrain.InputError, match=r"must end in an nn\.Linear"):
        experiment(arrays, model, method=method)
