import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import clkernels as ck
from tests.helpers import flat
from tests.integrations.classifiers import by_hand, cross_entropy, problem
from tests.integrations.plain_loop import CLIP, change_error, everything

pl = pytest.importorskip("lightning.pytorch", reason="needs the lightning extra")
ContinualCallback = pytest.importorskip("clkernels.integrations.lightning").ContinualCallback

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}


class Module(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, _index):
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        loss = cross_entropy(self.model, batch)
        batch[0] = None  # a step may use up its batch
        return {"loss": loss}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(continual, task, *, module=Module, saver=None, ckpt_path=None, **options):
    loader = DataLoader(TensorDataset(*task), 2)
    callbacks = [ContinualCallback(continual, test=loader), *([saver] if saver else [])]
    settings = {"max_epochs": 1, "accumulate_grad_batches": 4, "gradient_clip_val": CLIP} | QUIET
    trainer = pl.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        enable_checkpointing=saver is not None,
        **settings | options,
    )
    trainer.fit(module(continual.model), loader, ckpt_path=ckpt_path)
    return trainer


def fp16(scale):
    return pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (dict, 1e-4),
        (lambda: {"plugins": fp16(256)}, 2 * torch.finfo(torch.float16).eps),
        (lambda: {"precision": "bf16-mixed"}, 2 * torch.finfo(torch.bfloat16).eps),
    ],
    ids=["fp32", "fp16", "bf16"],
)
def test_four_micro_batches_with_clipping_give_the_weights_of_a_plain_loop(options, tolerance):
    (start, wanted, _), (model, tasks) = by_hand(), problem()
    continual = everything(model)
    for task in tasks:
        trainer = fit(continual, task, **options())
    assert change_error(model, wanted, start) < tolerance
    assert trainer.callback_metrics["batches"] == 8


def test_an_overflow_skips_the_step_and_lowers_the_scale():
    model, tasks = problem()
    start, plugin = flat(model.parameters()), fp16(2.0**40)
    fit(everything(model), tasks[1], plugins=plugin)
    assert torch.equal(flat(model.parameters()), start)
    assert plugin.scaler.get_scale() == 2.0**38


def test_the_tracker_reports_what_it_does_in_a_plain_loop():
    (*_, wanted), (model, tasks) = by_hand(tracker=ck.analysis.ForgettingTracker), problem()
    continual = everything(model, track=16)
    for task in tasks:
        fit(continual, task)
    for name in ("cga", "expected_forgetting"):
        assert continual.tracker.report()[name] == pytest.approx(wanted.report()[name], rel=1e-3)


@pytest.mark.parametrize("epoch", [0, 1], ids=["within the task", "at its last step"])
def test_a_resumed_run_ends_as_one_that_never_stopped(tmp_path, epoch):
    model, tasks = problem()
    whole, resumed = (everything(own, track=16) for own in (model, problem()[0]))
    fit(whole, tasks[1])
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(whole, tasks[0], max_epochs=2, saver=saver)
    fit(resumed, tasks[0], max_epochs=2, ckpt_path=tmp_path / f"epoch={epoch}.ckpt")
    for continual in (whole, resumed):
        fit(continual, tasks[1])
    assert torch.equal(flat(resumed.model.parameters()), flat(model.parameters()))
    assert resumed.tracker.report() == whole.tracker.report()


def test_a_step_whose_last_micro_batch_is_skipped_or_missing_is_still_completed():
    class Skipping(Module):
        def training_step(self, batch, index):
            return None if index == 3 else cross_entropy(self.model, batch)

    (model, tasks), (twin, _) = problem(), problem()
    start = flat(model.parameters())
    fit(everything(model), [part[:8] for part in tasks[1]], module=Skipping)
    fit(continual := everything(twin), [part[:6] for part in tasks[1]])
    assert continual.refresh.steps == 1
    assert change_error(model, flat(twin.parameters()), start) == 0


def on_each_rank():
    """For test_ranks.py."""
    model, tasks = problem()
    continual, options = everything(model, track=16), {"devices": 2, "strategy": "ddp"}
    for task in tasks:
        # Each rank takes every second micro-batch.
        order = torch.arange(16).view(4, 2, 2)[:, torch.distributed.get_rank()].flatten()
        share = [part[order] for part in task]
        fit(continual, share, accumulate_grad_batches=2, use_distributed_sampler=False, **options)
    return model.state_dict(), continual.tracker.report()


def test_what_cannot_be_served_is_refused_with_its_remedy():
    class Manual(Module):
        automatic_optimization = False

    class Refreshing(Module):
        def configure_optimizers(self):
            return ck.optim.Refresh(super().configure_optimizers(), self.model)

    model, (task, _) = problem()
    with pytest.raises(ValueError, match="needs automatic optimization"):
        fit(everything(model), task, module=Manual, accumulate_grad_batches=1, gradient_clip_val=0)
    with pytest.raises(ValueError, match="plain optimizer"):
        fit(everything(model), task, module=Refreshing)
    with pytest.raises(ValueError, match="or a part of it"):
        fit(everything(model), task, module=lambda _: Module(problem()[0]))
    with pytest.raises(ValueError, match="give test="):
        ContinualCallback(everything(model, track=4))


@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 2}, {"plugins": fp16(256)}])
def test_refresh_as_the_optimizer_points_to_the_callback_where_it_would_be_wrong(options):
    model, (task, _) = problem()
    module = Module(model)
    module.training_step = lambda batch: cross_entropy(model, batch)
    module.configure_optimizers = lambda: ck.optim.Refresh(
        torch.optim.SGD(model.parameters(), 0.1), model
    )
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True, **options)
    with pytest.raises((RuntimeError, TypeError), match=r"clkernels\.integrations"):
        trainer.fit(module, DataLoader(TensorDataset(*task), 2))
