"""The sweep files in papers/ that hold a benchmark's protocol."""

from pathlib import Path

import numpy as np
import pytest

import cltrain
from cltrain.options import sweep_file
from cltrain.sweep import study
from tests.cltrain.experiments import as_folders

PAPERS = Path(__file__).parents[3] / "papers"
INCREMENTS = {"imagenet-100": 10, "imagenet-a": 20, "cub-200": 10, "omnibenchmark": 30, "vtab": 10}


def runs_of(name, **flags):
    return study.plan(sweep_file.read_config(next(PAPERS.rglob(f"{name}.yaml"))), flags).runs


@pytest.mark.parametrize("name", INCREMENTS)
def test_no_preset_changes_a_benchmarks_protocol(name):
    configs = [run.settings.config for run in runs_of(name)]
    assert {config.increment for config in configs} == {INCREMENTS[name]}
    assert {config.class_seed for config in configs} == {None if name == "vtab" else 1993}
    assert len({(c.dataset, c.model, c.standardize, c.mean, c.crop_share) for c in configs}) == 1


def test_a_benchmark_runs_on_class_folders(arrays, tmp_path):
    as_folders(tmp_path, arrays)
    small = {"model": "test_vit", "weights": "random", "image_size": 32, "increment": 2}
    first = runs_of("cub-200", dataset=str(tmp_path), train_per_class=4, **small)[0]
    results = cltrain.run(**first.options | {"method.train_first": False}, device="cpu")
    order = np.random.RandomState(1993).permutation(6).astype(str).reshape(3, 2)
    assert results["classes"] == order.tolist()


@pytest.mark.filterwarnings("ignore:.*are identical to samples")
@pytest.mark.parametrize("name", sorted(file.stem for file in PAPERS.glob("baselines/[om]*.yaml")))
def test_each_setting_of_an_online_benchmark_trains(name):
    shape = (28, 28, 1) if name.startswith("mnist") else (8, 8, 3)
    images = np.random.default_rng(0).integers(0, 256, (12, *shape), dtype=np.uint8)
    small = {"dataset": (images, np.arange(12) % 4) * 2, "tasks": 2, "epochs": 1, "device": "cpu"}
    for options in {run.method: run.options for run in runs_of(name)}.values():
        assert cltrain.run(**options | small)["steps"] == 2


def test_the_frozen_vit_never_trains_and_sees_whole_images_in_their_own_range():
    for run in runs_of("frozen-vit"):
        config = run.settings.config
        assert (config.model, config.class_seed) == ("vit_base_patch16_224.augreg_in21k", 1993)
        assert (config.augment, config.standardize, config.crop_share) == (False, False, 1)
        assert not run.settings.method.train_first


def test_the_additions_to_er_get_its_setting_and_as_many_candidates():
    file = sweep_file.read_config(PAPERS / "baselines" / "online-additions.yaml")
    plain, pronc, refreshed = study.plan(file, {}).searches
    assert [len(search.candidates) for search in (plain, pronc, refreshed)] == [4, 4, 4]
    assert all("pronc.align" in name for name in pronc.candidates)
    assert all("refresh.lr" in name for name in refreshed.candidates)
    assert [run.settings.config for run in plain.test_runs("lr=0.2")] == [
        run.settings.config for run in runs_of("online-erace") if run.method == "er"
    ]
