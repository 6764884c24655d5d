"""The same pictures reach a model as the same numbers, however they were stored."""

import shutil
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils import data

import cltrain
from cltrain import models
from cltrain.data.convert.arrays import mapped_to_file
from cltrain.data.convert.sample_format import ModelNeeds
from cltrain.data.dataset import Dataset
from cltrain.data.read import sources, unlabelled
from cltrain.errors import Notice
from cltrain.options.run import Config
from tests.cltrain.experiments import save_image

QUICK = {"method": "finetune", "tasks": 1, "epochs": 1, "device": "cpu"}
ENCODINGS = {
    "floats to 255": lambda x: x.astype(np.float32),
    "floats to 1": lambda x: x / 255,
    "halves to 1": lambda x: (x / 255).astype(np.float16),
    "16 bits": lambda x: x.astype(np.uint16) * 257,
    "big-endian": lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
    "int64": lambda x: x.astype(np.int64),
}
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def load(path, **options):
    return sources.load(Config(dataset=str(path), **options))


def with_inputs(arrays, change):
    return {key: change(value) if key[0] == "x" else value for key, value in arrays.items()}


@settings(max_examples=60)
@given(
    encoding=st.sampled_from(list(ENCODINGS)),
    channels=st.sampled_from([1, 3]),
    channels_last=st.booleans(),
    container=st.sampled_from(["npz", "arrays", "Dataset"]),
    seed=st.integers(0, 100),
)
def test_any_encoding_gives_the_bytes(
    tmp_path_factory, encoding, channels, channels_last, container, seed
):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, channels, 8, 9), np.uint8)
    x, y = ENCODINGS[encoding](pixels), np.arange(4) % 2
    x = x.transpose(0, 2, 3, 1) if channels_last else x
    if container == "npz":
        np.savez(
            file := tmp_path_factory.mktemp("npz") / "a.npz",
            x_train=x,
            y_train=y,
            x_test=x,
            y_test=y,
        )
        dataset = load(file)
    elif container == "arrays":
        dataset = sources.load(Config(), (x, y, x, y))
    else:
        x = x.astype(x.dtype.newbyteorder("="))
        dataset = sources.load(Config(), [data.TensorDataset(torch.tensor(x), torch.tensor(y))] * 2)
    if (encoding, container) != ("halves to 1", "Dataset"):
        assert np.array_equal(dataset.train.inputs, pixels)
    one = unlabelled.samples(x[0], dataset.format).inputs
    assert torch.equal(one, dataset.train.inputs[:1])


@given(st.lists(st.binary(max_size=30), max_size=5))
def test_a_mapped_file_holds_the_pieces(pieces):
    assert mapped_to_file(pieces).tobytes() == b"".join(pieces)


def test_flat_rows_and_masks_are_images_too():
    rows, y = np.stack([RAMP.ravel()] * 4), np.arange(4) % 2
    with pytest.warns(Notice, match="flattened images, with the range 0 to 255"):
        assert np.array_equal(Dataset.from_arrays((rows.astype(int), y)).train.inputs, rows[:2])
    masks = rows.reshape(4, 16, 16) > 99
    assert np.array_equal(Dataset.from_arrays((masks, y)).train.inputs[:, 0], 255 * masks[:2])


