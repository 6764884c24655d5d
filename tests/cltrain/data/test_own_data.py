import csv
import io
import struct
import unicodedata
import zipfile
import zlib

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data

import cltrain
from cltrain import models
from cltrain.data import memory_limits
from cltrain.data.read import manifest, sources
from cltrain.data.samples import Samples, Streamed
from cltrain.data.tasks import split
from cltrain.data.workers import Reader
from cltrain.errors import Notice
from cltrain.options import limits
from cltrain.options.run import Config
from tests.cltrain.experiments import as_folders, save_image, suited

QUICK = {"epochs": 1, "batch_size": 8, "device": "cpu"}
NAMES = ["bird", "café", "cat, tabby", "dog", "train", "Œuf"]


def load(path, **options):
    config = Config(dataset=str(path), **options)
    return sources.load(config, needs=models.needs(config, None))


def contents(dataset):
    """Each part's samples with their class names, in any order."""
    return [
        sorted(
            (dataset.class_names[y], x.numpy().tobytes())
            for x, y in zip(own.inputs, own.labels, strict=True)
        )
        for own in (dataset.train, dataset.test)
    ]


def learned(outcome):
    return outcome["accuracy"], outcome["feature_shift"]


@pytest.mark.parametrize(
    "parts", [("train", "test"), ("Training", "VAL"), ("seg_train", "seg eval")]
)
def test_a_folder_trains_as_its_arrays_do(arrays, tmp_path, parts):
    as_folders(tmp_path / "unpacked", arrays, ["3", "7", "42", "43", "100", "101"], parts)
    for stray in (
        ".DS_Store",
        f"{parts[0]}/.DS_Store",
        f"{parts[0]}/3/._a.png",
        f"{parts[0]}/7/notes.txt",
    ):
        (tmp_path / "unpacked" / stray).write_bytes(b"\0")
    (tmp_path / "__MACOSX" / "unpacked").mkdir(parents=True)
    outcome = cltrain.run(dataset=tmp_path, tasks=2, **QUICK)
    assert outcome["classes"] == [["3", "7", "42"], ["43", "100", "101"]]
    assert learned(outcome) == learned(cltrain.run(dataset=arrays, tasks=2, **QUICK))


def test_without_a_test_folder_a_fifth_is_held_out_whatever_the_seed(arrays, tmp_path):
    as_folders(tmp_path, arrays, [unicodedata.normalize("NFD", name) for name in NAMES], [""])
    (tmp_path / "empty").mkdir()
    with pytest.warns(Notice, match="empty holds no images"):
        first, second = (load(tmp_path, seed=seed) for seed in (0, 1))
    train, test = contents(first)
    assert (first.class_names, len(train), len(test)) == (NAMES, 192, 48)
    assert not set(train) & set(test)
    assert contents(second) == [train, test]


def test_no_folder_of_images_is_left_out_unnoticed(arrays, tmp_path):
    as_folders(tmp_path / "a", arrays, parts=("train", "holdout"))
    with pytest.warns(Notice, match="holdout is called none of train"):
        load(tmp_path / "a")
    for name in ("pink/1.png", "pink/2.png", "pink/more/3.png"):
        save_image(tmp_path / "b" / name, arrays["x_test"][0])
    assert (load(tmp_path / "b").class_names, len(load(tmp_path / "b").train)) == (["pink"], 2)
    with pytest.warns(Notice, match="images directly in"):
        assert load(tmp_path / "b" / "pink").class_names == ["more"]


def test_an_npz_with_named_labels_and_a_validation_part(arrays, tmp_path):
    names = np.array(NAMES[::-1])
    train = {"x_train": arrays["x_train"], "y_train": names[arrays["y_train"]]}
    scored = {"x_val": arrays["x_test"], "y_val": names[arrays["y_test"]]}
    np.savez(tmp_path / "named.npz", **train, **scored, class_names=names)
    np.savez(tmp_path / "numbered.npz", **arrays, class_names=names)
    assert contents(load(tmp_path / "named.npz")) == contents(load(tmp_path / "numbered.npz"))


