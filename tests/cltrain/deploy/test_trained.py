"""Using a result: predictions, and further tasks."""

import contextlib
import fractions
import io
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import cltrain
from cltrain.cli import main
from cltrain.errors import Notice
from cltrain.store import results
from tests.cltrain.experiments import FROZEN, METHODS, as_folders, of_classes, suited
from tests.cltrain.store.test_resume import ending

NAMES = ["bird", "café", "cat, tabby", "dog", "fox", "猫"]
BASE = {"epochs": 2, "batch_size": 8, "buffer_size": 36, "train_per_class": 12, "device": "cpu"}

# These start afresh, or are meant for features that are already good.
LONGER = {"gdumb": {"epochs": 16}, "slca": {"lr": 0.1, "method.backbone_factor": 0.3}}
LONGER |= {"erace": {"epochs": 4}}  # Its new rows start in random directions.
LONGER |= {"foster": {"epochs": 8}}  # It learns a new task by distillation.
# The default weights of the ETF terms suit thousands of steps.
LONGER |= {key: {"method.align": 5, "method.distill": 5} for key in ["nct", "pronc"]}


def score(trained, arrays):
    return 100 * np.mean(
        np.array(trained.predict(arrays["x_test"])) == arrays["y_test"].astype(str)
    )


@pytest.mark.parametrize(
    "case",
    [{"method": name} for name in METHODS]
    + [{"method": "derpp", "add": "pronc", "refresh": "kfac", "momentum": 0.5, "analyze": True}],
    ids=lambda case: "-".join(map(str, case.values())),
)
def test_every_method_predicts_as_it_was_scored_and_goes_on_to_a_new_task(arrays, tmp_path, case):
    np.savez(tmp_path / "old.npz", **(old := of_classes(arrays, range(4))))
    options = suited(BASE | case | LONGER.get(case["method"], {}))
    first = cltrain.run(dataset=tmp_path / "old.npz", tasks=2, out=tmp_path / "first", **options)
    trained = cltrain.load(tmp_path / "first", device="cpu")
    assert score(trained, old) == pytest.approx(first["summary"]["class_il"])
    before, terms = ending(tmp_path / "first"), options.get("terms", ())
    second = trained.learn(of_classes(arrays, [4, 5]), out=tmp_path / "second", terms=terms)
    assert second["classes"] == [["0", "1"], ["2", "3"], ["4", "5"]]
    assert second["accuracy"]["class_il"][:2] == first["accuracy"]["class_il"]
    assert score(trained, arrays) == pytest.approx(second["summary"]["class_il"])
    if not (METHODS[case["method"]].own_head or "add" in case):  # a random ViT learns little
        assert second["accuracy"]["task_il"][-1][-1] > 70
    assert ending(tmp_path / "first") == before
    assert results.read(tmp_path / "second" / "results.json") == second
    expected = ending(tmp_path / "second")
    (tmp_path / "second" / "checkpoint.pt").unlink()
    if case["method"] not in FROZEN:  # they have no epoch to go back to
        cltrain.run(
            dataset=of_classes(arrays, [4, 5]), out=tmp_path / "second", resume=True, terms=terms
        )
        assert ending(tmp_path / "second") == expected


def test_without_the_old_data_it_still_learns_and_remembers(arrays, tmp_path):
    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 4))

    options = BASE | {"method": "er", "epochs": 30, "lr": 0.1, "tasks": 1}
    cltrain.run(
        model=network(), dataset=of_classes(arrays, range(4)), out=tmp_path / "a", **options
    )
    with pytest.raises(cltrain.InputError, match="pass a new Sequential as model="):
        cltrain.load(tmp_path / "a")
    with pytest.raises(cltrain.InputError, match="does not fit this model"):
        cltrain.load(tmp_path / "a", model=nn.Sequential(nn.Flatten(), nn.Linear(64, 4)))
    trained = cltrain.load(tmp_path / "a", model=network())
    for label, out in ((4, "b"), (5, "c")):
        with pytest.warns(Notice, match="their tasks are not scored"):
            outcome = trained.learn(of_classes(arrays, [label]), out=tmp_path / out)
    assert (outcome["classes"], outcome["unscored_classes"]) == ([["5"]], [list("0123"), ["4"]])
    assert score(cltrain.load(tmp_path / "c", model=network()), arrays) > 90


