"""--steps-per-batch and --replay-old-only."""

import pytest
import torch

import cltrain
from cltrain.authoring import findings
from cltrain.authoring.trial import Trial
from tests.cltrain.experiments import experiment, learn
from tests.helpers import flat


class Noting(cltrain.Strategy):
    stores = True

    def __init__(self, context, options):
        super().__init__(context, options)
        self.steps, self.held = [], []

    def terms(self):
        return [cltrain.from_targets(self.label_loss, self.memory.labels)]

    def record(self, step, logits):
        super().record(step, logits)
        self.steps.append(step)
        self.held.append(len(self.memory))


def test_each_batch_is_learned_with_fresh_replay_and_stored_after_its_last_step(arrays):
    run = experiment(arrays, method=Noting, steps_per_batch=3, train_per_class=12)
    learn(run, 1)
    assert run.strategy.held == [0, 0, 8, 8, 8, 16, 16, 16, 24]
    assert run.stepper.steps == 3
    last = [list(step.batches.values()) for step in run.strategy.steps[-3:]]
    assert len({tuple(flat([new.inputs]).tolist()) for new, _ in last}) == 1
    assert len({tuple(flat([replayed.inputs]).tolist()) for _, replayed in last}) == 3


@pytest.mark.parametrize("method", ["finetune", "si"])
def test_several_steps_equal_the_batch_given_several_times(arrays, method):
    ends = []
    for steps, times in ((3, 1), (1, 3)):
        run = experiment(arrays, method=method, steps_per_batch=steps, momentum=0.5)
        run.stepper.begin_task(run.tasks[0])
        samples = run.tasks[0].train[::10]
        for _ in range(times):
            run.stepper.step(samples.inputs, samples.labels)
        ends.append(flat([*run.stepper.parameters(), *getattr(run.strategy, "path", [])]))
    assert torch.equal(*ends)


@pytest.mark.parametrize("scenario", ["classes", "permuted"])
def test_only_samples_of_earlier_tasks_are_replayed(arrays, scenario):
    options = {"replay_old_only": True, "buffer_size": 30, "train_per_class": 12}
    run = experiment(arrays, method=Noting, scenario=scenario, **options)
    earlier = set()
    for task in run.tasks:
        run.strategy.steps.clear()
        run.train_task(task)
        for step in run.strategy.steps:
            _, *replayed = step.batches.values()
            assert [len(batch.labels) for batch in replayed] == [5] * (task.index > 0)
            for batch in replayed:
                assert set(map(tuple, (255 * batch.inputs).round().flatten(1).tolist())) <= earlier
        earlier |= set(map(tuple, task.train.inputs.flatten(1).tolist()))
    assert set(run.strategy.memory.buffer.columns["task"].tolist()) == {0, 1, 2}


def test_a_memory_that_holds_only_old_tasks_is_replayed_as_ever(arrays):
    runs = [experiment(arrays, method="agem", replay_old_only=only) for only in (False, True)]
    for run in runs:
        learn(run, 2)
    assert torch.equal(*(flat(run.stepper.parameters()) for run in runs))


@pytest.mark.parametrize("method", ["derpp", "mir", "clser"])
def test_with_both_options_a_method_passes_every_check(method):
    options = {"method": method, "steps_per_batch": 2, "replay_old_only": True, "replay_size": 4}
    assert [finding.fault for finding in findings(Trial.of(options))] == [None] * 4
