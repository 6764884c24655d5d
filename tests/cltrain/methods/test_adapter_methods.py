"""APER and EASE against their formulas."""

import collections
import itertools

import pytest
import torch
import torch.nn.functional as F

import cltrain
from cltrain.methods import EASE
from tests.cltrain.experiments import experiment, in_second_task, learn
from tests.helpers import flat, relative_error

# At this rate a few steps make the tasks' features differ.
SMALL = {"train_per_class": 6, "test_per_class": 2, "lr": 0.03, "epochs": 2}


@torch.no_grad()
def features(strategy, adapters, samples):
    strategy.context.whole.eval()
    return strategy.model.backbone(strategy.transform.plain(samples.inputs), [adapters])[0]


def class_means(values, labels):
    return {c: values[labels == c].mean(0) for c in labels.unique().tolist()}


@torch.no_grad()
def scores(strategy, samples):
    return strategy.scores(next(strategy.outputs(samples, 100)))


@pytest.mark.parametrize("trains", [True, False])
def test_aper_scores_by_the_cosine_of_the_joined_features(arrays, trains):
    run = experiment(arrays, method="aper", **SMALL, **{"method.train_first": trains})
    strategy, adapters = run.strategy, run.strategy.model.adapters
    learn(run, 1)
    adapted = flat(adapters.parameters())
    for task in run.tasks[1:]:
        run.train_task(task)
    assert torch.equal(flat(adapters.parameters()), adapted)
    train, test = cltrain.Samples.joined([task.train for task in run.tasks]), run.tasks[0].test

    def expected(*sets):
        known, asked = (
            torch.cat([features(strategy, s, x) for s in sets], 1) for x in (train, test)
        )
        means = torch.stack([*class_means(known, train.labels).values()])
        return F.cosine_similarity(asked[:, None], means, 2)

    assert relative_error(scores(strategy, test), expected(None, adapters)) < 1e-5
    assert (relative_error(scores(strategy, test), expected(None)) < 1e-5) != trains


def test_eases_loss_is_over_the_tasks_classes_with_fresh_adapters(arrays):
    run, step = in_second_task(arrays, method="ease", **SMALL)
    model = run.strategy.model
    assert model.scale.item() == 1
    plain = model.backbone(step.inputs, [None])[0]
    cosines = F.cosine_similarity(plain[:, None], model.head.weight[2:4], 2)
    with torch.no_grad():
        model.scale.fill_(3)
    run.strategy.context.whole.train()
    expected = F.cross_entropy(3 * cosines, step.stored.labels - 2)
    assert run.stepper.objective.loss(step).total.item() == pytest.approx(expected.item(), rel=1e-5)


def test_eases_prototypes_and_scores_are_their_formulas(arrays):
    run = experiment(arrays, method="ease", **SMALL | {"tasks": (2, 3, 1)})
    learn(run, 3)
    strategy, owners, prototypes = run.strategy, [0, 0, 1, 1, 1, 2], {}
    for task in run.tasks:
        for i, adapters in enumerate(strategy.frozen[: task.index + 1]):
            means = class_means(features(strategy, adapters, task.train), task.train.labels)
            prototypes |= {(c, i): mean for c, mean in means.items()}
    for (c, i), j in itertools.product(enumerate(owners), range(3)):
        if j > i:
            later = [k for k in range(6) if owners[k] >= j]
            cosines = [F.cosine_similarity(prototypes[c, i], prototypes[k, i], 0) for k in later]
            mixed = torch.stack([prototypes[k, j] for k in later])
            prototypes[c, j] = torch.stack(cosines).softmax(0) @ mixed
    for (c, j), prototype in prototypes.items():
        assert relative_error(strategy.means[c, j], prototype) < 1e-5
    # The newest task has one class, so every other class gets that one's prototype.
    assert torch.equal(strategy.means[:, 2], strategy.means[5, 2].expand(6, -1))

    test = run.tasks[1].test
    each = [features(strategy, adapters, test) for adapters in strategy.frozen]
    assert relative_error(each[0], each[1]) > 0.01
    expected = torch.zeros(len(test), 6)
    for (c, j), prototype in prototypes.items():
        expected[:, c] += F.cosine_similarity(each[j], prototype) * (1 if j == owners[c] else 0.05)
    assert relative_error(scores(strategy, test), expected) < 1e-5


def test_each_set_of_adapters_sees_each_sample_once(arrays):
    passed = collections.Counter()

    class Counting(EASE):
        def pass_frozen(self, inputs, copies):
            passed.update((own, row.numpy().tobytes()) for own in copies for row in inputs)
            return super().pass_frozen(inputs, copies)

    experiment(arrays, method=Counting, **SMALL).train(None, progress=False)
    assert len(passed) == (1 + 2 + 3) * 12 + 3 * 12
    assert set(passed.values()) == {1}


@pytest.mark.parametrize("method", ["aper", "ease"])
def test_a_model_that_is_no_vit_is_refused(arrays, method):
    with pytest.raises(cltrain.InputError, match="Give a ViT as the --model"):
        cltrain.run(dataset=arrays, method=method, model="convnet", tasks=3)