@pytest.mark.parametrize("gone", [0, 1])
def test_the_tasks_whose_data_remains_are_scored_and_not_learned_again(arrays, tmp_path, gone):
    files = [np.str_(tmp_path / f"{task}.npz") for task in range(3)]
    for task, file in enumerate(files):
        np.savez(file, **of_classes(arrays, [2 * task, 2 * task + 1]))
    first = cltrain.run(dataset=files[0], method="er", tasks=1, out=tmp_path / "a", **BASE)
    trained = cltrain.load(tmp_path / "a")
    before = trained.learn(files[1], out=tmp_path / "b")["accuracy"]["class_il"]
    (tmp_path / f"{gone}.npz").unlink()
    with pytest.warns(Notice, match=f"{gone}.npz does not exist"):
        last = trained.learn(files[2], out=tmp_path / "c")
    classes, kept = [["0", "1"], ["2", "3"]], 1 - gone
    assert (last["classes"], last["steps"]) == ([classes[kept], ["4", "5"]], 3 * first["steps"])
    assert last["unscored_classes"] == [classes[gone]]
    earlier, latest = last["accuracy"]["class_il"]
    assert earlier == [before[kept][kept]]
    assert latest[0] == pytest.approx(score(trained, of_classes(arrays, [2 * kept, 2 * kept + 1])))
    assert cltrain.run(out=tmp_path / "c", resume=True)["accuracy"] == last["accuracy"]


def test_classes_that_are_renamed_or_come_again_are_told(arrays, tmp_path):
    old = of_classes(arrays, range(4))
    cltrain.run(dataset=old, out=tmp_path / "a", **BASE)
    with pytest.raises(cltrain.InputError, match="class 0 is now called bird"):
        cltrain.run(dataset=old | {"class_names": NAMES}, out=tmp_path / "a", resume=True)
    with pytest.warns(Notice, match=r"\(0, 1, 2, 3\) are taken as those that the run has learned"):
        cltrain.load(tmp_path / "a").learn(arrays, out=tmp_path / "b")


class Noted(nn.Linear):
    def get_extra_state(self):
        return fractions.Fraction(1, 3)


def test_a_state_that_would_not_load_is_told_before_training(arrays, tmp_path):
    with pytest.warns(Notice, match="holds fractions.Fraction"):
        cltrain.run(
            model=nn.Sequential(nn.Flatten(), Noted(64, 6)), dataset=arrays, out=tmp_path, **BASE
        )


def test_the_commands_learn_a_folder_that_was_added_and_name_its_images(arrays, tmp_path, capsys):
    data, first, second = (str(tmp_path / name) for name in ("data", "first", "second"))
    as_folders(tmp_path / "data", of_classes(arrays, range(4)), NAMES, [""])
    assert main(["run", "--dataset", data, "--tasks=2", "--epochs=20", "--out", first]) == 0
    assert main(["run", "--continue-from", first, "--out", second]) == 2
    assert "has no class that the run has not learned" in capsys.readouterr().err
    as_folders(tmp_path / "data", of_classes(arrays, [4, 5]), NAMES, [""])
    assert main(["run", "--continue-from", first, "--out", second, "--lr", "0.05"]) == 0
    assert cltrain.load(second).results["classes"] == [NAMES[:2], NAMES[2:4], NAMES[4:]]
    shutil.rmtree(data)
    as_folders(tmp_path / "new", arrays, NAMES)
    larger = tmp_path / "larger.JPG"
    Image.fromarray(arrays["x_test"][5, ..., 0]).resize((90, 90), Image.NEAREST).convert(
        "RGB"
    ).save(larger)
    np.save(tmp_path / "two.npy", arrays["x_test"][:2])
    capsys.readouterr()
    assert (
        main(["predict", second, str(larger), f"{tmp_path}/two.npy", f"{tmp_path}/new/test/café"])
        == 0
    )
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [name for _, name in lines] == ["猫", "bird", "café", *["café"] * 10]
    assert [file for file, _ in lines[:2]] == [str(larger), f"{tmp_path}/two.npy[0]"]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as narrow:
        assert main(["predict", second, str(larger)]) == 0
    assert narrow.detach().getvalue().endswith(b"\t\\u732b\n")
    assert main(["predict", second, str(tmp_path / "absent.png")]) == 2
    assert "absent.png does not exist" in capsys.readouterr().err


