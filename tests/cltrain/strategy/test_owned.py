"""The engine follows the modules and parameters that a method owns, whenever it makes them."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import cltrain
from cltrain.authoring import findings
from cltrain.authoring.trial import Trial
from cltrain.distributed import Ranks
from tests import stand_in
from tests.cltrain.experiments import experiment, in_second_task, of_classes, patterns
from tests.cltrain.store.test_resume import ending, interrupting, until_finished  # noqa: F401
from tests.helpers import flat, relative_error
from tests.ranks import on_two_ranks

FOLDER = Path(__file__).parents[3] / "python" / "examples" / "methods"
EXAMPLES = {
    name: f"{FOLDER / file}.py:{name}"
    for name, file in [
        ("Growing", "growing_network"),
        ("Adapted", "adapter"),
        ("Averaged", "moving_average"),
    ]
}
SMALL = {"tasks": 3, "epochs": 2, "batch_size": 4, "train_per_class": 6, "test_per_class": 3}
SMALL |= {"buffer_size": 12, "device": "cpu"}
each_example = pytest.mark.parametrize("method", EXAMPLES.values(), ids=EXAMPLES)


class Branching(cltrain.Strategy):
    """Makes a branch in `begin_task`, which is a plain tensor in a plain list."""

    needs_teacher = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.branches = []

    def grow(self, count):
        while len(self.branches) < count:
            self.branches.append(torch.zeros(64, 6, requires_grad=True))

    def begin_task(self, task, optimizer):
        self.grow(self.tasks_done + 1)

    def forward(self, batch):
        logits, features = super().forward(batch)
        added = sum(batch.inputs.flatten(1) @ branch for branch in self.branches)
        return cltrain.Outputs(logits + added, features)

    def terms(self):
        return [cltrain.LossTerm(self.distil)] if self.tasks_done else []

    def distil(self, batch, outputs):
        return F.mse_loss(outputs.logits, batch.teacher.logits)

    def state_dict(self):
        return {"count": len(self.branches)}

    def load_state_dict(self, state):
        self.grow(state["count"])


class Summed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches, self.head = nn.ModuleList([nn.Linear(64, 8)]), nn.Linear(8, 6)

    def forward(self, inputs):
        return self.head(sum(branch(inputs.flatten(1)).relu() for branch in self.branches))


class GrowsTheModel(cltrain.methods.LwF):
    """Freezes the model's branches after each task, and adds one before the next."""

    def build_for_task(self):
        self.model.branches.append(nn.Linear(64, 8))

    def end_task(self, task):
        self.model.branches.requires_grad_(False)


class FreshHead(cltrain.Strategy):
    """Has another auxiliary head in each task, which is narrower than the last."""

    def build_for_task(self):
        self.auxiliary = nn.Linear(self.network.feature_width(), 12 - self.seen_classes)

    def forward(self, batch):
        logits, features = super().forward(batch)
        return cltrain.Outputs(logits + self.auxiliary(features)[:, :6], features)


@each_example
def test_an_example_is_short_and_passes_every_check(method):
    assert len(Path(method.rpartition(":")[0]).read_text().splitlines()) < 80
    assert [f.fault for f in findings(Trial.of({"method": method}))] == [None] * 4


@each_example
@pytest.mark.parametrize(
    "options",
    [{"refresh": "kfac", "analyze": True}, {"precision": "bf16", "refresh": "diagonal"}],
    ids=["kfac", "bf16"],
)
def test_an_example_learns_each_task(arrays, method, options):
    results = cltrain.run(dataset=arrays, method=method, tasks=3, epochs=8, device="cpu", **options)
    assert min(row[-1] for row in results["accuracy"]["task_il"]) >= 90
    assert any(name.startswith("strategy.") for name in results["curvature"]["refresh"]) == (
        "Averaged" not in method
    )


@pytest.mark.parametrize(
    "case",
    [{"method": method, "model": "convnet"} for method in EXAMPLES.values()]
    + [{"method": lambda: Branching}, {"method": lambda: FreshHead}]
    + [{"method": lambda: GrowsTheModel, "model": Summed}],
    ids=[*EXAMPLES, "Branching", "FreshHead", "GrowsTheModel"],
)
def test_it_resumes_to_the_same_bits(arrays, tmp_path, interrupting, case):  # noqa: F811
    options = SMALL | {"dataset": arrays, "optimizer": "adam", "lr": 1e-3, "refresh": "diagonal"}
    assert until_finished(out=tmp_path / "whole", analyze=True, **options | case) == 0
    interrupting(5)
    assert until_finished(out=tmp_path / "broken", analyze=True, **options | case) >= 2
    assert ending(tmp_path / "broken") == ending(tmp_path / "whole")