def test_a_guessed_encoding_is_told(arrays, tmp_path):
    rows = [[path, "кот"] for path, *_ in as_folders(tmp_path, arrays)]
    (tmp_path / "list.csv").write_bytes(as_text(rows, ["path", "label"]).encode("cp1251"))
    with pytest.warns(Notice, match="read as Windows-1252"):
        load(tmp_path / "list.csv")


@given(st.lists(st.text("aéßÃ©кот猫犬あ", min_size=1, max_size=4), min_size=1, max_size=4))
@example(["chat", "café", "猫", "dog"])
def test_a_manifest_in_unicode_keeps_its_labels_in_any_mix_of_scripts(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("scripts")
    labels = [name for name in names for _ in range(10)]
    rows = [[f"{label}{n % 10}.png", label] for n, label in enumerate(labels)]
    for path, _ in rows:
        (folder / path).touch()
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-be"):
        mark = "\ufeff" if encoding.endswith("-be") else ""
        text = f"{mark}{names[0]}\n{as_text(rows, ['path', 'label'])}"
        (folder / "list.csv").write_bytes(text.encode(encoding))
        assert [entry.label for entry in manifest.read(folder / "list.csv").entries] == labels


def test_images_of_mixed_sizes_and_modes(tmp_path):
    red, exif = Image.new("RGB", (40, 30), (200, 0, 0)), Image.Exif()
    exif[0x0112] = 6  # a camera on its side
    halves = Image.new("RGB", (30, 30), "black")
    halves.paste("white", (0, 0, 15, 30))
    files = {
        "a.JPG": (red.resize((900, 700)), (200, 0, 0)),
        "b.Png": (red.quantize(), (200, 0, 0)),
        "c.jpeg": (red.convert("CMYK"), (200, 0, 0)),
        "d.png": (Image.new("RGBA", (30, 50), (0, 0, 0, 0)), (255, 255, 255)),
        "e.png": (Image.fromarray(np.full((30, 30), 257 * 90, np.uint16)), (90, 90, 90)),
        "f.bmp": (Image.new("1", (5, 9), 1), (255, 255, 255)),
        "g.tif": (Image.new("F", (30, 30), 0.2), (51, 51, 51)),
        "g2.tif": (Image.new("I", (30, 30), 77), (77, 77, 77)),
        "h.webp": (Image.new("L", (64, 64), 128), (128, 128, 128)),
    }
    for name, (image, _) in files.items():
        save_image(tmp_path / "train" / "x" / "deeper" / name, image)
    save_image(tmp_path / "test" / "x" / "turned.jpg", halves, exif=exif)
    dataset = load(tmp_path)
    expected = torch.tensor([colour for _, colour in files.values()])[..., None, None]
    assert dataset.train.inputs.shape == (9, 3, 30, 30)
    assert (dataset.train.inputs.int() - expected).abs().max() <= 3
    assert dataset.test.inputs[0, 0, :10].min() > 240 > 15 > dataset.test.inputs[0, 0, 20:].max()
    assert load(tmp_path, image_size=16).train.example.shape[1:] == (3, 16, 16)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [0, 70])
def test_a_corrupt_image_is_named_before_training(arrays, tmp_path, stream, length):
    as_folders(tmp_path / "data", arrays)
    file = tmp_path / "data/train/5/train011.png"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(cltrain.InputError, match=r"^\S*train011\.png is damaged"):
        cltrain.run(dataset=tmp_path / "data", stream=stream, workers=1, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def as_text(rows, header=("path", "label", "split"), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows])
    return text.getvalue()


SPREADSHEETS = {
    "Excel's UTF-8": lambda rows: as_text(rows).encode("utf-8-sig"),
    "semicolons in cp1252": lambda rows: ("sep=;\r\n" + as_text(rows, delimiter=";")).encode(
        "cp1252"
    ),
    "Unicode text": lambda rows: as_text(rows, delimiter="\t").encode("utf-16"),
    "a title and empty rows": lambda rows: (
        "My photos,,\n\n" + as_text([*rows, ["", "", ""]])
    ).encode(),
    "old Mac lines": lambda rows: as_text(
        rows, lineterminator="\r", quoting=csv.QUOTE_ALL
    ).encode(),
    "other columns and spellings": lambda rows: as_text(
        [
            [n, f" {part.title()} ", label, path.replace("/", "\\")]
            for n, (path, label, part) in enumerate(rows)
        ],
        ["", "SPLIT", " Class", "File Name"],
    ).encode(),
}


