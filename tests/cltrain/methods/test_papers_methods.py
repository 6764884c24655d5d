"""HiDe-Prompt, PASS, PRD, Co2L, CSReL and the original NCT, each against its formula."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import clkernels as ck
import cltrain
from cltrain.methods.hide import Centroids
from tests.cltrain.experiments import experiment, in_second_task, learn
from tests.helpers import flat, relative_error


def moved(run):
    """Takes the model away from its teacher."""
    for param in run.stepper.parameters():
        param.detach().add_(0.02 * torch.randn_like(param))
    return run.strategy


def test_under_its_own_route_an_old_tasks_features_never_change(arrays):
    run = experiment(arrays, method="hide", train_per_class=8)
    strategy, samples, features = run.strategy, run.tasks[0].test, []
    for task in run.tasks:
        run.train_task(task)
        strategy.pool.route = 0
        features.append(strategy.features(samples[:]))
        strategy.pool.route = None
    assert torch.equal(features[0], features[2])
    assert not torch.equal(*strategy.pool.prompts[:2])


def test_hide_mixes_its_prompt_and_contrasts_features_with_the_centroids(arrays):
    run, step = in_second_task(arrays, method="hide", train_per_class=8)
    strategy, (batch,) = run.strategy, step.batches.values()
    prompts = strategy.pool.prompts
    prompts.detach()[1].normal_()
    prefix = (0.99 * prompts[1] + 0.01 * prompts[0])[:, None].expand(-1, 8, -1, -1)
    features = strategy.model.backbone(batch.inputs, prefix)
    rows = torch.cat([strategy.prompted.means, features])
    contrast = -(rows @ rows.T / 0.8).log_softmax(1).diagonal().mean()
    expected = F.cross_entropy(strategy.model.head(features)[:, 2:4], batch.labels - 2)
    assert relative_error(run.stepper.objective.loss(step).total, expected + 0.1 * contrast) < 1e-4


def test_centroids_find_separate_clusters():
    rows = torch.randn(400, 3) * 0.1 + torch.tensor([[0.0], [5.0]]).repeat(200, 1)
    blank = Centroids(rows[:0], rows[:0], torch.zeros(0).long())
    found = blank.added(rows, torch.full((400,), 7), 2, torch.Generator().manual_seed(0))
    assert found.labels.tolist() == [7, 7]
    assert sorted(found.means.mean(1).tolist()) == pytest.approx([0, 5], abs=0.03)
    assert found.spreads.flatten().tolist() == pytest.approx([0.1] * 6, abs=0.02)


def test_pass_equals_one_head_of_four_outputs_for_each_class(arrays):
    run, step = in_second_task(arrays, method="pass")
    strategy, (batch,) = run.strategy, step.batches.values()
    total = run.stepper.objective.loss(step).total
    assert flat(torch.autograd.grad(total, run.stepper.parameters())).isfinite().all()
    head, turns = moved(run).network.head, strategy.turns
    weight = torch.cat([head.weight[:, None], turns.weight.view(6, 3, -1)], 1).flatten(0, 1)[:16]
    bias = torch.cat([head.bias[:, None], turns.bias.view(6, 3)], 1).flatten()[:16]
    inputs = torch.cat([(step.stored.inputs / 255).rot90(k, (2, 3)) for k in range(4)])
    labels = torch.cat([4 * step.stored.labels + k for k in range(4)])
    features, (drawn, classes) = strategy.model[:-1](inputs), batch.drawn
    expected = F.cross_entropy(F.linear(features, weight, bias) / 0.1, labels)
    expected += 10 * F.cross_entropy(F.linear(drawn, weight, bias) / 0.1, 4 * classes)
    expected += 10 * (features - strategy.context.teacher.model[:-1](inputs)).norm()
    assert relative_error(run.stepper.objective.loss(step).total, expected) < 1e-4
    first = run.tasks[0].train
    old = strategy.context.teacher(first.inputs / 255).features
    variance = np.mean([old[first.labels == c].var(0).mean().item() for c in (0, 1)])
    assert strategy.radius == pytest.approx(variance**0.5, rel=1e-4)


@pytest.mark.parametrize("over", ["classes", "samples"])
def test_prds_three_terms(arrays, over):
    run, step = in_second_task(arrays, method="prd", augment=True, **{"method.softmax_over": over})
    objective, (batch,) = run.stepper.objective, step.batches.values()
    assert not torch.equal(*batch.inputs.chunk(2))
    assert objective.loss(step._replace(terms=step.terms[1:])).total.abs() < 1e-6
    strategy = moved(run)
    features, prototypes = strategy.model[:-1](batch.inputs), F.normalize(strategy.model[-1].weight)
    embeddings = strategy.projector(features)
    expected = ck.objective.supervised_contrastive(embeddings, batch.labels) / 0.7
    expected += 2 * (1 - F.cosine_similarity(features.detach(), prototypes[batch.labels])).mean()
    old = batch.teacher.features @ F.normalize(strategy.context.teacher.head.weight[:2]).T
    axis = 1 if over == "classes" else 0
    q, p = old.softmax(axis), (features @ prototypes[:2].T).softmax(axis)
    expected += 4 * (q * (q / p).log()).sum(axis).mean()
    params = [*strategy.model[:-1].parameters(), strategy.model[-1].weight]
    grads = (flat(torch.autograd.grad(v, params)) for v in (objective.loss(step).total, expected))
    assert relative_error(*grads) < 1e-3


def test_in_co2l_old_samples_are_only_negatives(arrays):
    run, _ = in_second_task(arrays, method="co2l", buffer_size=8)
    strategy, objective = moved(run), run.stepper.objective
    for samples in (
        strategy.memory.samples(),
        strategy.memory.samples() + run.tasks[1].train[::10],
    ):
        step = objective.draw(samples.inputs, samples.labels)
        (batch,) = step.batches.values()
        z = strategy.projector(strategy.model[:-1](batch.inputs))
        taught = strategy.old_projector(batch.teacher.features)
        expected = ck.objective.relation_distillation(z, taught)
        if (anchors := batch.labels >= 2).any():
            loss = ck.objective.supervised_contrastive(
                z, batch.labels, temperature=0.5, anchors=anchors
            )
            expected += 0.5 / 0.07 * loss
        assert relative_error(objective.loss(step).total, expected) < 1e-5


def test_csrel_stores_no_wrong_label_and_shares_the_memory_by_size(arrays):
    clean = arrays["y_train"].copy()
    arrays["y_train"][:12] ^= 1
    options = {"method.rounds": 5, "method.steps": 7, "method.reference_epochs": 20}
    options |= {"method.reference_lr": 0.1, "tasks": (2, 4), "buffer_size": 30}
    run = experiment(
        arrays, nn.Sequential(nn.Flatten(), nn.Linear(64, 6)), method="csrel", **options
    )
    learn(run, 2)
    held = run.strategy.memory.samples()
    assert held.labels.bincount().tolist() == [5] * 6
    everything = torch.tensor(arrays["x_train"]).flatten(1).float()
    rows = torch.cdist(held.inputs.flatten(1).float(), everything).argmin(1)
    assert held.labels.tolist() == clean[rows].tolist()


ORIGINAL = {"method": "nct", "buffer_size": 12, "method.projector": 16, "lr": 0.003}
ORIGINAL |= {"method.distill_old_only": True, "method.distill_grows": True}


def test_the_original_nct_distils_old_samples_alone(arrays):
    run = experiment(arrays, **ORIGINAL, **{"method.backbone_rate": 0.25})
    learn(run, 2)
    assert [group["lr"] for group in run.stepper.optimizer.param_groups] == [0.003, 0.00075]
    run.stepper.begin_task(run.tasks[2])
    strategy, objective, new = moved(run), run.stepper.objective, run.tasks[2].train[::10]
    for samples in (new, new + strategy.memory.samples()):
        step = objective.draw(samples.inputs, samples.labels)
        (batch,) = step.batches.values()
        features = strategy.forward(batch).features
        assert features.shape[1] == 16
        align = (F.cosine_similarity(features, strategy.targets[batch.labels]) - 1).square() / 2
        held = ((F.cosine_similarity(features, batch.teacher.features) - 1).square() / 2)[
            len(new) :
        ]
        options = strategy.options
        expected = options.align * align.mean() + options.distill * 2**0.5 * held.sum() / 12
        assert relative_error(objective.loss(step).total, expected) < 1e-4


def test_a_run_with_a_projector_loads_and_predicts(arrays, tmp_path):
    results = cltrain.run(
        dataset=arrays, out=tmp_path, **ORIGINAL, **{"method.random_memory": True}
    )
    answers = np.array(cltrain.load(tmp_path).predict(arrays["x_test"]), dtype=int)
    assert 100 * np.mean(answers == arrays["y_test"]) == pytest.approx(
        results["summary"]["accuracy"]
    )
