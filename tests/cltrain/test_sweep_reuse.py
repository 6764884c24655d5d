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
