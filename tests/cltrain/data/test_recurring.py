"""Classes that come back: in a manifest's tasks, and in the data that a finished run goes on to."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cltrain
from cltrain.data.dataset import Dataset
from cltrain.data.tasks import labels_for
from cltrain.errors import Notice
from cltrain.store import checkpoint
from tests.cltrain.experiments import METHODS, as_folders, of_classes, save_image, suited
from tests.cltrain.store.test_resume import ending

BASE = {"epochs": 2, "batch_size": 8, "buffer_size": 36, "device": "cpu"}
FROZEN = {"method.train_first": False, "standardize": False}
WEEKS = [[0, 1], [1, 2], [0, 2], [0, 3, 4], [1, 4, 5]]
ABLE = [name for name, kind in METHODS.items() if kind.relearns_classes]


def week(arrays, index):
    """A fifth of the samples of that week's classes."""
    fifth = {key: rows[np.arange(len(rows)) // 6 % 5 == index] for key, rows in arrays.items()}
    return of_classes(fifth, WEEKS[index])


def joined(parts):
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def learn_weekly(arrays, folder, weeks=5, **options):
    for index in range(weeks):
        np.savez(folder / f"{index}.npz", **week(arrays, index))
    options = suited(BASE | options)
    cltrain.run(dataset=folder / "0.npz", tasks=1, out=folder / "0", **options)
    trained = cltrain.load(folder / "0", device="cpu")
    for index in range(1, weeks):
        terms = options.get("terms", ())
        trained.learn(folder / f"{index}.npz", out=folder / str(index), terms=terms)
    return trained


def accuracy(trained, part):
    return 100 * np.mean(np.array(trained.predict(part["x_test"])) == part["y_test"].astype(str))


@pytest.mark.parametrize(
    "case",
    [{"method": name} for name in ABLE] + [{"method": "er", "add": "pronc", "refresh": "diagonal"}],
    ids=lambda case: "-".join(case.values()),
)
def test_five_weekly_updates_are_each_scored_on_their_own_samples(arrays, tmp_path, case):
    trained = learn_weekly(arrays, tmp_path, heads="shared", **case)
    results = trained.results
    assert trained.class_names == results["class_names"] == list("012345")
    assert results["classes"] == [list(map(str, classes)) for classes in WEEKS]
    assert results["test_samples"] == [2 * len(classes) for classes in WEEKS]
    expected = [accuracy(trained, week(arrays, index)) for index in range(5)]
    assert results["accuracy"]["class_il"][-1] == pytest.approx(expected)
    assert trained.predict_proba(arrays["x_test"]).shape == (60, 6)


@pytest.mark.parametrize("case", [{"method": "ncm"}, {"method": "ranpac", "method.ridge": 3}])
def test_on_frozen_features_the_updates_equal_one_fit(arrays, tmp_path, case):
    def model():
        torch.manual_seed(0)
        layers = (
            torch.nn.Flatten(),
            torch.nn.Linear(64, 32),
            torch.nn.Tanh(),
            torch.nn.Linear(32, 6),
        )
        return torch.nn.Sequential(*layers)

    options = suited(BASE | FROZEN | case)
    cltrain.run(dataset=week(arrays, 0), model=model(), tasks=1, out=tmp_path / "0", **options)
    trained = cltrain.load(tmp_path / "0", model=model())
    for index in range(1, 5):
        with pytest.warns(Notice, match="came from Python"):
            trained.learn(week(arrays, index), out=tmp_path / str(index))
    whole = joined([week(arrays, index) for index in range(5)])
    cltrain.run(dataset=whole, model=model(), tasks=1, out=tmp_path / "whole", **options)
    at_once = cltrain.load(tmp_path / "whole", model=model())
    scores = [part.predict_proba(arrays["x_test"]).log() for part in (trained, at_once)]
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", ["icarl", "pronc", "nct"])
def test_a_class_that_comes_back_keeps_one_share_and_one_vertex(arrays, tmp_path, method):
    strategy = learn_weekly(arrays, tmp_path, 3, method=method)._learner.strategy
    held = strategy.memory.samples()
    assert held.labels.bincount().tolist() == [12, 12, 12]
    assert len(held.inputs.flatten(1).unique(dim=0)) == 36
    parts = strategy, *strategy.plugins
    assert [len(v) for part in parts if (v := part.vertices()) is not None] == [3]


@pytest.mark.parametrize("validation", [0.0, 0.25])
def test_data_that_has_grown_adds_only_its_new_samples(arrays, tmp_path, validation):
    options = BASE | FROZEN | {"method": "ncm", "validation": validation}
    weeks = [week(arrays, index) for index in range(3)]
    np.savez(file := tmp_path / "all.npz", **weeks[0])
    cltrain.run(dataset=file, tasks=1, out=tmp_path / "grown0", **options)
    grown = cltrain.load(tmp_path / "grown0")
    for count in (2, 3):
        np.savez(file, **joined(weeks[:count][::-1]))
        with pytest.warns(Notice, match="no new training samples"):
            grown.learn(file, out=tmp_path / f"grown{count}")
    apart = learn_weekly(arrays, tmp_path, 3, **options)
    for key in ("classes", "test_samples", "accuracy"):
        assert grown.results[key] == apart.results[key]
    torch.testing.assert_close(*(part._learner.strategy.means for part in (grown, apart)))
    torch.testing.assert_close(*(part._learner.strategy.lengths for part in (grown, apart)))


def test_a_grown_folder_keeps_its_tasks_and_resumes(arrays, tmp_path):
    photos, names = tmp_path / "photos", ["cat", "dog", "ant"]
    as_folders(photos, week(arrays, 0), names, [""])
    first = cltrain.run(dataset=photos, out=tmp_path / "a", method="er", **BASE)
    later = week(arrays, 1)
    for row, (pixels, label) in enumerate(zip(later["x_train"], later["y_train"], strict=True)):
        save_image(photos / names[label] / f"later{row}.png", pixels)
    with pytest.warns(Notice, match=r"\(cat\) are taken as those"):
        second = cltrain.run(continue_from=tmp_path / "a", out=tmp_path / "b", checkpoint_every=1)
    assert second["classes"] == [["cat", "dog"], ["dog", "ant"]]
    assert second["test_samples"] == [*first["test_samples"], 4]
    (old, _), (new, _) = (s["members"][0] for s in checkpoint.read(tmp_path / "b")["stages"])
    assert len(new) == 12
    assert not torch.isin(new, old).any()
    expected = ending(tmp_path / "b")
    (tmp_path / "b" / "checkpoint.pt").unlink()
    cltrain.run(out=tmp_path / "b", resume=True)
    assert ending(tmp_path / "b") == expected


def test_one_test_set_may_serve_every_week(arrays, tmp_path):
    tests = {key: of_classes(arrays, [0, 1])[key] for key in ("x_test", "y_test")}
    for index in range(2):
        rows = of_classes(arrays, [0, 1])
        np.savez(
            tmp_path / f"{index}.npz", **{k: v[index * 40 :][:40] for k, v in rows.items()} | tests
        )
    cltrain.run(dataset=tmp_path / "0.npz", out=tmp_path / "a", **BASE)
    results = cltrain.run(dataset=tmp_path / "1.npz", continue_from=tmp_path / "a")
    assert results["test_samples"] == [20, 20]


def test_a_checkpoint_without_a_list_of_samples_learns_it_from_its_data(arrays, tmp_path):
    learn_weekly(arrays, tmp_path, 1, method="ncm", **FROZEN)
    stored = checkpoint.read(tmp_path / "0")
    del (
        stored["stages"][0]["after"],
        stored["stages"][0]["members"],
        stored["record"]["class_names"],
    )
    checkpoint.write(stored, tmp_path / "0")
    grown = joined([week(arrays, 0), week(arrays, 1)])
    with pytest.warns(Notice, match="no new training samples"):
        results = cltrain.run(dataset=grown, continue_from=tmp_path / "0")
    assert (results["classes"], results["test_samples"]) == ([["0", "1"], ["1", "2"]], [4, 4])
    (tmp_path / "0.npz").unlink()
    with pytest.warns(Notice, match="too old to list the samples"):
        cltrain.run(dataset=week(arrays, 1), continue_from=tmp_path / "0")


def cameras(arrays, root, parts=("train", "test"), cameras=("roof", "door", "gate")):
    lines = ["path,label,split,task"]
    for index, camera in enumerate(cameras):
        rows = as_folders(root / camera, week(arrays, index), parts=parts)
        lines += [f"{camera}/{path},{label},{part},{camera}" for path, label, part in rows]
    (root / "list.csv").write_text("\n".join(lines))
    return root / "list.csv"


def test_a_manifest_gives_each_task_its_own_rows(arrays, tmp_path):
    options = BASE | {"method": "er", "out": tmp_path / "run", "analyze": True}
    results = cltrain.run(dataset=(file := cameras(arrays, tmp_path)), **options)
    assert results["classes"] == [["0", "1"], ["1", "2"], ["0", "2"]]
    trained = cltrain.load(tmp_path / "run")
    expected = [accuracy(trained, week(arrays, index)) for index in range(3)]
    assert results["accuracy"]["class_il"][-1] == pytest.approx(expected)
    assert results["steps"] == 3 * 2 * 2
    by_class = cltrain.run(dataset=file, tasks=(2, 1), **BASE)
    assert (by_class["classes"], by_class["test_samples"]) == ([["0", "1"], ["2"]], [8, 4])
    file.write_text(file.read_text().replace("0,train,roof", "0,train,gate", 1))
    with pytest.raises(cltrain.InputError, match="not those that the run began with"):
        cltrain.run(out=tmp_path / "run", resume=True)


def test_without_a_test_part_each_task_holds_out_some_of_each_class(arrays, tmp_path):
    results = cltrain.run(dataset=cameras(arrays, tmp_path, ["train"]), **BASE)
    assert results["test_samples"] == [4, 4, 4]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1,test,door", "1,test,", "has no task, and its class 1 has several"),
        ("2,test,door", "2,test,roof", "scores the class 2 in task roof, before any task"),
        ("test,gate", "test,yard", "task 3 has no samples to be scored on"),
    ],
)
def test_an_ambiguous_manifest_is_refused(arrays, tmp_path, old, new, message):
    file = cameras(arrays, tmp_path)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(cltrain.InputError, match=message):
        cltrain.run(dataset=file, **BASE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"method": "l2p"},
            f"l2p cannot learn a class again. These methods can: {'.* '.join(ABLE)}",
        ),
        ({"heads": "per-task"}, "with --heads per-task, a class belongs to one task"),
    ],
)
def test_a_run_that_cannot_learn_a_class_again_is_refused(arrays, tmp_path, options, message):
    with pytest.raises(
        cltrain.InputError, match=f"the class 1 comes back in task 2, but {message}"
    ):
        cltrain.run(dataset=cameras(arrays, tmp_path), **suited(BASE | options))
    with pytest.raises(cltrain.InputError, match=message):
        learn_weekly(arrays, tmp_path, 2, **options)
    assert not (tmp_path / "1").exists()