@pytest.mark.parametrize("saved", SPREADSHEETS)
def test_a_manifest_as_spreadsheets_save_it(arrays, tmp_path, saved):
    (tmp_path / "List.CSV").write_bytes(SPREADSHEETS[saved](as_folders(tmp_path, arrays, NAMES)))
    assert contents(load(tmp_path / "List.CSV")) == contents(load(tmp_path))


def test_a_manifest_sets_unequal_tasks_unless_a_flag_does(arrays, tmp_path):
    of_class = dict(zip("012345", [10, 2, 2, 10, 1, 2], strict=True))
    rows = [
        [path, f"{label}.0", of_class[label]] for path, label, _ in as_folders(tmp_path, arrays)
    ]
    (file := tmp_path / "list.csv").write_text(as_text(rows, ["path", "label", "task"]))
    outcome = cltrain.run(dataset=file, **QUICK)
    assert outcome["classes"] == [["4"], ["1", "2", "5"], ["0", "3"]]
    assert cltrain.run(**outcome["config"])["classes"] == outcome["classes"]
    assert cltrain.run(dataset=file, tasks=2, **QUICK)["classes"] == [list("412"), list("503")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png", "needs a header row"),
        ("", "it is empty"),
        ("path,label", "no rows"),
        ("path,label\na.png,", "line 2 has no label"),
        ("path,label\n\nb.png,cat", "line 3 names b.png, which is no file"),
        ("path,label\na.png,cat, tabby", "line 2 has more cells"),
        ("path,label,label\na.png,a,b", "two columns called label"),
        ("path,label,split\na.png,cat,later", "the split 'later'"),
        ("path,label\na.png,cat\na.png,Cat", "line 2 has the label cat and line 3 has Cat"),
        ("path,label,task\na.png,cat,1\na.png,cat,2\na.png,cat,", "its class cat has several"),
        ("path,label,split\na.png,cat,train\na.png,dog,test", "dog, which has no training images"),
    ],
)
def test_a_bad_manifest_is_named_with_the_cause(tmp_path, text, message):
    save_image(tmp_path / "a.png", np.zeros((4, 4), np.uint8))
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(cltrain.InputError, match=message):
        load(tmp_path / "list.csv")


def test_a_class_order_is_given_or_seeded_apart_from_the_weights(arrays):
    def run(**options):
        return cltrain.run(dataset=arrays | {"class_names": NAMES}, tasks="1,5", **QUICK | options)

    ordered = run(class_order='train, "cat, tabby",Œuf,dog,bird,café')
    assert ordered["classes"] == [["train"], ["cat, tabby", "Œuf", "dog", "bird", "café"]]
    first, reseeded, other = run(class_seed=1), run(class_seed=1, seed=1), run(class_seed=2)
    assert first["classes"] == reseeded["classes"] != other["classes"]
    assert first["feature_shift"] != reseeded["feature_shift"]
    for order, message in ((NAMES[:5], "It lacks Œuf"), (["brid"], "Did you mean 'bird'")):
        with pytest.raises(cltrain.InputError, match=message):
            run(class_order=order)


def test_three_labels_run_with_no_option_and_no_test_part(tmp_path):
    labels = np.array([42, 3, 7] * 20)
    np.savez(tmp_path / "data.npz", X=labels[:, None] == [3, 7, 42], y=labels)
    assert cltrain.run(dataset=tmp_path / "data.npz")["classes"] == [["3", "7", "42"]]


class Flowing(data.IterableDataset):
    def __init__(self, pairs):
        self.pairs = pairs

    def __iter__(self):
        return ({"image": x.permute(1, 2, 0).numpy(), "label": str(int(y))} for x, y in self.pairs)


