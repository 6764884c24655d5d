"""The life cycle of tasks under Lightning."""

import itertools
import json
import shutil
import tempfile
from collections import namedtuple
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from clkernels.integrations import Continual
from tests.helpers import flat
from tests.integrations.stopping import Fuse, Killed, assert_equal, assert_same_run

pl = pytest.importorskip("lightning.pytorch", reason="needs the lightning extra")
ContinualCallback = pytest.importorskip("clkernels.integrations.lightning").ContinualCallback
ModelCheckpoint, WeightAveraging = pl.callbacks.ModelCheckpoint, pl.callbacks.WeightAveraging

pytestmark = pytest.mark.filterwarnings("ignore")
Pair = namedtuple("Pair", ["inputs", "labels"])


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 6), nn.Dropout(0.2), nn.Tanh(), nn.Linear(6, 2))
        self.steps = 0

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        self.steps += 1
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def task(number, samples=6):
    generator = torch.Generator().manual_seed(number)
    return TensorDataset(torch.randn(samples, 3, generator=generator), torch.arange(samples) % 2)


def new_run(module=Module, **options):
    torch.manual_seed(0)
    return Continual(module(), **{"ewc": 2.0, "replay": 7} | options)


def trainer_with(*callbacks, **options):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = {"max_epochs": 2, "enable_checkpointing": saves, "accelerator": "cpu"} | options
    return pl.Trainer(callbacks=list(callbacks), **quiet, **options)


def fit(continual, data, *callbacks, path=None, test=None, number=None, **options):
    trainer = trainer_with(ContinualCallback(continual, test, task=number), *callbacks, **options)
    trainer.fit(continual.model, DataLoader(data, 2), ckpt_path=path)
    return trainer


def killer(fuse):
    hooks = ["on_train_batch_start", "on_train_epoch_end", "on_train_end", "teardown"]
    return type("Killer", (pl.Callback,), dict.fromkeys(hooks, staticmethod(fuse)))()


LOOPS = {
    "each step": {"saving": {"every_n_train_steps": 1}, "validates": True},
    "each epoch": {"averages": True, "own_generator": True},
    "accumulating": {"saving": {"save_on_exception": True}, "accumulate_grad_batches": 2},
    "a stream": {"saving": {"every_n_train_steps": 2}, "streams": True, "max_steps": 5},
}


def the_docs_loop(folder, fuse, saving=None, **options):
    validates, averages, own_generator, streams = (
        options.pop(name, False) for name in ("validates", "averages", "own_generator", "streams")
    )
    continual = new_run(max_batches=2, track=4 if validates else 0, scores=validates)
    generator = torch.Generator().manual_seed(1) if own_generator else None
    for number in (0, 1, 0):
        loader = DataLoader(task(number), 2, shuffle=True, generator=generator)
        loader = DataLoader(Stream(task(number)), 2) if streams else loader
        test = DataLoader(task(number + 10), 3) if validates else None
        callbacks = [ContinualCallback(continual, test), killer(fuse)]
        callbacks += [WeightAveraging()] if averages else []
        if folder is not None:
            callbacks.append(ModelCheckpoint(folder, save_last=True, **saving or {}))
        trainer = trainer_with(*callbacks, **options)
        trainer.fit(continual.model, loader, test, ckpt_path=folder and "last")
    return continual


@pytest.mark.parametrize("loop", LOOPS)
def test_a_run_killed_at_any_moment_and_run_again_ends_as_the_unbroken_one(tmp_path, loop):
    whole = the_docs_loop(None, counter := Fuse(), **LOOPS[loop])
    for moment in range(1, counter.calls + 1):
        with pytest.raises(Killed):
            the_docs_loop(tmp_path / str(moment), Fuse(moment), **LOOPS[loop])
        resumed = the_docs_loop(tmp_path / str(moment), Fuse(), **LOOPS[loop])
        assert_same_run(resumed, whole)
    assert (resumed.tasks, resumed.model.steps) == (3, 0)