@each_example
def test_an_example_goes_on_to_new_classes_and_is_exported(arrays, tmp_path, method):
    first, options = tmp_path / "first", {"epochs": 10, "device": "cpu"}
    cltrain.run(dataset=of_classes(arrays, range(4)), method=method, tasks=2, out=first, **options)
    later = of_classes(arrays, [4, 5])
    results = cltrain.run(dataset=later, continue_from=first, out=tmp_path / "next", **options)
    assert results["accuracy"]["task_il"][-1][-1] >= 90
    trained = cltrain.load(tmp_path / "next", device="cpu")
    trained.export(tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()(torch.tensor(arrays["x_test"]))
    assert relative_error(exported, torch.as_tensor(trained.predict_proba(arrays["x_test"]))) < 1e-4


def test_each_branch_trains_and_the_teacher_is_the_method_as_the_last_task_left_it(arrays):
    run, step = in_second_task(arrays, method=Branching)
    (batch,), strategy = step.batches.values(), run.strategy
    expected = (
        copy.deepcopy(strategy.model)(batch.inputs) + batch.inputs.flatten(1) @ strategy.branches[0]
    )
    for _ in range(3):
        run.stepper.descend(step)
    assert all(branch.any() for branch in strategy.branches)
    again = run.stepper.objective.draw(step.stored.inputs, step.stored.labels)
    assert relative_error(next(iter(again.batches.values())).teacher.logits, expected) < 1e-6


def test_the_optimizer_keeps_its_state_for_the_parameters_that_remain(arrays):
    run = experiment(arrays, method=FreshHead, optimizer="adam", lr=1e-3)
    run.train(None, progress=False)
    steps = {param: int(state["step"]) for param, state in run.stepper.optimizer.state.items()}
    expected = dict.fromkeys(run.strategy.model.parameters(), 30)
    assert steps == expected | dict.fromkeys(run.strategy.auxiliary.parameters(), 10)


def test_added_parameters_train_at_the_methods_rate_and_not_the_backbones(arrays):
    run = experiment(arrays, Summed(), method=GrowsTheModel, lr=0.1, backbone_lr=1e-5)
    run.stepper.begin_task(run.tasks[0])
    rates = {
        p: group["lr"] for group in run.stepper.optimizer.param_groups for p in group["params"]
    }
    assert [rates[branch.weight] for branch in run.strategy.model.branches] == [1e-5, 0.1]


def test_frozen_branches_keep_their_statistics_and_the_width_is_reported(arrays):
    run, kept = experiment(arrays, method=EXAMPLES["Growing"], model="convnet"), []
    run.strategy.end_task = lambda _: kept.append(
        flat(run.strategy.branches[0].model.state_dict().values())
    )
    results, width = run.train(None, progress=False), run.strategy.network.feature_width()
    assert torch.equal(kept[0], kept[2])
    assert results["method_figures"] == {"width": [width, 2 * width, 3 * width]}
    assert results["feature_shift"][-1][0] is None


def test_own_modules_get_the_steps_mode_and_precision(arrays):
    seen = set()

    class Watching(cltrain.Strategy):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.layer = nn.Linear(6, 6)

        def forward(self, batch):
            logits, features = super().forward(batch)
            logits = self.layer(logits)
            seen.add((self.training, self.layer.training, logits.dtype, torch.is_grad_enabled()))
            return cltrain.Outputs(logits, features)

    cltrain.run(dataset=arrays, method=Watching, precision="bf16", eval_every=10, **SMALL)
    assert {entry[:3] for entry in seen if entry[3]} == {(True, True, torch.bfloat16)}
    assert {entry[:2] for entry in seen if not entry[3]} == {(False, False)}


def test_a_parameter_that_is_thawed_within_a_task_trains(arrays):
    class Thawing(FreshHead):
        def begin_epoch(self, epoch, epochs):
            self.auxiliary.requires_grad_(epoch > 0)
            self.before = self.auxiliary.weight.detach().clone()

    run = experiment(arrays, method=Thawing, epochs=2)
    run.train(None, progress=False)
    assert not torch.equal(run.strategy.before, run.strategy.auxiliary.weight)


def test_a_helper_may_have_any_name_that_is_no_hook(arrays):
    names = dict.fromkeys(["draw", "phase", "make_room", "teacher", "generator"], "its own")
    method = type("Named", (cltrain.Strategy,), names)
    assert cltrain.run(dataset=arrays, method=method, **SMALL)["status"] == "finished"


def trained_weights(ranks=None):
    found = []
    for method in [*EXAMPLES.values(), Branching]:
        options = {"method": method, "batch_size": 7, "optimizer": "sgd", "train_per_class": 8}
        run = experiment(patterns(), ranks=ranks, **options)
        run.train(None, progress=False)
        found.append(flat(run.strategy.context.whole.parameters()))
    return found


def on_each_rank(_folder):
    return trained_weights(Ranks(dist.get_rank(), 2))


def test_two_ranks_take_the_steps_of_one(tmp_path):
    first, second = on_two_ranks("tests.cltrain.strategy.test_owned", "on_each_rank", tmp_path)
    for alone, *shared in zip(trained_weights(), first, second, strict=True):
        assert torch.equal(*shared)
        assert relative_error(shared[0], alone) < 1e-4


@each_example
def test_own_modules_go_to_the_device(arrays, method):
    with stand_in.gpu():
        options = SMALL | {"device": "cuda", "graph": False, "fused": False}
        assert cltrain.run(dataset=arrays, method=method, **options)["status"] == "finished"
