import math

import pytest
import torch
import torch.nn.functional as F

import clkernels as ck
import cltrain
from clkernels.objective import NegativeEntropy, Potential, SquaredNorm
from cltrain.data import tasks
from cltrain.training.objective import Objective
from tests.cltrain.experiments import experiment, trained
from tests.helpers import flat, relative_error


def in_second_task(arrays, **options):
    """The run, its weights after the first task, and a step some way into the second."""
    run = experiment(arrays, **options)
    run.train_task(run.tasks[0])
    strategy, samples = run.stepper.strategy, run.tasks[1].train[::10]
    first = strategy.network.frozen_copy().model
    run.stepper.begin_task(run.tasks[1])
    for _ in range(3):
        run.stepper.step(samples.inputs, samples.labels)
    return run, first, Objective(strategy).draw(samples.inputs, samples.labels)


def test_ewc_is_its_formula(arrays):
    run, first, step = in_second_task(arrays, method="ewc", **{"method.strength": 50})
    old, model = run.tasks[0].train, run.stepper.strategy.model
    fisher = ck.curvature.diagonal_fisher(
        first.requires_grad_(), [(old.inputs / 255, old.labels)], kind="weighted"
    )
    parts = zip(fisher.values(), model.parameters(), first.parameters(), strict=True)
    penalty = 50 * sum((f * (now - then) ** 2).sum() for f, now, then in parts)
    expected = F.cross_entropy(model(step.stored.inputs / 255), step.stored.labels) + penalty
    grads = torch.autograd.grad(expected, list(model.parameters()))
    assert penalty > 0.01 * expected
    assert relative_error(run.stepper.backward(step).total, expected) < 1e-5
    assert relative_error(flat(param.grad for param in model.parameters()), flat(grads)) < 1e-5


def test_lwf_with_cpr_is_its_formula(arrays):
    run, first, step = in_second_task(arrays, method="lwf", add="cpr", **{"method.alpha": 30})
    strategy, inputs = run.stepper.strategy, step.stored.inputs / 255
    logits, old = strategy.model(inputs), first(inputs)[:, :2]
    expected = (
        F.cross_entropy(logits[:, :4], step.stored.labels)
        + 30
        * F.kl_div((logits[:, :2] / 2).log_softmax(1), (old / 2).softmax(1), reduction="batchmean")
        + 0.1 * (math.log(6) - torch.distributions.Categorical(logits=logits).entropy().mean())
    )
    assert relative_error(Objective(strategy).loss(step).total, expected) < 1e-5


def test_vcl_is_the_evidence_bound_on_a_drawn_network(arrays):
    run, first, step = in_second_task(arrays, method="vcl", lr=0.01)
    strategy, (batch,) = run.stepper.strategy, step.batches.values()
    Normal, spread = torch.distributions.Normal, (strategy.log_variance().double() / 2).exp()
    posterior = Normal(flat(strategy.model.parameters()), spread)
    prior = Normal(flat(first.parameters()), (strategy.prior[1].double() / 2).exp())
    drawn = (posterior.mean + spread * batch.noise).float()
    torch.nn.utils.vector_to_parameters(drawn, first.parameters())
    divergence = torch.distributions.kl_divergence(posterior, prior).sum()
    expected = F.cross_entropy(first(batch.inputs), batch.labels) + 0.1 * divergence / 80
    assert relative_error(Objective(strategy).loss(step).total, expected) < 1e-4
    assert strategy.prior[1].std() > 0  # the variances trained


@pytest.mark.parametrize(
    ("named", "terms"),
    [
        ({"method": "derpp"}, [(SquaredNorm(), "logits", 0.1), (NegativeEntropy(), "labels", 0.5)]),
        ({"method": "cpr"}, [(NegativeEntropy(), "uniform", 0.1, True)]),
    ],
)
def test_a_named_method_is_just_its_terms(arrays, named, terms):
    own = {"method": "unified", "terms": [cltrain.Term(*term) for term in terms]}
    assert torch.equal(*(flat(trained(arrays, **o)[0].model.parameters()) for o in (named, own)))


