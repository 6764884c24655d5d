"""MIR, SCR, CLS-ER and MagMax against their formulas."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import cltrain
from cltrain import InputError, Pick
from cltrain.methods.shared import mean_directions
from cltrain.strategy.resolving import resolve
from tests.cltrain.experiments import experiment, in_second_task, learn
from tests.helpers import flat, relative_error

SMALL = {"train_per_class": 12}


def pick_of(samples):
    return Pick(samples.inputs, None, samples.labels, samples.labels)


def gradient(model, samples):
    loss = F.cross_entropy(model(samples.inputs / 255), samples.labels)
    return flat(torch.autograd.grad(loss, model.parameters()))


def test_under_a_small_rate_mir_scores_a_candidate_by_its_gradients_alignment(arrays):
    run, step = in_second_task(arrays, method="mir", lr=1e-4, **SMALL)
    mir, held = run.strategy, run.strategy.memory.samples()
    each = torch.stack([gradient(mir.model, held[n : n + 1]) for n in range(len(held))])
    expected = -1e-4 * each @ gradient(mir.model, step.stored)
    assert relative_error(mir.harm(pick_of(step.stored), held.inputs, held.labels), expected) < 0.01


@pytest.mark.parametrize("heads", ["shared", "per-task"])
def test_mir_replays_what_a_trial_step_harms_most_and_takes_that_step_back(arrays, heads):
    options = {"model": "convnet", "lr": 0.05, "backbone_lr": 0.01, "method.candidates": 24}
    run, step = in_second_task(arrays, method="mir", heads=heads, **options | SMALL)
    mir, new, held = run.strategy, step.stored, run.strategy.memory.samples()
    twin, weights = copy.deepcopy(mir.model), flat(mir.model.parameters()).clone()

    def losses(samples):
        pairs = zip(samples.labels.split(1), twin(samples.inputs / 255).split(1), strict=True)
        return torch.stack([mir.label_loss.loss(*pair) for pair in pairs])

    groups = [{"params": twin[:-1].parameters(), "lr": 0.01}, {"params": twin[-1].parameters()}]
    old, statistics = losses(held).detach(), flat(twin.buffers()).clone()
    losses(new).mean().backward()
    torch.optim.SGD(groups, 0.05).step()
    expected = (losses(held) - old).topk(5).indices
    (chosen,) = mir.most_harmed(pick_of(new))
    assert chosen.rows.tolist() == expected.tolist()
    assert torch.equal(chosen.labels, held.labels[expected])
    assert torch.equal(flat(mir.model.parameters()), weights)
    # The running statistics have seen the candidates once, and nothing of the trial.
    torch.testing.assert_close(flat(mir.model.buffers()), statistics)
    assert all(module.training for module in mir.model.modules())
    parts = (mir.label_loss.loss(b.labels, mir.model(b.inputs)) for b in step.batches.values())
    assert relative_error(run.stepper.objective.loss(step).total, sum(parts)) < 1e-5


def test_mir_takes_a_stream_of_single_samples(arrays):
    layers = torch.nn.Linear(64, 9), torch.nn.BatchNorm1d(9), torch.nn.Linear(9, 6)
    model = torch.nn.Sequential(torch.nn.Flatten(), *layers)
    run = experiment(arrays, model, method="mir", batch_size=1, replay_size=2, train_per_class=4)
    learn(run, 1)
    assert run.stepper.steps == 8


def test_scrs_loss_is_contrastive_over_an_augmented_and_a_plain_view(arrays):
    run, step = in_second_task(arrays, method="scr", augment=True, **SMALL)
    scr, (batch,) = run.strategy, step.batches.values()
    augmented, plain = batch.inputs.chunk(2)
    assert torch.equal(plain[:8], step.stored.inputs / 255)
    assert not torch.equal(augmented, plain)
    assert torch.equal(*batch.labels.chunk(2))
    assert (batch.labels[8:13] < 2).all()
    unit = F.normalize(scr.projector(scr.model[:-1](batch.inputs)).double())
    losses = []
    for row, label in enumerate(batch.labels):
        others = torch.arange(26) != row
        shares = (unit[others] @ unit[row] / 0.1).log_softmax(0)
        losses.append(-shares[batch.labels[others] == label].mean())
    assert relative_error(run.stepper.objective.loss(step).total, torch.stack(losses).mean()) < 1e-5
    scr.projector[-1].weight.detach().zero_()
    assert run.stepper.objective.loss(step).total.item() == pytest.approx(math.log(2 * 13 - 1))


def test_scr_predicts_by_the_memorys_means_and_never_a_class_that_it_lacks(arrays):
    run = experiment(arrays, method="scr", buffer_size=3, **SMALL)
    learn(run, 3)
    scr, held = run.strategy, run.strategy.memory.samples()
    means = mean_directions(scr.model[:-1](held.inputs / 255), held.labels, 6)
    assert relative_error(scr.means, means) < 1e-5
    opposed = scr.network.from_features(-means.sum(0, keepdim=True))
    assert scr.predict(opposed, [range(6)])[0] in held.labels


def test_scrs_review_is_a_step_on_each_full_batch_of_the_memory(arrays):
    options = {"method": "scr", "buffer_size": 5, **SMALL}
    plain, reviewed = (experiment(arrays, **options, **{"method.review_lr": r}) for r in (0, 0.5))
    for run in (plain, reviewed):
        learn(run, 1)
    scr, held = plain.strategy, plain.strategy.memory.samples()
    batch = cltrain.Batch(held.inputs.repeat(2, 1, 1, 1) / 255, *[held.labels.repeat(2)] * 2)
    params = plain.stepper.parameters()
    loss = scr.contrast(batch, scr.forward(batch))
    expected = -0.5 * flat(torch.autograd.grad(loss, params, materialize_grads=True))
    assert relative_error(flat(reviewed.stepper.parameters()) - flat(params), expected) < 1e-3


def test_clsers_target_is_that_of_the_average_that_is_surer_of_the_label(arrays):
    options = {"method.consistency": 0.7, "method.stable_chance": 0.5, "replay_size": 20}
    run, _ = in_second_task(arrays, method="clser", **options | SMALL)
    clser, samples = run.strategy, run.tasks[1].train[:8]
    clser.stable.head.bias[0] += 1
    clser.plastic.head.bias[1] += 1
    step = run.stepper.objective.draw(samples.inputs, samples.labels)
    ((inputs, labels, *_),) = step.batches.values()
    stable, plastic = (average.model(inputs[8:]) for average in (clser.stable, clser.plastic))
    sure = [logits.softmax(1)[range(20), labels[8:]] for logits in (stable, plastic)]
    is_stable = sure[0] > sure[1]
    assert 0 < is_stable.sum() < 20
    logits, targets = clser.model(inputs), torch.where(is_stable[:, None], stable, plastic)
    expected = F.cross_entropy(logits, labels) + 0.7 * F.mse_loss(logits[8:], targets)
    assert relative_error(run.stepper.objective.loss(step).total, expected) < 1e-6
    (predicted,) = clser.outputs(samples, 8)
    assert torch.equal(predicted.logits, clser.stable.model(samples.inputs / 255))


def test_clsers_averages_follow_their_decay_and_their_chance(arrays):
    options = {"method.stable_decay": 1, "method.stable_chance": 1, "method.span": 1}
    options |= {"method.plastic_decay": 0.5, "method.plastic_chance": 0.25}
    run = experiment(arrays, method="clser", **options)
    clser, samples = run.strategy, run.tasks[0].train[::10]
    path, updates = [flat(clser.model.parameters()).detach()], 0
    run.stepper.begin_task(run.tasks[0])
    with run.stepper.training():
        for _ in range(100):
            before = flat(clser.plastic.model.parameters())
            run.stepper.step(samples.inputs, samples.labels)
            path.append(flat(clser.model.parameters()).detach())
            if not torch.equal(after := flat(clser.plastic.model.parameters()), before):
                updates += 1
                assert relative_error(after, (before + path[-1]) / 2) < 1e-6
    assert 12 < updates < 38
    assert relative_error(flat(clser.stable.model.parameters()), torch.stack(path).mean(0)) < 1e-5


@pytest.mark.parametrize("method", ["mir", "scr", "clser", "magmax"])
def test_with_no_option_a_method_keeps_a_short_runs_classes_apart(method):
    summary = cltrain.run(method=method, train_per_class=100, device="cpu")["summary"]
    assert summary["task_il"] > 85
    assert summary["class_il"] > 50


@pytest.mark.parametrize("old_only", [False, True])
def test_clsers_stable_average_gathers_statistics_of_its_own(arrays, old_only):
    run = experiment(arrays, method="clser", model="convnet", replay_old_only=old_only, **SMALL)
    learn(run, 1)
    norm, working = run.strategy.stable.model[1], run.strategy.model[1]
    assert (norm.num_batches_tracked, norm.training) == (run.stepper.steps, False)
    assert not torch.equal(norm.running_mean, working.running_mean)


@pytest.mark.parametrize("rule", ["magmax", "sum", "mean"])
def test_magmax_scores_the_merge_and_trains_from_unmerged_weights(arrays, rule):
    run = experiment(arrays, method="magmax", model="convnet", **SMALL, **{"method.rule": rule})
    method, starts, ends = run.strategy, [], []
    original, begin, end = copy.deepcopy(method.model), method.begin_task, method.end_task

    def weights():
        return flat(method.model[:-1].parameters()).detach()

    method.begin_task = lambda *given: (begin(*given), starts.append(weights()))
    method.end_task = lambda task: (ends.append(weights()), end(task))
    first = weights()
    run.train(None, progress=False)
    wanted = [first] * 3 if rule == "sum" else [first, *ends[:2]]
    assert torch.equal(torch.stack(starts), torch.stack(wanted))
    vectors = torch.stack(ends) - first
    largest = vectors.gather(0, vectors.abs().argmax(0, keepdim=True))[0]
    change = {"magmax": 0.5 * largest, "sum": 0.3 * vectors.sum(0), "mean": vectors.mean(0)}[rule]
    assert relative_error(weights() - first, change) < 1e-3
    samples = cltrain.Samples.joined([task.train for task in run.tasks])
    means = mean_directions(original.eval()[:-1](samples.inputs / 255), samples.labels, 6)
    assert relative_error(method.network.head.weight, means) < 1e-5
    assert torch.equal(flat(method.model.buffers()), flat(original.buffers()))


def test_magmax_trains_a_pretrained_model_gently_at_the_rate_that_lr_sets():
    for given, rate in (({}, 1e-5), ({"lr": 1e-4}, 1e-4)):
        config = resolve({"method": "magmax", "model": "facebook/dinov2-small"} | given).config
        assert (config.lr, config.backbone_lr) == (rate, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mir", "method.candidates": 4}, "at least --replay-size, 5"),
        ({"method": "scr", "buffer_size": 0}, "raise --buffer-size"),
        ({"method": "magmax", "freeze": True}, "takes no --freeze"),
    ],
)
def test_options_that_leave_nothing_of_the_method_are_refused(arrays, options, message):
    with pytest.raises(InputError, match=message):
        experiment(arrays, **options)
