"""The life cycle of tasks under the `Trainer` of transformers, with whole models and adapters."""

import shutil

import pytest
import torch

import clkernels as ck
from clkernels.integrations import Continual, trainer_folder
from clkernels.integrations.adapters import loras_of
from tests.curvature.language_models import bert, llama, transformers
from tests.helpers import flat, relative_error
from tests.integrations.stopping import Fuse, Killed, assert_equal, assert_same_run

pytest.importorskip("accelerate", reason="needs the transformers extra")
peft = pytest.importorskip("peft")
ContinualTrainer = pytest.importorskip("clkernels.integrations.transformers").ContinualTrainer

pytestmark = pytest.mark.filterwarnings("ignore")
NEXT = {"likelihood": "next-token"}


def task(number, samples=4):
    rows = torch.randint(1, 23, (samples, 5), generator=torch.Generator().manual_seed(number))
    return [{"input_ids": row, "labels": row} for row in rows.tolist()]


def lora_config(**options):
    options = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]} | options
    return peft.LoraConfig(r=2, lora_dropout=0.1, **options)


def new_run(config=None, **options):
    torch.manual_seed(0)
    model = llama() if config is None else peft.get_peft_model(llama(), config)
    return Continual(model, **NEXT | options)


def trainer_for(continual, data, folder, *, model=None, given=None, **options):
    settings = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "learning_rate": 0.05}
    settings |= {"save_steps": 1, "use_cpu": True, "disable_tqdm": True}
    if folder is None:
        settings["save_strategy"] = "no"
    arguments = transformers.TrainingArguments(str(folder or "."), **settings | options)
    model = model or continual.model
    return ContinualTrainer(
        model, arguments, train_dataset=data, continual=continual, **given or {}
    )


def merge_and_start_afresh(model, _number):
    return peft.get_peft_model(model.merge_and_unload(), lora_config())


def add_an_adapter(model, number):
    model.add_adapter(f"own{number}", lora_config())
    model.base_model.set_adapter(list(model.peft_config))
    for name, param in model.named_parameters():
        param.requires_grad = f".own{number}." in name
    return model


P_TUNING = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2, "encoder_hidden_size": 4}
BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
LOOPS = {
    "whole model": (lambda: new_run(ewc=0.1, replay=5, scores=True), None, {"max_steps": 3}),
    "best o-lora": (
        lambda: new_run(lora_config(), olora=0.5),
        None,
        BEST | {"save_total_limit": 1},
    ),
    "merging": (lambda: new_run(lora_config(), olora=0.5, replay=5), merge_and_start_afresh, {}),
    "own inflora": (lambda: new_run(lora_config(), inflora=0.5), add_an_adapter, {}),
    "p-tuning": (lambda: new_run(peft.PromptEncoderConfig(**P_TUNING), ewc=0.1), None, {}),
}


def the_docs_loop(name, folder, fuse):
    make, between, options = LOOPS[name]
    continual, hooks = make(), dict.fromkeys(["on_step_begin", "on_train_end"], staticmethod(fuse))
    model, killer = continual.model, type("Killer", (transformers.TrainerCallback,), hooks)
    after_each = []
    for place, number in enumerate((0, 1, 0)):
        model = between(model, place) if between and place else model
        given = {"callbacks": [killer], "eval_dataset": task(number + 10, 2)}
        trainer = trainer_for(continual, task(number), folder, model=model, given=given, **options)
        if name == "whole model":  # It also dies while it writes a checkpoint.
            trainer._save_scaler = fuse
        output = trainer.train(resume_from_checkpoint=True)
        after_each.append((output.global_step, flat(model.parameters())))
    return continual, after_each


@pytest.mark.parametrize("name", LOOPS)
def test_a_run_killed_at_any_moment_and_run_again_ends_as_the_unbroken_one(tmp_path, name):
    whole, wanted = the_docs_loop(name, tmp_path / "whole", counter := Fuse())
    for moment in range(1, counter.calls + 1):
        with pytest.raises(Killed):
            the_docs_loop(name, tmp_path / str(moment), Fuse(moment))
        resumed, after_each = the_docs_loop(name, tmp_path / str(moment), Fuse())
        assert_same_run(resumed, whole)
        assert_equal(after_each, wanted)
    again, _ = the_docs_loop(name, tmp_path / "whole", counter := Fuse())
    assert (again.tasks, counter.calls) == (3, 0)


