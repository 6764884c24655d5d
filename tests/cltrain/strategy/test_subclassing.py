"""What a subclass adds to a built-in method takes effect or is refused. It is never dropped."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cltrain
from cltrain import InputError, LossTerm
from tests.cltrain.experiments import FROZEN, METHODS, experiment, trained
from tests.cltrain.own_methods import Mixed
from tests.helpers import flat, relative_error


def with_term(parent, source):
    class Extended(parent):
        weight = 0.3
        stores = parent.stores or (source == "memory" and not parent.fills_memory)

        def terms(self):
            drawn = self.memory.labels if source == "memory" else getattr(cltrain, source)
            return [*super().terms(), LossTerm(self.added, drawn)]

        def added(self, batch, outputs):
            self.batch = batch
            return self.weight * penalty(batch, outputs)

    return Extended


def penalty(batch, outputs):
    return F.cross_entropy(outputs.logits, batch.labels) + outputs.features.square().mean()


@pytest.mark.parametrize("source", ["new_samples", "all_samples", "memory"])
@pytest.mark.parametrize("method", METHODS)
def test_an_added_term_changes_the_gradient_as_its_formula_says(arrays, method, source):
    options = {
        "train_per_class": 8,
        "buffer_size": 12,
        "method": with_term(METHODS[method], source),
    }
    run = experiment(arrays, **options)
    stepper, strategy, (first, second, _) = run.stepper, run.strategy, run.tasks
    if method in FROZEN:
        with pytest.raises(InputError, match="freezes the network, so it cannot honour a term"):
            run.train(None, progress=False)
        return
    run.train_task(first)
    stepper.begin_task(second)
    strategy.model.eval()  # Dropout would differ between the passes.
    strategy.batch, samples = None, second.train[:8]
    step = stepper.objective.draw(samples.inputs, samples.labels)
    params = [param for param in stepper.parameters() if param.requires_grad]

    def gradient(loss):
        return flat(torch.autograd.grad(loss, params, materialize_grads=True))

    whole = gradient(stepper.objective.loss(step).total)
    strategy.weight, batch = 0, strategy.batch
    added = whole - gradient(stepper.objective.loss(step).total)
    assert relative_error(added, gradient(0.3 * penalty(batch, strategy.forward(batch)))) < 1e-3
    old = batch.labels < strategy.past_classes
    replays_old = old.all() or method == "gdumb"  # Its memory takes the new samples first.
    assert {"new_samples": not old.any(), "memory": replays_old, "all_samples": len(old) >= 8}[
        source
    ]


@pytest.mark.parametrize("method", ["vcl", "l2p"])
def test_a_replay_term_is_in_every_step_but_the_first(arrays, method):
    calls = []

    class Replaying(METHODS[method]):
        stores = True

        def terms(self):
            return [*super().terms(), LossTerm(self.replayed, self.memory.labels)]

        def replayed(self, batch, outputs):
            calls.append(len(batch.labels))
            return F.cross_entropy(outputs.logits, batch.labels)

    trained(arrays, method=Replaying, train_per_class=8)
    assert calls == [5] * (6 * 8 // 8 - 1)


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.body, self.head, self.factor = nn.Linear(64, 8), nn.Linear(8, 6), factor

    def forward(self, inputs):
        return self.factor * self.head(self.body(inputs.flatten(1)).relu())


@pytest.mark.parametrize(
    "options",
    [{"method": name} for name in ("der", "er", "lwf", "ewc", "agem", "icarl", "vcl")]
    + [{"method": "derpp", "refresh": "diagonal", "refresh_options": {"temperature": 0}}],
    ids=lambda options: options["method"],
)
def test_an_overridden_forward_is_used_in_every_pass(arrays, options):
    class Doubled(METHODS[options["method"]]):
        def forward(self, batch):
            outputs = super().forward(batch)
            return outputs._replace(logits=2 * outputs.logits)

    def change(method, factor):
        torch.manual_seed(0)
        start = flat((model := Scaled(factor)).parameters()).clone()
        small = {"tasks": 2, "epochs": 1, "train_per_class": 16, "batch_size": 8, "device": "cpu"}
        cltrain.run(model=model, dataset=arrays, **small | options | {"method": method})
        return flat(model.parameters()) - start

    assert relative_error(change(Doubled, 1), change(options["method"], 2)) < 1e-4


def test_a_main_term_on_all_samples_covers_new_and_replayed_ones_with_their_features(arrays):
    run = experiment(arrays, method=Mixed)
    run.train(None, progress=False)
    objective, model, samples = run.stepper.objective, run.strategy.model, run.tasks[2].train[:8]
    step = objective.draw(samples.inputs, samples.labels)
    _, replayed = step.batches.values()
    logits = model(torch.cat([samples.inputs / 255, replayed.inputs]))
    expected = F.cross_entropy(logits, torch.cat([samples.labels, replayed.labels]))
    expected += model[:-1](replayed.inputs).square().mean()
    assert relative_error(objective.loss(step).total, expected) < 1e-6


def test_features_of_a_model_without_a_linear_head_are_refused(arrays):
    model = nn.Sequential(nn.Conv2d(1, 6, 8), nn.Flatten())
    with pytest.raises(InputError, match=r"must end in an nn\.Linear"):
        cltrain.run(method=Mixed, model=model, dataset=arrays, device="cpu")
