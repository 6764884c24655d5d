import io

import pytest
import torch
import torch.nn.functional as F

from cltrain.data.dataset import Dataset
from cltrain.strategy.base import predictions as predict
from cltrain.training import lifecycle
from cltrain.training.objective import Objective
from tests.cltrain.experiments import METHODS, experiment, trained
from tests.helpers import flat, relative_error


@pytest.mark.parametrize("model", ["mlp", "convnet"])
def test_derpp_is_its_formula_with_separate_passes(arrays, model):
    options = {"method": "derpp", "method.alpha": 0.3, "method.beta": 0.7}
    strategy, samples = trained(arrays, model=model, **options)
    step, network = Objective(strategy).draw(samples.inputs, samples.labels), strategy.model.train()
    new, dark, replayed = step.batches.values()
    expected = (
        F.cross_entropy(network(samples.inputs / 255), samples.labels)
        + 0.3 * (network(dark.inputs) - dark.targets).square().mean()
        + 0.7 * F.cross_entropy(network(replayed.inputs), replayed.targets)
    )
    assert relative_error(Objective(strategy).loss(step).total, expected) < 1e-6
    assert [len(batch.inputs) for batch in (new, dark, replayed)] == [8, 5, 5]
    assert not torch.equal(dark.inputs, replayed.inputs)


def test_er_is_one_cross_entropy_over_both_batches(arrays):
    strategy, samples = trained(arrays, method="er")
    step = Objective(strategy).draw(samples.inputs, samples.labels)
    ((inputs, labels, *_),) = step.batches.values()
    assert len(inputs) == 13
    assert torch.equal(
        Objective(strategy).loss(step).total, F.cross_entropy(strategy.model(inputs), labels)
    )


def test_der_stores_plain_samples_and_logits_from_before_the_step(arrays):
    run = experiment(arrays, method="der", refresh="diagonal")
    samples, strategy = run.tasks[0].train[:8], run.stepper.strategy
    expected = strategy.model(samples.inputs / 255)
    run.stepper.step(samples.inputs, samples.labels)
    assert torch.equal(strategy.memory.buffer.columns["logits"][:8], expected)
    assert torch.equal(strategy.memory.buffer.columns["inputs"][:8], samples.inputs)


@pytest.mark.parametrize("method", METHODS)
def test_the_loss_is_repeatable_and_the_state_dict_is_whole(arrays, method):
    runs = [experiment(arrays, method=method, augment=True, buffer_size=30, seed=n) for n in (0, 1)]
    for run in runs:
        run.train(None, progress=False)
    (objective, twin), samples = (run.stepper.objective for run in runs), run.tasks[-1].train[:8]
    file = io.BytesIO()
    torch.save(lifecycle.state_of(objective), file)
    lifecycle.load_state(twin, torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    step = objective.draw(samples.inputs, samples.labels)
    loss = objective.loss(step).total
    assert torch.equal(objective.loss(step).total, loss)
    assert torch.equal(twin.loss(twin.draw(samples.inputs, samples.labels)).total, loss)


@pytest.mark.parametrize("method", METHODS)
def test_a_prediction_depends_on_its_own_sample_alone(arrays, method):
    strategy, _ = trained(arrays, method=method, model="convnet")
    inputs = Dataset.from_arrays(arrays).test

    def predictions(samples, size):
        outputs = strategy.outputs(samples[:], size)  # a new object, of which nothing is cached
        return flat([predict(strategy, part, [range(6)])[0] for part in outputs])

    order = torch.randperm(len(inputs))
    assert torch.equal(predictions(inputs, 1), predictions(inputs, 64))
    assert torch.equal(predictions(inputs[order], 7), predictions(inputs, 64)[order])