@pytest.mark.parametrize("function", ["write", "_move"])
def test_a_run_killed_between_two_of_its_files_ends_as_the_unbroken_one(
    tmp_path, monkeypatch, function
):
    original = getattr(trainer_folder, function)

    def run(folder, fuse):
        monkeypatch.setattr(trainer_folder, function, lambda *given: (fuse(), original(*given)))
        return the_docs_loop("merging", folder, Fuse())[0]

    whole = run(tmp_path / "whole", counter := Fuse())
    for moment in range(1, min(counter.calls, 8) + 1):
        with pytest.raises(Killed):
            run(tmp_path / str(moment), Fuse(moment))
        assert_same_run(run(tmp_path / str(moment), Fuse()), whole)


@pytest.mark.parametrize("source", ["its folder", "a copy of its last checkpoint"])
def test_a_new_process_starts_the_next_task_from_the_last_ones_checkpoint(tmp_path, source):
    whole, folder = new_run(ewc=0.1, replay=5), tmp_path / "run"
    trainer_for(whole, task(0), folder).train()
    copy = shutil.copytree(folder / "checkpoint-2", tmp_path / "copy")
    trainer_for(whole, task(1), None).train()
    resumed = new_run(ewc=0.1, replay=5)
    trainer_for(resumed, task(1), folder).train(source == "its folder" or str(copy))
    assert_same_run(resumed, whole)
    with pytest.raises(ValueError, match="would undo it"):
        trainer_for(resumed, task(2), folder).train(str(copy))


@pytest.mark.parametrize("samples", [4, 2], ids=["it is overwritten", "it moves"])
def test_every_call_may_get_the_path_that_the_run_was_started_with(tmp_path, samples):
    tasks, whole, broken = [task(0), task(1, 6), task(2, samples), task(1)], new_run(), new_run()
    for data in tasks:
        trainer_for(whole, data, None).train()
    for data in tasks[:2]:
        trainer_for(broken, data, tmp_path).train()
    for later in ("task-1", "checkpoint-3"):
        shutil.rmtree(tmp_path / later)
    resumed = new_run()
    for data in tasks:
        trainer_for(resumed, data, tmp_path).train(tmp_path / "checkpoint-2")
    assert_same_run(resumed, whole)


def test_another_run_in_the_folder_is_set_aside_and_never_resumed(tmp_path):
    other = new_run(ewc=0.1)
    for number in range(2):
        trainer_for(other, task(number), tmp_path, learning_rate=0.5).train()
    trainer_for(whole := new_run(ewc=0.1), task(0), tmp_path).train()
    trainer_for(whole, task(1), None).train()
    resumed = new_run(ewc=0.1)
    for number in range(2):
        trainer_for(resumed, task(number), tmp_path).train(True)
    assert_same_run(resumed, whole)
    assert (tmp_path / "replaced-1" / "task-1" / "model.safetensors").is_file()


def test_a_task_ends_on_the_best_model_and_is_scored_there(tmp_path):
    continual, given = new_run(ewc=0.1, scores=True), {"eval_dataset": task(1)}
    trainer = trainer_for(continual, task(0), tmp_path, given=given, num_train_epochs=3, **BEST)
    trainer.train()
    assert trainer.state.best_global_step < 6
    assert_equal(continual.state_dict()["ewc"]["anchors"], dict(continual.model.named_parameters()))
    assert continual.report() == {
        "loss": {"matrix": [[best := trainer.state.best_metric]], "final": best, "forgetting": None}
    }


def test_packed_batches_train_and_are_remembered_as_rows_are():
    flattening = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    runs = []
    for collator in (transformers.default_data_collator, flattening):
        runs.append(continual := new_run(ewc=1.0, replay=3, fisher_kind="empirical"))
        continual.model.config.use_cache = False  # With a cache the model ignores the packing.
        for number in range(2):
            given = {"data_collator": collator}
            trainer_for(continual, task(number), None, given=given, optim="sgd").train()
        assert list(map(len, continual.state_dict()["memory"])) == [2, 1]
    start = flat(new_run().model.parameters())
    assert relative_error(*(flat(run.model.parameters()) - start for run in runs)) < 1e-4