def test_a_users_potential_on_the_teacher_and_on_the_weights(arrays):
    class Square(Potential):
        def value(self, points):
            return points.square().sum(-1)

    terms = [cltrain.Term(Square(), "teacher", 2.0), cltrain.Term(Square(), "weights", 3.0)]
    run, first, step = in_second_task(arrays, method="unified", terms=terms)
    strategy, inputs = run.stepper.strategy, step.stored.inputs / 255
    logits, moved = (
        strategy.model(inputs),
        flat(strategy.model.parameters()) - flat(first.parameters()),
    )
    expected = (
        F.cross_entropy(logits, step.stored.labels)
        + 2 * (logits - first(inputs))[:, :2].square().sum(1).mean()
        + 3 * moved.square().sum()
    )
    assert relative_error(Objective(strategy).loss(step).total, expected) < 1e-3
    outcome = cltrain.run(dataset=arrays, terms=terms, tasks=2, epochs=1)
    assert outcome["terms"] == ["2 Square(teacher, output)", "3 Square(weights, output)"]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "ewc", "method_options": {"strength": 10}},
        {"method": "ewc", "method_options": {"strength": 1, "curvature": "kfac"}},
        {"method": "vcl", "method_options": {"kl_weight": 0.1}},
        {"method": "finetune", "optimizer": "natural", "natural_options": {"curvature": "ekfac"}},
        {"method": "er", "refresh": "kfac"},
    ],
    ids=str,
)
def test_each_forgets_less_than_fine_tuning_on_permuted_images(options):
    shared = {"scenario": "permuted", "tasks": 5, "epochs": 1, "test_per_class": 30}
    shared |= {"lr": 3e-3, "optimizer": "adam"} if options["method"] == "vcl" else {"lr": 0.1}
    ours, plain = (cltrain.run(**shared | own) for own in (options, {"method": "finetune"}))
    assert ours["summary"]["forgetting"] < plain["summary"]["forgetting"] - 2
    assert ours["summary"]["class_il"] > 35
    assert ours["accuracy"]["class_il"] == ours["accuracy"]["task_il"]


def test_the_results_list_the_coverage(arrays):
    outcome = cltrain.run(dataset=arrays, model="convnet", refresh="kfac", tasks=2, epochs=1)
    kinds = outcome["curvature"]["refresh"]
    assert (kinds["0.weight"], kinds["1.weight"][:9]) == ("kfac", "diagonal:")
    assert outcome["backends"]["kfac_ascent_"] in ("cpu", "cuda")


@pytest.mark.parametrize("scenario", ["permuted", "rotated"])
def test_a_task_has_one_change_for_training_and_test_and_the_seed_fixes_it(arrays, scenario):
    same = arrays | {"x_test": arrays["x_train"], "y_test": arrays["y_train"]}
    first, again, other = (
        experiment(same, scenario=scenario, seed=seed).tasks for seed in (0, 0, 1)
    )
    for task in reversed(first):
        assert torch.equal(task.train.inputs, task.test.inputs)
        assert torch.equal(task.train.inputs, again[task.index].train.inputs)
        assert task.classes == range(6)
    assert not torch.equal(first[0].test.inputs, first[1].test.inputs)
    assert not torch.equal(first[0].test.inputs, other[0].test.inputs)
    assert len(first[0].latest) == 1


def test_a_quarter_turn_is_exact():
    images = torch.randint(256, (2, 3, 6, 8), dtype=torch.uint8)
    assert torch.equal(
        tasks.rotated(math.pi / 2, images)[..., 1:7], images[..., 1:7].rot90(1, (2, 3))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scenario": "permuted", "method": "icarl"}, "icarl needs new classes in each task"),
        ({"scenario": "rotated", "add": "pronc"}, "pronc needs new classes"),
        ({"scenario": "rotated", "tasks": "3,3"}, "--tasks is one number"),
        ({"scenario": "permuted", "augment": True}, "would mix up"),
        ({"method": "unified"}, "takes cltrain.run"),
        ({"method": "er", "terms": [cltrain.Term(SquaredNorm(), "logits")]}, "and no other"),
        ({"terms": [SquaredNorm()]}, "list of cltrain.Term"),
        ({"natural_options": {"alpha": 1}}, "no effect without --optimizer natural"),
    ],
)
def test_what_cannot_work_is_named(arrays, options, message):
    with pytest.raises(cltrain.InputError, match=message):
        cltrain.run(dataset=arrays, **options)


def test_a_bad_term_is_named():
    with pytest.raises(cltrain.InputError, match="Did you mean 'logits'"):
        cltrain.Term(SquaredNorm(), "logit")
    with pytest.raises(cltrain.InputError, match="needs an instance"):
        cltrain.Term(SquaredNorm, "logits")
