"""Our own splits keep the copies of a picture on one side."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cltrain
from cltrain.data.continuing import stages
from cltrain.data.dataset import Dataset
from cltrain.data.read import sources
from cltrain.data.samples import Samples
from cltrain.data.split.history import originals_of
from cltrain.errors import Notice
from cltrain.options.run import Config
from tests.cltrain.data.test_splits import numbers
from tests.cltrain.experiments import as_folders, save_image

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore::cltrain.errors.Notice")


def first_stage(dataset, config):
    return stages.load([stages.first(dataset, config, tasks_given=True)], dataset, config, CPU, 0)


@given(st.integers(0, 99), st.sampled_from([0.0, 0.25]), st.integers(2, 4))
def test_copies_stay_on_one_side_also_as_the_data_grows(seed, validation, times):
    random, config = np.random.default_rng(seed), Config(tasks=(1,), validation=validation)

    def dataset_of(values):
        return Dataset.from_arrays((values[:, None] + 0.5, values % 2))

    values = random.permutation(np.arange(40).repeat(times))
    stored, tasks = first_stage(dataset_of(values), config)
    trained, scored = numbers(tasks, "train"), numbers(tasks, "test")
    assert (len(scored), trained & scored) == (8, set())
    assert numbers(stages.load(stored, dataset_of(values), config, CPU, 0)[1], "test") == scored
    grown = dataset_of(random.permutation(np.arange(80).repeat(times)))
    stored = stages.extended(stored, ["0", "1"], grown, config, tasks_given=True, refusal=None)
    tasks = stages.load(stored, grown, config, CPU, 0)[1]
    assert scored < numbers(tasks, "test")
    assert not numbers(tasks, "train") & numbers(tasks, "test")


def pictures(count):
    coarse = np.random.default_rng(0).integers(0, 256, (count, 6, 8, 3), dtype=np.uint8)
    return [Image.fromarray(own).resize((64, 48), Image.Resampling.BICUBIC) for own in coarse]


@pytest.mark.parametrize("validation", [0.0, 0.25])
def test_so_do_resized_and_compressed_copies(tmp_path, validation):
    for number, picture in enumerate(pictures(40)):
        folder = tmp_path / "ab"[number % 2]
        save_image(folder / f"{number}.png", picture)
        save_image(folder / f"mailed {number}.jpg", picture.resize((40, 30)), quality=60)
    config = Config(dataset=str(tmp_path), tasks=(1,), validation=validation)
    (task,) = first_stage(sources.load(config), config)[1]
    distances = torch.cdist(*(part.inputs.flatten(1).float() for part in (task.test, task.train)))
    assert len(task.test) == 16
    assert distances.min() > 0.5 * distances.median()


@pytest.mark.parametrize("validation", [0.0, 0.25])
def test_so_do_mirrored_copies(validation):
    images = np.stack(pictures(40))
    dataset = Dataset.from_arrays((np.concatenate([images, images[:, :, ::-1]]), np.arange(80) % 2))
    (task,) = first_stage(dataset, Config(tasks=(1,), validation=validation))[1]
    mirrored = Samples(task.test.inputs.flip(3), task.test.labels).fingerprints()
    assert set(mirrored.tolist()) == set(task.test.fingerprints().tolist())
    dataset.format = dataclasses.replace(dataset.format, revision=3)  # as in a stored run
    assert originals_of(dataset.unsplit.samples, dataset).tolist() == list(range(80))


def test_near_copies_across_a_users_own_split_are_named(tmp_path):
    for number, picture in enumerate(pictures(40)):
        name = f"{'ab'[number % 2]}/{number}"
        save_image(tmp_path / ("train" if number < 30 else "test") / f"{name}.png", picture)
    config = Config(dataset=str(tmp_path), tasks=(1,))
    with warnings.catch_warnings():
        warnings.simplefilter("error", Notice)
        first_stage(sources.load(config), config)
    save_image(tmp_path / "test/a/mailed.jpg", pictures(40)[4].resize((40, 30)), quality=85)
    with pytest.warns(Notice, match=r"^1 test images .*mailed\.jpg is like \S+train/a/4\.png$"):
        first_stage(sources.load(config), config)


def test_distinct_pictures_are_no_copies_however_alike():
    torch.manual_seed(0)
    alike = torch.randint(100, (1, 1, 20, 20)) + torch.randint(3, (50, 1, 20, 20))
    shades = torch.arange(50).view(50, 1, 1, 1).expand(50, 1, 20, 20)
    for images in (alike, shades):
        samples = Samples(images.byte(), torch.zeros(50).long())
        dataset = Dataset.from_arrays((samples.inputs, samples.labels))
        assert originals_of(samples, dataset).tolist() == list(range(50))


def test_a_stored_run_keeps_its_split():
    values, config = np.tile(np.arange(20), 2), Config(tasks=(1,))
    dataset = Dataset.from_arrays((values[:, None] + 0.5, values % 2))
    (stage,), _ = first_stage(dataset, config)
    del stage["joins_copies"]
    (task,) = stages.load([stage], dataset, config, CPU, 0)[1]
    assert sorted(task.test.inputs.flatten()) == sorted(dataset.test.inputs.flatten())


def test_copies_across_a_users_own_split_are_named(arrays, tmp_path):
    arrays["x_test"][7] = arrays["x_train"][13]
    as_folders(tmp_path, arrays)
    with pytest.warns(Notice, match=r"test/1/test007\.png is \S+train/1/train013\.png$"):
        cltrain.run(dataset=tmp_path, steps=1)
    with pytest.warns(Notice, match="test sample 7 is sample 13$"):
        cltrain.run(dataset=arrays, steps=1)
