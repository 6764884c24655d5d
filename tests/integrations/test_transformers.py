import pytest
import torch

import clkernels as ck
from tests.curvature.language_models import gpt2, lora, padded_batch, t5, transformers
from tests.helpers import flat
from tests.integrations.plain_loop import CLIP, change_error, everything, plain_loop

pytest.importorskip("accelerate", reason="needs the transformers extra")
ContinualTrainer = pytest.importorskip("clkernels.integrations.transformers").ContinualTrainer

NEXT = {"likelihood": "next-token"}


@pytest.fixture(autouse=True)
def _precision_is_not_kept(monkeypatch):
    """`TrainingArguments` may leave its precision in the environment."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")


def problem(make=gpt2):
    """The first task repeats one sample, so whichever is replayed is known."""
    torch.manual_seed(0)
    first = {key: part[1:].repeat(16, 1) for key, part in padded_batch(2, 5).items()}
    return make(), [first, padded_batch(16, 7)]


def rows(batch, which):
    return {key: part[which] for key, part in batch.items()}


def by_hand(make=gpt2, tracked=False):
    model, tasks = problem(make)
    start, halves = flat(model.parameters()), (slice(8), slice(8, 16))
    plan = [
        ([(rows(task, half), replayed) for half in halves], [task])
        for task, replayed in zip(tasks, (None, tasks[0]), strict=True)
    ]
    watch = ck.analysis.ForgettingTracker(model, **NEXT) if tracked else None
    wanted = plain_loop(model, plan, lambda model, batch: model(**batch).loss, watch=watch, **NEXT)
    return start, wanted, watch


def trainer_for(continual, task, folder, kind=ContinualTrainer, **options):
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "max_grad_norm": CLIP,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    seq2seq = issubclass(kind, transformers.Seq2SeqTrainer)
    arguments = transformers.Seq2SeqTrainingArguments if seq2seq else transformers.TrainingArguments
    data = [rows(task, row) for row in range(len(task["labels"]))]
    return kind(
        continual.model,
        arguments(folder, **settings | options),
        train_dataset=data,
        eval_dataset=data,
        continual=continual,
    )


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("make", "options"), [(gpt2, {}), (lora, {}), (gpt2, {"gradient_checkpointing": True})]
)
def test_four_micro_batches_with_clipping_give_the_weights_of_a_plain_loop(tmp_path, make, options):
    (start, wanted, tracker), (model, tasks) = by_hand(make, tracked=True), problem(make)
    continual = everything(model, track=16, **NEXT)
    for task in tasks:
        trainer_for(continual, task, tmp_path, **options).train()
    assert change_error(model, wanted, start) < 1e-4
    for name in ("cga", "expected_forgetting"):
        assert continual.tracker.report()[name] == pytest.approx(tracker.report()[name], rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_trains_in_16_bits_and_measures_in_32(tmp_path, dtype):
    (start, wanted, _), (model, tasks) = by_hand(), problem()
    continual, seen = everything(model, **NEXT), set()
    model.lm_head.register_forward_hook(lambda head, _, y: seen.add((head.training, y.dtype)))
    for task in tasks:
        option = "bf16" if dtype is torch.bfloat16 else "fp16"
        trainer = trainer_for(continual, task, tmp_path, **{option: True})
        if dtype is torch.float16:  # accelerate sets these only on a GPU
            trainer.accelerator.native_amp = True
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 256)
        trainer.train()
    assert seen == {(True, dtype), (False, torch.float32)}
    assert change_error(model, wanted, start) < 8 * torch.finfo(dtype).eps


def test_a_resumed_run_ends_as_one_that_never_stopped(tmp_path):
    model, tasks = problem()
    whole, resumed = (everything(own, track=16, **NEXT) for own in (model, problem()[0]))
    trainer_for(whole, tasks[1], tmp_path).train()
    trainer_for(whole, tasks[0], tmp_path, save_strategy="steps", save_steps=1).train()
    trainer_for(resumed, tasks[0], tmp_path).train(str(tmp_path / "checkpoint-1"))
    for continual in (whole, resumed):
        trainer_for(continual, tasks[1], tmp_path).train()
    assert torch.equal(flat(resumed.model.parameters()), flat(model.parameters()))
    assert resumed.tracker.report() == whole.tracker.report()
    (tmp_path / "checkpoint-2" / "continual.pt").unlink()
    with pytest.raises(FileNotFoundError, match="earlier tasks would be lost"):
        trainer_for(resumed, tasks[0], tmp_path).train(resume_from_checkpoint=True)


def test_it_extends_another_trainer_and_kfac_serves_an_encoder_decoder(tmp_path):
    class Both(ContinualTrainer, transformers.Seq2SeqTrainer):
        pass

    continual = everything(t5(), curvature="kfac")
    for _ in range(2):
        trainer_for(continual, padded_batch(8, 5, "targets"), tmp_path, Both).train()
    assert (continual.tasks, continual.refresh.steps) == (2, 2)
    assert (
        continual.penalty.coverage()["decoder.block.0.layer.1.EncDecAttention.q.weight"] == "kfac"
    )


def on_each_rank(folder):
    """For test_ranks.py."""
    model, tasks = problem()
    continual = everything(model, **NEXT)
    for task in tasks:
        options = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
        trainer = trainer_for(continual, task, folder, **options)
        trainer.train()
    assert trainer.args.world_size == 2
    return model.state_dict()


def test_what_cannot_be_served_is_refused_before_the_weights_move(tmp_path):
    model, (task, _) = problem()
    start = flat(model.parameters())
    with pytest.raises(ValueError, match="likelihood='next-token'"):
        trainer_for(everything(model), task, tmp_path).train()
    changes = {
        "same model": {"model": gpt2()},
        "one eval_dataset": {"eval_dataset": None},
        "plain optimizer": {
            "optimizer": ck.optim.Refresh(torch.optim.SGD(model.parameters(), 0.1), model)
        },
    }
    for message, change in changes.items():
        trainer = trainer_for(everything(model, track=4, **NEXT), task, tmp_path)
        vars(trainer).update(change)
        with pytest.raises(ValueError, match=message):
            trainer.train()
    assert torch.equal(flat(model.parameters()), start)