def test_predictions_take_what_training_took_and_name_anything_else(arrays, tmp_path):
    cltrain.run(dataset=arrays, out=tmp_path, **BASE)
    trained, images = cltrain.load(tmp_path), arrays["x_test"]
    expected = trained.predict(images)
    assert trained.predict(torch.tensor(images).permute(0, 3, 1, 2), batch_size=7) == expected
    assert trained.predict([Image.fromarray(own[..., 0]) for own in images]) == expected
    assert (trained.predict(images[0]), trained.predict([])) == (expected[:1], [])
    assert trained.predict(images / 255) == expected
    with pytest.raises(
        cltrain.InputError, match=r"learned from torch.uint8 samples of \(1, 8, 8\)"
    ):
        trained.predict(images[:, 1:])
    with pytest.raises(cltrain.InputError, match="arrays of one shape"):
        trained.predict([images[0], images[0, 1:]])


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        ([2, 3], {}, "has no class that the run has not learned, and no new training sample"),
        ([4, 5], {"buffer_size": 9}, "--buffer-size was 36, and is now 9"),
        ([4, 5], {"out": "first", "overwrite": True}, "keeps the finished run"),
    ],
)
def test_what_cannot_follow_a_run_is_named(
    arrays, tmp_path, monkeypatch, classes, options, message
):
    monkeypatch.chdir(tmp_path)
    cltrain.run(dataset=of_classes(arrays, range(4)), out="first", **BASE)
    with pytest.raises(cltrain.InputError, match=message):
        cltrain.run(dataset=of_classes(arrays, classes), continue_from="first", **options)


def test_a_domain_run_goes_on_to_the_domains_of_a_longer_one(tmp_path):
    options = BASE | {"method": "ewc", "scenario": "permuted", "test_per_class": 5}
    cltrain.run(tasks=2, out=tmp_path, **options)
    assert (
        cltrain.run(continue_from=tmp_path)["accuracy"]
        == cltrain.run(tasks=3, **options)["accuracy"]
    )


FACTORIES = """
from torch import nn
def sized(outputs): return nn.Sequential(nn.Flatten(), nn.Linear(784, outputs))
def keyword(width=784, num_classes=1000): return sized(num_classes)
def fixed(): return sized(10)
def needy(first, second): pass
def forgetful(): pass
"""


def test_a_factory_is_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "own_nets.py").write_text(FACTORIES)
    for name in ("sized", "keyword", "fixed"):
        cltrain.run(model=f"own_nets:{name}", out=name, **BASE)
        assert cltrain.load(name).model[1].weight.shape == (10, 784)
    for name, message in (
        ("needy", "number of classes"),
        ("forgetful", "NoneType"),
        ("x", "cannot be imported"),
    ):
        with pytest.raises(cltrain.InputError, match=message):
            cltrain.run(model=f"own_nets:{name}")


def test_tensorboard_gets_the_loss_and_the_accuracies(arrays, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    outcome = cltrain.run(dataset=arrays, out=tmp_path, tensorboard=True, tasks=3, **BASE)
    log = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [own.step for own in log.Scalars("loss")] == [3, 6, 9, 12, 15, 18]
    assert log.Scalars("class_il")[-1].value == pytest.approx(outcome["summary"]["class_il"])
