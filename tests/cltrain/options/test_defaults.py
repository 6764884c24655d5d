"""Defaults follow the data, and never a flag that only concerns speed or memory."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data

import cltrain
from cltrain.data.augment import Transform
from cltrain.data.read import manifest
from cltrain.errors import Notice
from cltrain.options import defaults
from cltrain.options.presets import PRESETS
from cltrain.options.run import Config
from cltrain.options.text import read_text
from cltrain.store import checkpoint
from cltrain.strategy.resolving import resolve_for_data as resolve
from tests.cltrain.experiments import save_image
from tests.cltrain.models.test_pretrained import as_transformers_saves_it

DINO = "facebook/dinov2-small"
OF_SPEED = {"batch_size": 16, "eval_batch_size": 8, "accumulate": 2, "replay_size": 4}
OF_SPEED |= {"precision": "bf16", "compile": True, "channels_last": True, "fused": True}
OF_SPEED |= {"stream": True, "workers": 2, "image_size": 112, "graph": False, "crop_share": 0.9}
OF_SPEED |= {"analyze": True, "augment": False, "refresh": "none", "checkpoint_every": 0}


def photos(folder, shape=(48, 64, 3), count=5):
    for number in range(2 * count):
        pixels = np.random.default_rng(number).integers(0, 99, shape) + 150 * (number % 2)
        save_image(folder / "ab"[number % 2] / f"{number}.png", pixels.astype(np.uint8))
    return folder


@pytest.mark.parametrize("flag", OF_SPEED)
def test_a_flag_of_speed_or_memory_changes_no_default(tmp_path, flag):
    options = {"dataset": photos(tmp_path, count=1)}
    usual, flagged = (resolve(options | more).flat() for more in ({}, {flag: OF_SPEED[flag]}))
    assert (usual["model"], usual["method"], usual["method.train_first"]) == (DINO, "ncm", False)
    changed = {key for key in usual | flagged if usual.get(key) != flagged.get(key)}
    assert changed <= {flag, "replay_size"}  # It is the batch size unless it is given.


def test_an_option_of_training_gets_a_method_that_trains():
    assert resolve({"model": DINO, "epochs": 2}).config.method == "derpp"


@pytest.mark.parametrize(
    ("shape", "of_files", "of_arrays"),
    [
        ((32, 32, 3), DINO, "mlp"),
        ((28, 28), "mlp", "mlp"),
        ((64, 90), DINO, DINO),
        ((90, 64, 3), DINO, DINO),
    ],
)
def test_photos_get_a_pretrained_model_however_they_come(tmp_path, shape, of_files, of_arrays):
    folder, pair = photos(tmp_path / "a", shape, 1), (np.zeros((2, *shape), np.uint8), [0, 1])
    (tmp_path / "list.csv").write_text("path,label\na/a/0.png,x\n")
    np.savez(tmp_path / "data.npz", x=pair[0], y=pair[1])
    paths = folder, tmp_path / "list.csv", tmp_path / "data.npz"
    found = [resolve({"dataset": path}).config.model for path in paths]
    objects = data.Subset([(Image.fromarray(pair[0][0]), 0)], [0]), pair
    found += [resolve({}, (), given).config.model for given in objects]
    assert found == [of_files, of_files, of_arrays, of_files, of_arrays]
    assert resolve({"dataset": folder, "model": "mlp"}).config.model == "mlp"


def test_a_folder_of_photos_with_no_option(tmp_path, monkeypatch):
    from cltrain import runner

    as_transformers_saves_it(tmp_path, "dinov2")
    for module in (defaults, runner):
        monkeypatch.setattr(module, "PHOTO_MODEL", str(tmp_path))
    with pytest.warns(Notice, match="these images get the pretrained model"):
        results = cltrain.run(dataset=photos(tmp_path / "photos"), device="cpu")
    assert (results["config"]["method"], results["summary"]["accuracy"]) == ("ncm", 100)
    (tmp_path / "config.json").unlink()
    with pytest.warns(Notice), pytest.raises(cltrain.InputError, match="--model convnet"):
        cltrain.run(dataset=tmp_path / "photos", device="cpu")


def table(count=600):
    """Columns in units of their own. The classes lie along one line, so angles say little."""
    random, labels = np.random.default_rng(0), np.arange(count) % 6
    columns = 4 * labels[:, None] + random.normal(size=(count, 4))
    return columns * [6, 0.01, 0.001, 300] + [50, 0.5, 0, 4000], labels


@pytest.mark.parametrize("method", ["ncm", "slda", "fecam", "ranpac"])
def test_frozen_methods_take_feature_vectors_as_they_are(method):
    options = {"method_options": {"width": 500}} if method == "ranpac" else {}
    results = cltrain.run(dataset=table(), method=method, device="cpu", **options)
    assert (results["config"]["model"], results["steps"]) == ("identity", 0)
    assert results["summary"]["accuracy"] > 95


def test_vectors_are_standardized_but_a_stored_run_stays_as_it_was(tmp_path):
    inputs, labels = table(60)
    options = {"dataset": (inputs / 4000, labels), "steps": 1, "device": "cpu"}
    assert cltrain.run(**options)["config"]["standardize"]
    assert not cltrain.run(model=torch.nn.Linear(4, 6), **options)["config"]["standardize"]
    cltrain.run(standardize=False, out=tmp_path, **options)
    stored = checkpoint.read(tmp_path)
    stored["options"]["asked"]["standardize"] = None  # as the last release wrote it
    checkpoint.write(stored, tmp_path)
    assert not cltrain.run(resume=True, out=tmp_path, **options)["config"]["standardize"]


def test_nearly_black_images_are_learned(arrays):
    dark = {key: own // 32 if key.startswith("x") else own for key, own in arrays.items()}
    with pytest.warns(Notice, match="nearly black"):
        assert cltrain.run(dataset=dark, tasks=1)["summary"]["accuracy"] > 90


def test_a_column_that_wakes_up_late_is_not_blown_up():
    first = torch.cat([torch.randn(200, 3), torch.zeros(200, 1)], 1)
    first[0, 3] = 1e-4
    scaled = Transform(first, Config(standardize=True), 0).plain(torch.ones(1, 4))
    assert 0.8 < scaled[0, 3] < 1.25


@given(st.sampled_from(["crop-flip", "brightness", "resized-crop"]), st.booleans(), st.booleans())
def test_images_are_mirrored_only_with_flip(policy, flip, as_floats):
    ramps = (8 * torch.arange(32) + 4).byte().expand(64, 3, 32, 32).contiguous()
    ramps = ramps / 255 if as_floats and policy != "brightness" else ramps
    config = Config(augment=True, augment_policy=policy, flip=flip, standardize=False)
    images = Transform(ramps, config, 0).augmented([ramps], [None])
    assert bool((images[:, 0, 16, 10] > images[:, 0, 16, 21]).any()) == flip


def test_only_named_data_and_presets_are_mirrored_unasked(arrays):
    def flips(**options):
        results = cltrain.run(method="finetune", steps=1, augment=True, tasks=1, **options)
        return results["config"]["flip"] is not False

    assert not flips(dataset=arrays)
    assert flips(dataset="fashion-sample")
    assert flips(dataset=arrays, preset="mnist-finetune")
    assert flips(dataset=arrays, flip=True)


@pytest.mark.parametrize("options", [{"method": "er"}, {"method": "ewc", "refresh": "diagonal"}])
def test_padding_changes_no_prediction(tmp_path, options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=50, num_labels=4, intermediate_size=8, initializer_range=0.3, **sizes
    )
    labels = np.arange(40) % 4
    ids = 1 + 10 * labels[:, None] + np.random.default_rng(0).integers(0, 10, (40, 3))
    model, fresh = (transformers.BertForSequenceClassification(config) for _ in range(2))
    padded = np.pad(ids, ((0, 0), (0, 5)))
    cltrain.run(model=model, dataset=(padded, labels), steps=2, out=tmp_path, **options)
    assert not model._forward_pre_hooks
    found = cltrain.load(tmp_path, model=fresh).model(torch.tensor(padded)).logits
    torch.testing.assert_close(found, model.eval()(torch.tensor(ids)).logits)


def labels_in(folder, text, **options):
    for name in ("a.png", "b.png", "c.png"):
        (folder / name).touch()
    (folder / "list.csv").write_text(text)
    return [entry.label for entry in manifest.read(folder / "list.csv", **options).entries]


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("path,species,note\na.png,oak,x\nb.png,train,y", None),
        ("filename,oak,train\na.png,1,0\nb.png,0,1", None),
        ("Trees\n\nid,Foto,oak,train,is_valid\n7,a.png,1.0,,1\n8,b.png,0.0,1.0,0", None),
        ("Foto,Notiz,Art\na.png,x,oak\nb.png,y,train", "art"),
        ("path,label,Fine kind\na.png,x,oak\nb.png,x,train", "Fine kind"),
    ],
)
def test_a_header_in_the_users_own_words(tmp_path, text, column, separator):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Notice)
        found = labels_in(tmp_path, text.replace(",", separator), label_column=column)
    assert found == ["oak", "train"]


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("path,note\na.png,blurred\nb.png,fine", None, r"\(path, note\).*--label-column"),
        ("img,who,when\na.png,x,1\nb.png,y,2", None, r"\(img, who, when\).*--label-column"),
        ("path,oak,elm\na.png,1,0\nb.png,1,1\nc.png,0,1", None, "line 3 marks oak, elm"),
        ("path,oak,elm\na.png,1,0\nb.png,0,0\nc.png,0,1", None, "line 3 marks no class"),
        ("path,oak,elm\n-,g,kg\na.png,1,0\nb.png,0,1\nc.png,0,1", None, "line 2 marks no class"),
        ("path,oak,elm\na.png,1e0,?\nb.png,0,1\nc.png,0,1", None, r"line 2 has \? where"),
        ("path,label\na.png,x", "kind", "which are path, label"),
        ("a.png,x", "kind", "needs a header row"),
    ],
)
def test_no_column_is_taken_for_labels_on_a_guess(tmp_path, text, column, message):
    with pytest.raises(cltrain.InputError, match=message):
        labels_in(tmp_path, text, label_column=column)


def test_a_stored_run_still_reads_its_manifest_of_two_columns(tmp_path):
    assert labels_in(tmp_path, "path,kind\na.png,x\nb.png,y", revision=2) == ["x", "y"]


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({"lr": "0.01"}, 1e-5),
        ({"lr": 1e-3, "optimizer": "adam", "method": "ewc"}, 1e-5),
        ({"preset": "cifar100-derpp-500"}, 1e-5),  # a recipe for training from scratch
        ({"lr": 0.01, "backbone_lr": 1e-4}, 1e-4),
        ({"lr": "0.01", "backbone_lr": 0.01}, None),
        ({"lr": 5e-6}, None),
        ({"lr": 0.01, "freeze": True}, None),
        ({"lr": 0.01, "lora": 4}, None),
        ({"lr": 0.01, "weights": "random"}, None),
        ({"lr": 0.01, "method": "slca"}, None),
    ],
    ids=str,
)
def test_a_learning_rate_does_not_reach_a_pretrained_backbone_unasked(options, rate):
    assert resolve({"model": DINO} | options).config.backbone_lr == rate


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_keeps_the_rates_of_its_recipe(preset):
    assert resolve({"preset": preset}).config.backbone_lr is None


@given(st.text("aé,ü€–ß猫ж🐈Ã©\n", min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_is_never_taken_for_another_encoding(tmp_path_factory, text, encoding):
    (file := tmp_path_factory.getbasetemp() / "text").write_bytes(text.encode(encoding))
    assert read_text(file) == text
