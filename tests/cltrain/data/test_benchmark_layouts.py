"""Small copies of the published layouts. Each image's brightness is its class."""

import numpy as np
import pytest

import cltrain
from cltrain.data.read import sources
from cltrain.options.run import Config
from tests.cltrain.experiments import TINY_VIT, save_image

CODES = ["n01443537", "n02012849", "n03126707", "n04070727"]
WORDS = ["goldfish", "crane", "crane", "refrigerator"]
NAMED = ["goldfish", "crane (n02012849)", "crane (n03126707)", "refrigerator"]


def picture(path, label, size=(16, 16)):
    save_image(path, np.full((*size, 3), 60 * label, np.uint8))


def tiny_imagenet(root):
    lines = []
    for label, code in enumerate(CODES):
        for n in range(3):
            picture(root / f"train/{code}/images/{code}_{n}.JPEG", label)
        (root / f"train/{code}/{code}_boxes.txt").write_text("")
        picture(root / f"val/images/val_{9 - label}.JPEG", label)
        picture(root / f"test/images/test_{label}.JPEG", 0)
        lines.append(f"val_{9 - label}.JPEG\t{code}\t0\t32\t44\t62\n")
    (root / "val/val_annotations.txt").write_text("".join(lines))
    (root / "wnids.txt").write_text("\n".join(CODES[::-1]))
    (root / "words.txt").write_text(
        "".join(f"{c}\t{w}, other\n" for c, w in zip(CODES, WORDS, strict=True))
    )
    return NAMED, 12, 4


def mini_imagenet(root):
    for part, labels in (("train", [0, 3]), ("val", [1]), ("test", [2])):
        rows = [(f"{CODES[label]}{n:08}.jpg", label) for label in labels for n in range(12)]
        for name, label in rows:
            picture(root / "images" / name, label, (20, 30))
        (root / f"{part}.csv").write_text(
            "filename,label\n" + "".join(f"{n},{CODES[c]}\n" for n, c in rows)
        )
    return CODES, 40, 8


def mini_imagenet_in_folders(root):
    for label, part in enumerate(["train", "val", "test", "train"]):
        for n in range(6):
            picture(root / part / CODES[label] / f"{n}.jpg", label)
    return CODES, 20, 4


def imagenet_r(root):
    for label, code in enumerate(CODES):
        for n in range(5):
            picture(root / code / f"sketch_{n}.jpg", label, (16 + n, 30))
    lines = (f"{code} {word}\n" for code, word in zip(CODES, WORDS, strict=True))
    (root / "README.txt").write_text("This is ImageNet-R.\n\n" + "".join(lines))
    return NAMED, 16, 4


def domainnet(root):
    names = ["The_Eiffel_Tower", "aircraft_carrier", "axe", "train"]
    for domain in ("clipart", "real"):
        for part, numbers in (("train", [0, 1]), ("test", [2])):
            rows = [
                (f"{domain}/{names[c]}/{domain}_{c}_{n}.jpg", c) for c in range(4) for n in numbers
            ]
            for path, label in rows:
                picture(root / path, label)
            (root / f"{domain}_{part}.txt").write_text("".join(f"{p} {c}\n" for p, c in rows))
    return names, 16, 8


LAYOUTS = [
    ("tiny-imagenet", "tiny-imagenet-200", tiny_imagenet),
    ("mini-imagenet", "miniImageNet", mini_imagenet),
    ("mini-imagenet", "mini_imagenet", mini_imagenet_in_folders),
    ("imagenet-r", "imagenet-r", imagenet_r),
    ("domainnet", "DomainNet", domainnet),
]


@pytest.mark.parametrize(
    ("name", "folder", "make"), LAYOUTS, ids=lambda own: getattr(own, "__name__", "")
)
def test_a_layout_is_found_and_read(tmp_path, name, folder, make):
    root, expected = tmp_path / folder, make(tmp_path / folder)
    configs = [Config(dataset=name, data_dir=str(own)) for own in (tmp_path, root)]
    configs += [] if make is mini_imagenet_in_folders else [Config(dataset=str(root))]
    for dataset in map(sources.load, configs):
        assert (dataset.class_names, len(dataset.train), len(dataset.test)) == expected
        for part in (dataset.train, dataset.test):
            assert (part.inputs.float().mean((1, 2, 3)) - 60 * part.labels).abs().max() < 2


@pytest.mark.parametrize(
    ("preset", "layout", "options"),
    [
        ("tiny-imagenet-derpp-500", 0, {"model": "convnet"}),
        ("mini-imagenet-stability", 1, {"model": "convnet"}),
        ("imagenet-r-koppa", 3, TINY_VIT),
    ],
)
def test_its_presets_run(tmp_path, preset, layout, options):
    _, folder, make = LAYOUTS[layout]
    make(tmp_path / folder)
    outcome = cltrain.run(preset=preset, data_dir=tmp_path, tasks=2, epochs=1, **options)
    assert outcome["status"] == "finished"


def test_a_missing_one_says_where_to_put_it(tmp_path, monkeypatch, arrays):
    monkeypatch.chdir(tmp_path)
    np.savez("tiny-imagenet.npz", **arrays)
    with pytest.raises(cltrain.InputError, match="unpack it to data/tiny-imagenet-200"):
        sources.load(Config(dataset="tiny-imagenet", data_dir="data"))