@pytest.mark.parametrize("between", [add_an_adapter, merge_and_start_afresh])
def test_ewc_on_a_fresh_adapter_is_refused_and_keeps_its_fisher(between):
    continual = new_run(lora_config(), ewc=1.0)
    trainer_for(continual, task(0), None).train()
    covered, model = continual.penalty.coverage(), between(continual.model, 1)
    with pytest.raises(ValueError, match="covers no trained parameter"):
        trainer_for(continual, task(1), None, model=model).train()
    assert continual.penalty.coverage() == covered


def test_ewc_holds_an_adapter_that_was_merged_only_for_a_while():
    continual = Continual(peft.get_peft_model(llama().bfloat16(), lora_config()), ewc=1.0, **NEXT)
    for number in range(2):
        trainer_for(continual, task(number), None).train()
        continual.model.merge_adapter()
        continual.model.unmerge_adapter()
    assert (continual.tasks, len(continual.penalty.coverage())) == (2, 4)


def test_a_merged_run_cannot_resume_without_its_merges(tmp_path):
    the_docs_loop("merging", tmp_path, Fuse())
    with pytest.raises(ValueError, match="another base weight"):
        trainer_for(LOOPS["merging"][0](), task(2), tmp_path).train(True)


@pytest.mark.parametrize("between", [None, add_an_adapter, merge_and_start_afresh])
def test_o_lora_adds_the_gradient_of_its_penalty(between):
    """B starts at zero, so in a task's first step nothing else moves A."""
    continual, seen = new_run(lora_config(), olora=0.5), []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            trained = (x.down for x in loras_of(model) if x.down.requires_grad)
            seen.append([(down.detach().clone(), down.grad.clone()) for down in trained])

    model, ended = continual.model, []
    for number in range(3):
        model = between(model, number) if between and number else model
        options = {"given": {"callbacks": [Watch]}, "max_grad_norm": 0}
        trainer_for(continual, task(number), None, model=model, **options).train()
        ended.append([x.down.detach().clone() for x in loras_of(model) if x.down.requires_grad])
    for (down, grad), *earlier in zip(seen[4], *ended[:2], strict=True):
        old = torch.cat(earlier)
        torch.testing.assert_close(grad, 0.5 * (down @ old.T).sign() @ old)
    if between is None:
        assert model.active_adapters == ["default", "task_1", "task_2"]
        assert_equal([x.down for x in loras_of(model) if x.adapter == "default"], ended[0])


def test_o_loras_penalty_is_the_rank_for_equal_rows_and_0_for_orthogonal_ones():
    rows, penalty = torch.linalg.qr(torch.randn(6, 6)).Q, ck.objective.orthogonality_penalty
    assert penalty([rows[:3]], [rows[:3]]) == pytest.approx(3, abs=1e-5)
    assert penalty([rows[:3]], [rows[3:]]) == pytest.approx(0, abs=1e-5)


def test_infloras_change_cannot_reach_the_earlier_tasks_basis():
    continual = new_run(lora_config(), inflora=0.7)
    trainer_for(continual, task(0), None).train()
    bases = continual.state_dict()["inflora"]
    trainer_for(continual, task(1), None).train()
    new = [lora for lora in loras_of(continual.model) if lora.adapter == "task_1"]
    assert len(new) == 2
    for lora in new:
        change = lora.up @ lora.down
        assert len(bases[lora.layer])
        assert (change @ bases[lora.layer].T).norm() < 1e-5 * change.norm()
        torch.testing.assert_close(lora.down @ lora.down.T, torch.eye(2) / 3)


def test_a_classifiers_head_trains_on_under_each_new_adapter():
    config = lora_config(task_type="SEQ_CLS", target_modules=["query"])
    model, heads = peft.get_peft_model(bert("SequenceClassification"), config), []
    continual = Continual(model, olora=0.5)
    for number in range(2):
        trainer_for(continual, [row | {"labels": number} for row in task(number)], None).train()
        heads.append(flat(model.classifier.modules_to_save["default"].parameters()))
    assert not torch.equal(*heads)
    ids = torch.tensor([[1, 2, 3]])
    logits = model.eval()(input_ids=ids).logits
    torch.testing.assert_close(model.merge_and_unload()(input_ids=ids).logits, logits)


def test_adapter_methods_need_an_adapter():
    with pytest.raises(ValueError, match="need a peft model"):
        trainer_for(new_run(olora=0.5), task(0), None).train()