def test_any_torch_dataset_trains_as_its_arrays_do(arrays, tmp_path):
    as_folders(tmp_path, arrays)
    tensors = [
        data.TensorDataset(
            torch.tensor(arrays[f"x_{part}"]).permute(0, 3, 1, 2), torch.tensor(arrays[f"y_{part}"])
        )
        for part in ("train", "test")
    ]
    pictures = {
        part: torchvision.datasets.ImageFolder(tmp_path / part, loader=Image.open)
        for part in ("train", "test")
    }
    expected = learned(cltrain.run(dataset=arrays, **QUICK))
    for given_, stream in (
        (tensors, None),
        (tensors, True),
        (pictures, None),
        (list(map(Flowing, tensors)), None),
    ):
        assert learned(cltrain.run(dataset=given_, stream=stream, **QUICK)) == expected
    pictures["train"].classes = NAMES
    alone = cltrain.run(dataset=data.Subset(pictures["train"], range(80)), **QUICK)
    assert alone["classes"] == [["bird", "café"]]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "derpp", "refresh": "ekfac", "analyze": True, "augment": True},
        *({"method": name} for name in ("joint", "icarl", "gem", "ncm", "koppa")),
        {"method": "ewc", "scenario": "permuted", "workers": 2},
        {"method": "joint", "scenario": "rotated"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_streaming_changes_no_result(arrays, tmp_path, options):
    as_folders(tmp_path, arrays)
    options = suited(QUICK | options) | {"dataset": tmp_path, "tasks": 3, "train_per_class": 6}
    held = cltrain.run(**options | {"workers": 0})
    assert learned(cltrain.run(stream=True, **options)) == learned(held)


def test_what_is_too_large_for_memory_streams_unasked(arrays, tmp_path, monkeypatch):
    as_folders(tmp_path, arrays)
    for memory, kind in ((1 << 20, Samples), (1 << 16, Streamed)):
        monkeypatch.setattr(memory_limits, "memory_of", lambda _, memory=memory: memory)
        assert type(split(load(tmp_path), Config(), torch.device("cpu"), 0)[0].train) is kind


@given(
    sizes=st.lists(st.integers(1, 6), min_size=1, max_size=5),
    held=st.integers(0, 30),
    skip=st.integers(0, 5),
)
def test_joined_and_shuffled_streams_give_the_batches_of_tensors(sizes, held, skip):
    labels = torch.arange(sum(sizes))
    whole = Samples(10 * labels[:, None], labels)
    stream = Streamed(Reader(whole.inputs.__getitem__), whole.example, labels)
    orders = (torch.Generator().manual_seed(1) for _ in range(2))
    found = list((whole[:held] + stream[held:]).batches(sizes, next(orders), skip))
    torch.testing.assert_close(found, list(whole.batches(sizes, next(orders)))[skip:])


def test_input_past_a_limit_is_refused_before_its_memory_is_taken(tmp_path):
    png = bytearray(
        save_image(tmp_path / "a" / "huge.png", np.zeros((2, 2), np.uint8)).read_bytes()
    )
    png[16:24] = struct.pack(">II", 12_000, 12_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a" / "huge.png").write_bytes(png)
    with pytest.raises(cltrain.InputError, match=r"huge\.png has more pixels than the limit"):
        load(tmp_path)
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w") as archive:
        archive.writestr("x_train.npy", b"")
        archive.filelist[0].file_size = 1 << 40
    with pytest.raises(cltrain.InputError, match=r"bomb\.npz unpacks to 1,024\.00 GiB"):
        load(tmp_path / "bomb.npz")
    count = limits.CLASSES + 1
    with pytest.raises(cltrain.InputError, match="100,001 classes, and the limit is 100,000"):
        cltrain.run(dataset=(torch.zeros(count, 1), torch.arange(count)))
    with pytest.raises(cltrain.InputError, match="tasks, and the limit is 10,000"):
        cltrain.run(scenario="permuted", tasks=10**9)