def test_separate_classes_of_one_name_stay_separate(arrays, tmp_path):
    names = np.array(["crane", "crane", "dog"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Notice)
        first = of_classes(arrays, [0, 1]) | {"class_names": names}
        cltrain.run(dataset=first, out=tmp_path, **BASE)
        results = cltrain.run(
            dataset=of_classes(arrays, [0, 1, 2]) | {"class_names": names}, continue_from=tmp_path
        )
    assert results["classes"] == [["crane", "crane"], ["dog"]]
    assert results["class_names"] == names.tolist()


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from("abcde"), min_size=1, unique=True), min_size=1))
def test_the_classes_seen_so_far_are_always_a_prefix(tasks):
    names = [name for task in tasks for name in task]
    numbers = iter(range(len(names)))
    plan = [[next(numbers) for _ in task] for task in tasks]
    labels = labels_for(Dataset(None, None, names, None, names_recur=True), plan, 0)
    order = list(dict.fromkeys(names))
    assert labels == [[order.index(name) for name in task] for task in tasks]


@pytest.mark.parametrize(("classes", "sizes"), [(2, [2]), (3, [3]), (4, [2, 2]), (5, [3, 2])])
def test_the_default_split_has_no_task_of_one_class(arrays, classes, sizes):
    results = cltrain.run(dataset=of_classes(arrays, range(classes)), method="er", steps=1)
    assert list(map(len, results["classes"])) == sizes
