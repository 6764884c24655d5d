"""A sweep takes earlier results only if they are of its options, its data and its weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm

from cltrain import runner
from cltrain.cli import main
from cltrain.errors import RunError
from tests.cltrain.experiments import as_folders, save_image

RUN = ["run", "--seeds", "0,1", "--tasks", "2", "--epochs", "1", "--method", "er", "--out", "out"]


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch, arrays):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **arrays)


def files():
    return {file: file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}


@pytest.mark.parametrize("key", ["x_train", "y_train", "x_test", "y_test", "class_names"])
def test_changed_arrays_are_refused_until_overwrite(arrays, capsys, key):
    command = [*RUN, "--dataset", "data.npz"]
    assert main(command) == 0
    before = files()
    np.savez_compressed("data.npz", **arrays)  # Other bytes, and the same data.
    assert main(command) == 0
    changed = list("abcdef") if key == "class_names" else np.roll(arrays[key], 1, 0)
    np.savez("data.npz", **arrays | {key: changed})
    assert main([*command, "--seeds", "2,1"]) == 2
    assert "the data of data.npz has changed since the run in out/seed-1" in capsys.readouterr().err
    assert files() == before
    assert main([*command, "--overwrite"]) == main(command) == 0
    assert files() != before


def test_a_changed_image_is_found_also_without_the_checkpoints(arrays, capsys):
    rows = as_folders(Path("images"), {key: values[:24] for key, values in arrays.items()})
    assert main(command := [*RUN, "--dataset", "images"]) == 0
    for file in Path("out").rglob("*.pt"):
        file.unlink()
    assert main(command) == 0
    save_image(Path("images", rows[0][0]), 255 - arrays["x_train"][0])
    assert main(command) == 2
    assert "the data of images has changed" in capsys.readouterr().err


def test_changed_first_weights_are_refused(capsys):
    def save():
        safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), "first.safetensors")

    flags = "--model test_vit --weights first.safetensors --image-size 32 --method ncm --seeds 0"
    command = [*RUN, "--dataset", "data.npz", "--train-per-class", "2", *flags.split()]
    save()
    assert main(command) == main(command) == 0
    save()
    assert main(command) == 2
    assert "the model's weights have changed" in capsys.readouterr().err


def test_a_folder_from_before_notes_and_newer_options_is_taken(capsys):
    assert main(command := [*RUN, "--dataset", "data.npz"]) == 0
    for file in Path("out").rglob("request.json"):
        newer = "start", "weight_files", "wandb", "mlflow", "mean", "first_milestones"
        request = json.loads(file.read_bytes())
        file.write_text(json.dumps({k: v for k, v in request.items() if k not in newer}))
        file.with_name("sweep-note.json").unlink()
    assert main(command) == 0
    assert capsys.readouterr().err.count("done already") == 2


def test_a_run_that_fails_does_not_stop_the_others_and_is_tried_again(monkeypatch, capsys):
    execute = runner.execute

    def failing(request, **others):
        if request.out.name == "seed-0":
            raise RunError("out of memory")
        return execute(request, **others)

    monkeypatch.setattr(runner, "execute", failing)
    assert main(command := [*RUN, "--dataset", "data.npz"]) == 1
    assert "2, 1 failed" in capsys.readouterr().out
    monkeypatch.setattr(runner, "execute", execute)
    assert main(command) == 0
    assert capsys.readouterr().err.count("done already") == 1


def test_other_seeds_of_other_options_are_another_sweep(capsys):
    assert main(command := [*RUN, "--dataset", "data.npz"]) == 0
    before = files()
    for flags in (["--seeds", "2"], ["--seeds", "0", "--overwrite"]):
        assert main([*command, "--lr", "0.01", *flags]) == 2
        assert "another sweep: out has runs for lr 0.03, not 0.01" in capsys.readouterr().err
    assert files() == before
    assert main([*command, "--seeds", "2"]) == 0


def test_a_sweep_may_grow_but_not_move_in_with_another(capsys):
    def sweep(methods):
        Path("s.yaml").write_text(f"dataset: data.npz\nsteps: 1\nsweep: {{method: [{methods}]}}")
        return main(["run", "--config", "s.yaml", "--out", "out"])

    assert sweep("er") == 0
    assert sweep("der") == 2
    assert "such as method=er" in capsys.readouterr().err
    assert sweep("der, er") == 0


def test_a_sweep_that_has_only_just_started_holds_its_folder(monkeypatch, capsys):
    command, execute, codes = [*RUN, "--dataset", "data.npz"], runner.execute, []

    def with_a_rival(request, **others):
        monkeypatch.setattr(runner, "execute", execute)
        codes.append(main([*command, "--seeds", "7", "--lr", "0.01"]))
        return execute(request, **others)

    monkeypatch.setattr(runner, "execute", with_a_rival)
    assert (main(command), codes) == (0, [2])
    assert "holds another sweep" in capsys.readouterr().err
    assert sorted(file.name for file in Path("out").iterdir()) == ["seed-0", "seed-1"]


def test_edited_code_is_refused_and_an_edited_comment_is_not(capsys):
    Path("edited_weight.py").write_text("WEIGHT = 1\n")
    source = "import cltrain, edited_weight\nclass Mine(cltrain.Strategy):\n    stores = True\n"
    (file := Path("edited_method.py")).write_text(source)
    assert main(command := [*RUN, "--dataset", "data.npz", "--method", f"{file}:Mine"]) == 0
    file.write_text(f"# A comment.\n{source}")
    assert main(command) == 0
    file.write_text(source.replace("True", "False"))
    assert main([*command, "--seeds", "0,1,2"]) == 2
    assert "the code of edited_method was edited" in capsys.readouterr().err
    file.write_text(source)
    Path("edited_weight.py").write_text("WEIGHT = 2\n")
    assert main([*command, "--seeds", "2"]) == 2
    assert "the code of edited_weight was edited" in capsys.readouterr().err
    assert not Path("out/seed-2").exists()