@pytest.mark.parametrize("epochs", [2, 4], ids=["the same limit", "a raised limit"])
@pytest.mark.parametrize("is_new_process", [False, True])
def test_the_next_task_starts_from_the_last_ones_checkpoint(tmp_path, epochs, is_new_process):
    whole, continual, saver = new_run(), new_run(), ModelCheckpoint(tmp_path / "run")
    for run, savers in ((whole, []), (continual, [saver])):
        torch.manual_seed(1)
        fit(run, task(0), *savers)
    path = shutil.copy(saver.best_model_path, tmp_path)
    assert torch.load(path, weights_only=True)
    continual = new_run() if is_new_process else continual
    for run, options in ((whole, {}), (continual, {"path": path, "max_epochs": epochs})):
        torch.manual_seed(2)
        trainer = fit(run, task(1), **options)
    assert_same_run(continual, whole)
    assert trainer.max_epochs == epochs


def test_o_lora_resumes_with_its_adapters_under_averaging(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted():
        module = Module()
        module.net = peft.get_peft_model(module.net, peft.LoraConfig(r=2, target_modules=["0"]))
        return module

    def loop(folder, fuse):
        continual, last = new_run(adapted, ewc=0, olora=0.5), folder / "last.ckpt"
        for number in range(3):
            callbacks = WeightAveraging(), killer(fuse), ModelCheckpoint(folder, save_last=True)
            fit(continual, task(number), *callbacks, path=last if last.exists() else None)
        return continual

    whole = loop(tmp_path / "whole", counter := Fuse())
    assert whole.model.net.active_adapters == ["default", "task_1", "task_2"]
    for moment in (counter.calls // 3 + 1, counter.calls // 2, counter.calls - 1):
        with pytest.raises(Killed):
            loop(tmp_path / str(moment), Fuse(moment))
        assert_same_run(loop(tmp_path / str(moment), Fuse()), whole)


@pytest.mark.parametrize("moment", [2, 6], ids=["the first epoch", "the second"])
def test_a_loader_with_persistent_workers_goes_on_where_it_was(tmp_path, moment):
    def run(folder, fuse):
        continual = new_run(ewc=0)
        saver = ModelCheckpoint(folder, every_n_train_steps=1, save_last=True)
        loader = DataLoader(task(0), 2, shuffle=True, num_workers=1, persistent_workers=True)
        trainer = trainer_with(ContinualCallback(continual), killer(fuse), saver)
        trainer.fit(continual.model, loader, ckpt_path="last")
        return continual

    with pytest.raises(Killed):
        run(tmp_path / "broken", Fuse(moment))
    assert_same_run(run(tmp_path / "broken", Fuse()), run(tmp_path / "whole", Fuse()))


def test_every_fit_may_get_the_path_that_the_run_was_started_with(tmp_path):
    whole = new_run()
    for number in range(4):
        fit(whole, task(number), ModelCheckpoint(tmp_path / str(number), "{epoch}", save_top_k=-1))
    resumed, path = new_run(), tmp_path / "1" / "epoch=0.ckpt"
    for number in range(4):
        fit(resumed, task(number), path=path)
    assert_same_run(resumed, whole)


def test_a_trainer_that_is_reused_trains_each_task_for_its_added_epochs(tmp_path):
    continual = new_run(replay=0)
    trainer = trainer_with(ContinualCallback(continual), ModelCheckpoint(tmp_path, save_last=True))
    for number in range(3):
        trainer.fit(continual.model, DataLoader(task(number), 2), ckpt_path="last")
        trainer.fit_loop.max_epochs += 2
    assert (continual.tasks, continual.model.steps) == (3, 18)


def test_a_fit_that_stopped_early_stays_stopped_and_scores_leave_its_datamodule_alone(tmp_path):
    class Data(pl.LightningDataModule):
        def setup(self, stage):
            assert stage == "fit"

        def train_dataloader(self):
            return DataLoader(task(0), 2, shuffle=True)

        val_dataloader = train_dataloader

    def run(folder, fuse):
        continual = new_run(scores=True)
        stopping = pl.callbacks.EarlyStopping("loss", patience=1, min_delta=1)
        callbacks = killer(fuse), stopping, ModelCheckpoint(folder, save_last=True)
        own = ContinualCallback(continual, DataLoader(task(1), 2))
        trainer_with(own, *callbacks, max_epochs=9).fit(continual.model, Data(), ckpt_path="last")
        return continual

    whole = run(tmp_path / "whole", counter := Fuse())
    with pytest.raises(Killed):
        run(tmp_path / "broken", Fuse(counter.calls - 1))
    assert_same_run(run(tmp_path / "broken", Fuse()), whole)
    assert whole.model.steps == 6


def test_a_checkpoint_that_would_lose_a_task_is_refused(tmp_path):
    continual = new_run()
    fit(continual, task(0), ModelCheckpoint(tmp_path / "run", "{epoch}", save_top_k=-1))
    within = tmp_path / "run" / "epoch=0.ckpt"
    fit(other := new_run(), task(1), path=within)  # The task's end lies beside it.
    assert other.tasks == 2
    with pytest.raises(ValueError, match="within task 0, which had other data"):
        fit(new_run(), task(1), path=shutil.copy(within, tmp_path))
    with pytest.raises(ValueError, match="would undo it"):
        fit(other, task(2), path=within)
    with pytest.raises(ValueError, match="task 0 is next"):
        fit(new_run(), task(1), number=1)


@pytest.mark.parametrize("call", ["test", "validate", "predict"])
def test_scoring_an_old_checkpoint_changes_nothing(tmp_path, call):
    runs = []
    for scores in (False, True):
        runs.append(continual := new_run())
        callback = ContinualCallback(continual)
        for number in range(3):
            saver = ModelCheckpoint(tmp_path / f"{scores}{number}", "{epoch}", save_top_k=-1)
            trainer = trainer_with(callback, saver)
            trainer.fit(continual.model, loader := DataLoader(task(number), 2, shuffle=True))
            if scores:
                first = tmp_path / "True0" / "epoch=0.ckpt"
                getattr(trainer, call)(continual.model, loader, ckpt_path=first)
    assert_same_run(*runs)


@pytest.mark.parametrize("hook", ["on_train_end", "on_fit_end"])
@pytest.mark.parametrize("owner", ["callback", "module"])
def test_a_task_ends_on_the_weights_that_any_hook_leaves(hook, owner):
    continual = new_run()

    def halve(*_):
        for param in continual.model.parameters():
            param.data /= 2

    callback = pl.Callback()
    setattr(callback if owner == "callback" else continual.model, hook, halve)
    fit(continual, task(0), callback)
    anchors = continual.state_dict()["ewc"]["anchors"]
    assert_equal(anchors, dict(continual.model.named_parameters()))


def test_test_batches_are_read_as_test_batches():
    class Augmenting(Module):
        def on_after_batch_transfer(self, batch, _index):
            return [batch[0] + 100 * (self.trainer.training or self.training), batch[1]]

    continual = new_run(Augmenting, track=6)
    fit(continual, task(0), test=DataLoader(task(1), 2))
    (((train, *_), (test, *_)),) = continual.state_dict()["track"][1]
    assert test[0].max() < 50 < train[0].min()


def held(continual):
    tasks = continual.state_dict()["memory"]
    return [[tuple(piece[0][0].tolist()) for _, _, piece in entries] for entries in tasks]


def test_a_stream_that_is_read_once_gets_its_fisher_and_its_memory():
    options = {"max_batches": 3, "fisher_kind": "empirical"}
    runs = []
    for wrap in (lambda loader: loader, lambda loader: (batch for batch in loader)):
        runs.append(continual := new_run(**options))
        loader = DataLoader(task(0), 2, generator=torch.Generator())
        trainer_with(ContinualCallback(continual), max_epochs=1).fit(continual.model, wrap(loader))
    fishers = (flat(run.state_dict()["ewc"]["curvature"]["fisher"].values()) for run in runs)
    torch.testing.assert_close(*fishers, rtol=1e-5, atol=1e-9)
    assert sorted(held(runs[1])[0]) == sorted(map(tuple, task(0).tensors[0].tolist()))


def test_replay_holds_only_what_was_trained_on_and_each_sample_once():
    continual, data = new_run(replay=100), task(0, 20)
    fit(continual, data, max_steps=2)
    fit(continual, data, max_epochs=3)
    rows = list(map(tuple, data.tensors[0].tolist()))
    assert list(map(sorted, held(continual))) == [sorted(rows[:4]), sorted(rows)]


def test_a_batch_keeps_its_class_through_a_checkpoint_that_loads_safely(tmp_path):
    class Named(Module):
        def training_step(self, batch):
            return F.cross_entropy(self(batch.inputs), batch.labels)

    continual, saver = new_run(Named), ModelCheckpoint(tmp_path)
    fit(continual, [Pair(*sample) for sample in task(0)], saver)
    torch.load(saver.best_model_path, weights_only=True)
    fit(
        resumed := new_run(Named), [Pair(*sample) for sample in task(1)], path=saver.best_model_path
    )
    assert resumed.tasks == 2


def test_the_scores_are_those_that_test_gives(tmp_path):
    continual, wanted = new_run(out=tmp_path), []
    tests = [DataLoader(task(10 + number), 3) for number in range(3)]
    for number, test in enumerate(tests):
        trainer = fit(continual, task(number), test=test)
        results = (
            trainer.test(continual.model, seen, verbose=False) for seen in tests[: number + 1]
        )
        wanted.append([result["loss"] for (result,) in results])
    loss = continual.report()["loss"]
    rises = wanted[2][0] - min(wanted[0][0], wanted[1][0]), wanted[2][1] - wanted[1][1]
    assert (loss["matrix"], loss["forgetting"]) == (wanted, pytest.approx(sum(rises) / 2))
    assert json.loads((tmp_path / "scores.json").read_text())["scores"][2][1] == {
        "loss": wanted[2][1]
    }
    with pytest.raises(FileExistsError, match="other options"):
        fit(new_run(out=tmp_path, ewc=1.0), task(0), test=tests[0])


ACTIONS = ["fit", "fit from a checkpoint", "test", "save", "load", "new process"]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 9)), min_size=4, max_size=10))
def test_no_ended_task_is_ever_lost(actions):
    with tempfile.TemporaryDirectory() as folder:
        continual, numbers, ended, saved = new_run(replay=100), itertools.count(), [], []

        def learn(path=None):
            saver = ModelCheckpoint(Path(folder, str(number := next(numbers))))
            trainer = fit(continual, task(number), saver, path=path, max_epochs=1)
            ended.append(sorted(map(tuple, task(number).tensors[0].tolist())))
            saved.append((len(ended), saver.best_model_path))
            return trainer

        trainer = learn()
        for step, (action, choice) in enumerate(actions):
            tasks, path = saved[choice % len(saved)]
            weights = flat(continual.model.parameters())
            if action == "fit":
                trainer = learn()
            elif action == "fit from a checkpoint" and tasks == len(ended):
                trainer = learn(path)
            elif action == "fit from a checkpoint":
                with pytest.raises(ValueError, match="would undo it"):
                    learn(path)
            elif action == "test":
                trainer.test(continual.model, DataLoader(task(0)), ckpt_path=path, verbose=False)
            elif action == "save":
                trainer.save_checkpoint(path := Path(folder, f"{step}.ckpt"))
                saved.append((len(ended), path))
            elif action == "load":
                torch.save(continual.state_dict(), path := Path(folder, "state.pt"))
                continual.load_state_dict(torch.load(path, weights_only=True))
            else:
                continual = new_run(replay=100)
                trainer = learn(saved[-1][1])
            if action in ("test", "save", "load"):
                assert torch.equal(flat(continual.model.parameters()), weights)
            assert list(map(sorted, held(continual))) == ended
            assert continual.state_dict()["ewc"]["curvature"]["samples"] == 6 * len(ended)
