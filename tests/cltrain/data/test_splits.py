"""A split that comes with the data is used or named, and no trained sample is scored unnoticed."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import cltrain
from cltrain.data.continuing import stages
from cltrain.data.dataset import Dataset
from cltrain.data.read import sources
from cltrain.errors import Notice
from cltrain.options.run import Config
from tests.cltrain.data.test_benchmark_layouts import CODES, tiny_imagenet
from tests.cltrain.experiments import of_classes, save_image

QUICK = {"method": "er", "tasks": 1, "epochs": 1, "device": "cpu"}


def load(path):
    return sources.load(Config(dataset=str(path)))


def sizes(dataset):
    return dataset.class_names, len(dataset.train), len(dataset.test)


def write(root, layout, count, shade=0):
    """Writes so many images for each of the classes a and b, and returns their paths."""
    paths = [f"{layout.format(name)}/{n}.png" for name in "ab" for n in range(count)]
    for number, path in enumerate(paths):
        save_image(root / path, np.full((4, 4), 40 + shade + number, np.uint8))
    return paths


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("trainset/{}", "testset/{}"),
        ("TrainImages/{}", "ValImages/{}"),
        ("trainval/{}", "test/{}"),
        ("train/images/{}", "val/images/{}"),
        ("images/train/{}", "images/val/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_parts_under_other_names_are_used(tmp_path, train, test):
    write(tmp_path, train, 3), write(tmp_path, test, 2)
    (tmp_path / "labels").mkdir()
    assert sizes(load(tmp_path)) == (["a", "b"], 6, 4)


@pytest.mark.parametrize(
    ("layouts", "file", "given_", "message"),
    [
        (["train/{}", "val/{}", "test/{}"], None, "", "4 validation images are not used"),
        (["learn/{}", "check/{}"], None, "", "check, learn are taken as the classes"),
        (["{}", "test/{}"], None, "", "test is taken as a class"),
        (["train/{}", "test/{}"], None, "train", "test may hold a split"),
        (["images/{}"], "meta/train.txt", "", r"train\.txt may hold a split"),
        (["images/{}"], "train_test_split.txt", "images", r"split\.txt may hold a split"),
        (["{}"], "a/scan.dcm", "", r"no known image suffix.*scan\.dcm"),
    ],
)
def test_what_a_folder_holds_and_a_run_does_not_use_is_named(
    tmp_path, layouts, file, given_, message
):
    for layout in layouts:
        write(tmp_path, layout, 2)
    if file:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    with pytest.warns(Notice, match=message):
        load(tmp_path / given_)


def test_parts_without_classes_are_not_taken_for_classes(tmp_path):
    write(tmp_path, "trainset", 2), write(tmp_path, "testset", 2)
    with pytest.raises(cltrain.InputError, match="trainset needs a folder for each class"):
        load(tmp_path)


def test_a_list_is_scored_on_the_list_beside_it(tmp_path):
    for part, count in (("train", 3), ("test", 2)):
        paths = write(tmp_path, f"my {part}/{{}}", count)
        lines = (f"{path} {path.split('/')[1]}\n" for path in paths)
        (tmp_path / f"real_{part}.txt").write_text("".join(lines))
    assert sizes(load(tmp_path / "real_train.txt")) == (["a", "b"], 6, 4)


def with_columns(folder, heading, values):
    rows = [f"{p},{p[0]},{values[n % 4]}" for n, p in enumerate(write(folder, "{}", 4))]
    (folder / "list.csv").write_text("\n".join([f"path,label,{heading}", *rows]))
    return folder / "list.csv"


@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("is_valid", "1000"),
        ("isTest", ["TRUE", "FALSE", "FALSE", "FALSE"]),
        ("is_training_img", "0111"),
        ("Usage", ["PublicTest", "Training", "Training", "Training"]),
    ],
)
def test_a_column_that_is_a_split_is_followed(tmp_path, heading, values):
    file = with_columns(tmp_path, heading, values)
    with pytest.warns(Notice, match=f"taken from the column {heading}"):
        dataset = load(file)
    first_rows = [str(tmp_path / line.split(",")[0]) for line in file.read_text().split()[1::4]]
    assert [dataset.name_of(dataset.test, row) for row in range(2)] == first_rows
    assert (sizes(dataset), dataset.unsplit) == ((["a", "b"], 6, 2), None)


@pytest.mark.parametrize(("heading", "values"), [("fold", "0123"), ("valid", "1110")])
def test_a_column_that_may_be_a_split_is_named(tmp_path, heading, values):
    with pytest.warns(Notice, match=f"the column {heading} of .* is not used"):
        assert load(with_columns(tmp_path, heading, values)).unsplit


def test_a_manifest_is_split_by_the_folders_in_its_paths(tmp_path):
    root = tmp_path / "test"
    paths = write(root, "train/{}", 3) + write(root, "val/{}", 2)
    (root / "list.csv").write_text("".join(f"{path},{path.split('/')[1]}\n" for path in paths))
    with pytest.warns(Notice, match="taken from the folders in its paths"):
        assert sizes(load(root / "list.csv")) == (["a", "b"], 6, 4)


def test_further_arrays_and_data_sets_are_used_or_named(arrays):
    with pytest.warns(Notice, match="not split"):
        Dataset.from_arrays({"x": arrays["x_train"], "y": arrays["y_train"], "split": [0]})
    parts = {
        name: data.TensorDataset(*(torch.tensor(arrays[f"{v}_{part}"]) for v in "xy"))
        for name, part in (("train", "train"), ("validation", "test"))
    }
    assert sizes(sources.load(Config(), parts))[1:] == (240, 60)


def test_tiny_imagenet_from_above_with_sorted_images_and_its_validation_part_alone(tmp_path):
    expected = tiny_imagenet(root := tmp_path / "tiny-imagenet-200")
    assert sizes(load(tmp_path)) == expected
    assert load(root / "val").class_names == CODES
    for label, code in enumerate(CODES):
        (root / "val/images" / code).mkdir()
        (root / f"val/images/val_{9 - label}.JPEG").rename(root / f"val/images/{code}/{label}.JPEG")
    assert sizes(load(root)) == expected


def numbers(tasks, part):
    return {int(x) for task in tasks for x in getattr(task, part).inputs.flatten()}


@pytest.mark.filterwarnings("ignore::cltrain.errors.Notice")
@given(added=st.lists(st.integers(0, 9), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_samples_keep_their_side_however_the_data_grows_and_is_shuffled(added, seed):
    config, cpu, random = Config(tasks=(1,)), torch.device("cpu"), np.random.default_rng(seed)
    labels, stored, known, trained, scored = [0] * 10, [], [], set(), set()
    for week, count in enumerate([0, *added]):
        labels += [0] * count + [week + 1] * 10
        order = random.permutation(len(labels))
        dataset = Dataset.from_arrays((order[:, None] + 0.5, np.array(labels)[order]))
        if stored:
            stored = stages.extended(stored, known, dataset, config, tasks_given=True, refusal=None)
        else:
            stored = [stages.first(dataset, config, tasks_given=True)]
        stored, tasks = stages.load(stored, dataset, config, cpu, 0)
        assert trained <= numbers(tasks, "train")
        assert scored <= numbers(tasks, "test")
        trained, scored = numbers(tasks, "train"), numbers(tasks, "test")
        assert (len(trained | scored), trained & scored) == (len(labels), set())
        known = list(dict.fromkeys(name for task in tasks for name in task.names))
        assert numbers(stages.load(stored, dataset, config, cpu, 0)[1], "test") == scored


def test_a_given_test_part_loses_what_the_run_has_trained_on(arrays, tmp_path):
    first = of_classes(arrays, [0, 1])
    cltrain.run(dataset=first, out=tmp_path / "a", heads="per-task", **QUICK)
    cltrain.run(dataset=first, out=tmp_path / "shared", **QUICK)
    # Two former training images are now among the test images.
    moved = {
        f"{v}_test": np.concatenate([arrays[f"{v}_test"], arrays[f"{v}_train"][:2]]) for v in "xy"
    }
    with pytest.warns(Notice, match="2 test samples are not scored"):
        cltrain.run(dataset=arrays | moved, continue_from=tmp_path / "a")
    with pytest.warns(Notice, match="no new training samples"):
        results = cltrain.run(dataset=arrays | moved, continue_from=tmp_path / "shared")
    assert sum(results["test_samples"]) == len(arrays["y_test"])
    swapped = arrays["x_test"], arrays["y_test"], arrays["x_train"], arrays["y_train"]
    with pytest.raises(cltrain.InputError, match="trained on every test sample of task 1"):
        cltrain.run(dataset=swapped, continue_from=tmp_path / "a")


def test_copies_of_training_samples_among_the_test_samples_are_counted(arrays):
    arrays["x_test"][:3] = arrays["x_train"][:3]
    with pytest.warns(Notice, match="3 of the 60 samples that are scored are identical"):
        cltrain.run(dataset=arrays, **QUICK)
