import gzip
import pickle
import struct

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision

import cltrain
from cltrain.data.augment import Transform
from cltrain.data.read import archives, sources
from cltrain.data.tasks import split
from cltrain.options.run import Config


def from_npz(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return sources.load(Config(dataset=str(tmp_path / "data.npz")))


def write_idx(folder, arrays, suffix=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    for key, stem in archives.IDX_FILES.items():
        array = arrays[key].squeeze().astype(np.uint8)
        data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        (folder / (stem + suffix)).write_bytes(gzip.compress(data) if suffix else data)


def changed(arrays, prefix, change):
    return {key: change(value) if key[0] == prefix else value for key, value in arrays.items()}


@pytest.mark.parametrize(
    "vary",
    [
        lambda a: changed(a, "x", lambda x: x[..., 0]),
        lambda a: changed(a, "x", lambda x: x.transpose(0, 3, 1, 2)),
        lambda a: changed(a, "x", lambda x: np.asfortranarray(x, dtype=np.int64)),
        lambda a: changed(a, "y", lambda y: y[:, None].astype(np.float32)),
        lambda a: {key.replace("x", "X"): value for key, value in a.items()},
        lambda a: {f"{k[2:]}_{'images' if k[0] == 'x' else 'labels'}": v for k, v in a.items()},
        lambda a: changed(a, "y", lambda y: y.astype(str)),
        lambda a: a | {"notes": np.array({"never": "unpickled"})},
    ],
    ids=[
        "NHW",
        "NCHW",
        "int64 pixels",
        "a column of float labels",
        "X_train",
        "train_images",
        "text labels",
        "other arrays",
    ],
)
def test_an_npz_as_users_save_it_reads_like_a_clean_one(tmp_path, arrays, vary):
    clean, varied = from_npz(tmp_path, arrays), from_npz(tmp_path, vary(arrays))
    assert varied.checksums() == clean.checksums()
    assert varied.train.inputs.shape == clean.train.inputs.shape
    assert varied.class_names == clean.class_names


def test_the_users_own_labels_are_reported(arrays):
    relabelled = changed(arrays, "y", lambda y: np.array([42, 3, 7])[y % 3])
    outcome = cltrain.run(dataset=relabelled, tasks=2, epochs=1)
    assert outcome["classes"] == [["3", "7"], ["42"]]


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (
            lambda a: {"images": a["x_train"]},
            "x_train, y_train, x_test, y_test missing; found images",
        ),
        (lambda a: a | {"y_train": a["y_train"][1:]}, "one label for each of 240"),
        (lambda a: a | {"y_test": a["y_test"] + 1}, r"y_train lacks: \[6\]"),
        (lambda a: a | {"x_test": a["x_test"][:, 1:]}, "but those of x_test"),
        (lambda a: changed(a, "x", lambda x: x * np.nan), "sample 0 of x_train holds NaN"),
        (lambda a: a | {"class_names": ["a"]}, "1 names for 6 classes"),
        (lambda a: a | {"y_test": a["y_test"].astype(object)}, "no npz file of plain arrays"),
    ],
)
def test_a_bad_npz_is_named_with_the_cause(tmp_path, arrays, vary, message):
    with pytest.raises(cltrain.InputError, match=f"data.npz.*{message}"):
        from_npz(tmp_path, vary(arrays))


@pytest.mark.parametrize("length", [0, 10, 5000])
def test_a_truncated_npz(tmp_path, length):
    (tmp_path / "cut.npz").write_bytes(sources.SAMPLE.read_bytes()[:length])
    with pytest.raises(cltrain.InputError, match=r"cut\.npz is damaged"):
        sources.load(Config(dataset=str(tmp_path / "cut.npz")))


@pytest.mark.parametrize("suffix", [".gz", ""])
def test_a_plain_folder_of_idx_files(tmp_path, arrays, suffix):
    write_idx(tmp_path, arrays, suffix)
    config = Config(dataset="FashionMNIST", data_dir=str(tmp_path))
    dataset = sources.load(config)
    assert np.array_equal(dataset.test.inputs[:, 0], arrays["x_test"][..., 0])
    assert dataset.class_names[1] == "Trouser"
    file = tmp_path / f"train-images-idx3-ubyte{suffix}"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(cltrain.InputError, match=f"{file.name} is damaged"):
        sources.load(config)
    file.unlink()
    with pytest.raises(cltrain.InputError, match="but not train-images"):
        sources.load(config)


def test_torchvisions_own_mnist_folder(tmp_path, arrays):
    write_idx(tmp_path / "MNIST" / "raw", arrays, suffix="")
    dataset = sources.load(Config(dataset="mnist", data_dir=str(tmp_path)))
    assert np.array_equal(dataset.train.labels, arrays["y_train"])


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100"])
def test_torchvisions_own_cifar_folder(tmp_path, monkeypatch, name):
    source = getattr(torchvision.datasets, name)
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    images = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8)
    contents = {"data": images.reshape(2, -1), "labels": [0, 1], source.meta["key"]: ["a", "b"]}
    (tmp_path / source.base_folder).mkdir()
    for file, _ in [*source.train_list, *source.test_list, (source.meta["filename"], None)]:
        (tmp_path / source.base_folder / file).write_bytes(pickle.dumps(contents))
    dataset = sources.load(Config(dataset=name, data_dir=str(tmp_path)))
    assert np.array_equal(dataset.test.inputs, images)
    assert dataset.class_names == ["a", "b"]


def test_a_failed_download_says_what_to_do(tmp_path, monkeypatch):
    def offline(_):
        raise OSError("no network")

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", offline)
    with pytest.raises(cltrain.InputError, match=r"could not be downloaded.*--data-dir"):
        sources.load(Config(dataset="cifar10", data_dir=str(tmp_path)))


def test_validation_samples_are_neither_trained_on_nor_from_the_test_set(tmp_path, arrays):
    config = Config(tasks=(1,), validation=0.25)
    (task,) = split(from_npz(tmp_path, arrays), config, torch.device("cpu"), config.seed)
    train, scored = ({x.numpy().tobytes() for x in part.inputs} for part in (task.train, task.test))
    assert (len(train), len(scored)) == (180, 60)
    assert train | scored == {image.tobytes() for image in arrays["x_train"]}


def test_augmentation_gives_every_padded_crop_and_its_mirror():
    image = torch.randint(1, 256, (1, 3, 8, 9), dtype=torch.uint8)
    transform = Transform(image, Config(standardize=False), seed=0)
    padded = F.pad(image[0], [1] * 4) / 255
    crops = [padded[:, top : top + 8, left : left + 9] for top in range(3) for left in range(3)]
    expected = torch.stack(crops + [crop.flip(2) for crop in crops]).unique(dim=0)
    assert torch.equal(
        transform.augmented([image.expand(500, -1, -1, -1)], [None]).unique(dim=0), expected
    )


def test_the_packaged_sample_is_small():
    assert sources.SAMPLE.stat().st_size <= 2_000_000


@pytest.mark.parametrize(
    ("shape", "kind"),
    [((32, 32, 3), None), ((48, 48, 3), "photos"), ((3, 32, 96), "photos"), ((48, 48), None)],
)
def test_colour_arrays_on_which_the_mlp_may_diverge_are_photos(shape, kind):
    assert sources.kind_of(Config(), (np.zeros((2, *shape), np.uint8), [0, 1])) == kind