def test_finer_images_keep_their_shades_and_get_the_defaults_of_bytes(tmp_path):
    x, y = np.random.default_rng(0).uniform(0, 255, (20, 8, 8, 3)), np.arange(20) % 2
    stored = Dataset.from_arrays((x, y, x, y)).train.inputs
    torch.testing.assert_close(stored, torch.tensor(x / 255).permute(0, 3, 1, 2).float())
    config = cltrain.run(dataset=(x, y), out=tmp_path, **QUICK)["config"]
    assert (config["standardize"], config["augment"]) == (True, True)
    trained, pixels = cltrain.load(tmp_path, device="cpu"), x.astype(np.uint8)
    expected = trained.predict_proba(pixels / 255)
    torch.testing.assert_close(trained.predict_proba(list(map(Image.fromarray, pixels))), expected)
    torch.testing.assert_close(trained.classifier(torch.tensor(pixels).float()), expected)
    with pytest.raises(cltrain.InputError, match="without standardizing"):
        trained.predict((x - 128) / 64)


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [
        ("u2", 65535, "png"),
        ("u2", 4095, "png"),
        ("u2", 255, "png"),
        ("i4", 2**24, "tif"),
        ("f4", 1e6, "tif"),
    ],
)
def test_deep_files_share_one_range_that_predictions_keep(tmp_path, dtype, white, suffix):
    for name, shades in (("train/a/ramp", RAMP), ("test/a/dim", RAMP // 8)):
        save_image(tmp_path / f"{name}.{suffix}", (shades / 255 * white).round().astype(dtype))
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        dataset = load(tmp_path)
    assert any("range" in str(n.message) for n in notices) == (white not in (255, 65535))
    assert np.array_equal(dataset.train.inputs[0, 0], RAMP)
    alone = unlabelled.samples(tmp_path / f"test/a/dim.{suffix}", dataset.format)
    assert np.array_equal(alone.inputs[0, 0], RAMP // 8)


def test_a_turned_image_is_not_cropped(tmp_path):
    upright, exif = RAMP[:8], Image.Exif()
    exif[0x0112] = 6
    for name in ("train/a/1.png", "train/a/2.tif", "test/a/3.png"):
        save_image(tmp_path / name, np.rot90(upright).copy(), exif=exif)
    assert np.array_equal(load(tmp_path).train.inputs[:, 0], [upright] * 2)


def test_photos_are_kept_at_the_size_that_the_model_takes(tmp_path):
    for name in ("1.png", "2.png"):
        save_image(tmp_path / "a" / name, np.zeros((400, 400), np.uint8))
    config = Config(dataset=str(tmp_path), model="vit_tiny_patch16_384")
    assert sources.load(config, needs=models.needs(config, None)).format.example.shape[2] == 384
    with pytest.warns(Notice, match="400 pixels a side are scaled to 224"):
        sources.load(config, needs=ModelNeeds(is_users=True))


def test_one_colour_image_among_many_grey_ones_keeps_its_colour():
    items = [(Image.new("L", (4, 4), n % 256), n % 2) for n in range(300)]
    items[1] = Image.new("RGB", (4, 4), (9, 0, 0)), 1
    dataset = sources.load(Config(), [data.Subset(items, range(300))] * 2)
    assert dataset.train.inputs[1, :, 0, 0].tolist() == [9, 0, 0]


@pytest.mark.parametrize("embeds", [True, False])
def test_integers_stay_integers_if_the_model_takes_them(tmp_path, embeds):
    ids, seen = np.arange(60, dtype=np.uint16).reshape(20, 3), []
    np.savez(tmp_path / "ids.npz", x=ids, y=np.arange(20) % 2)
    model = nn.Sequential(*[nn.Embedding(60, 1), nn.Flatten()] * embeds, nn.Linear(3, 2))
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    cltrain.run(model=model, dataset=tmp_path / "ids.npz", **QUICK)
    assert seen[-1].dtype == (torch.int64 if embeds else torch.float32)
    assert all(row in ids.tolist() for row in seen[-1].tolist())


def test_numbers_in_an_unusual_range_are_named(arrays, tmp_path):
    features = with_inputs(arrays, lambda x: x.reshape(-1, 64)[:, :10] + 0.5)
    with pytest.warns(Notice, match="reach the model unscaled"):
        cltrain.run(dataset=features, model=torch.nn.Linear(10, 6), lr=1e-5, **QUICK)
    assert cltrain.run(dataset=features, out=tmp_path, **QUICK)["config"]["standardize"]
    with pytest.warns(Notice, match="check that the units are the same"):
        cltrain.load(tmp_path).predict(features["x_test"] / 255)
    with pytest.warns(Notice, match="nearly black"):
        cltrain.run(dataset=with_inputs(arrays, lambda x: x // 16), **QUICK)


def test_a_checkpoint_without_a_form_resumes_with_its_unscaled_numbers(arrays, tmp_path):
    # From Python and for a user's model, floats stay as they are, as every array once did.
    floats = with_inputs(arrays, lambda x: x.transpose(0, 3, 1, 2).astype(np.float32))
    options = QUICK | {"lr": 1e-6, "standardize": False, "out": tmp_path}

    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 6))

    first = cltrain.run(model=model(), dataset=floats, **options)
    stored = torch.load(tmp_path / "checkpoint.pt")
    for key in ("form", "after"):
        del stored["stages"][0][key]
    torch.save(stored, tmp_path / "checkpoint.pt")
    np.savez(tmp_path / "floats.npz", **floats)
    again = cltrain.run(model=model(), dataset=tmp_path / "floats.npz", resume=True, **options)
    assert again["checksums"] == first["checksums"]


def test_other_pixels_under_the_same_names_and_sizes_do_not_resume(tmp_path):
    for shade in (0, 1):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        for row in range(10):
            save_image(tmp_path / f"data/{row % 2}/{row}.bmp", RAMP // 2 + 2 * row + shade)
        if not shade:
            cltrain.run(dataset=tmp_path / "data", out=tmp_path / "out", **QUICK)
    with pytest.raises(cltrain.InputError, match="are not those that the run began with"):
        cltrain.run(out=tmp_path / "out", resume=True)


@pytest.mark.parametrize("options", [{"method": "derpp", "replay_size": 1}, {"batch_size": 1}])
def test_a_lone_sample_passes_through_batch_norm(arrays, options):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 6))
    outcome = cltrain.run(model=model, dataset=arrays, **QUICK | options)
    assert outcome["summary"]["class_il"] > 30
    # Only the batches of new samples move the statistics, and only if they have several.
    assert model[2].num_batches_tracked == (8 if "method" in options else 0)
