"""Going on from a run whose data has been corrected since."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cltrain
from cltrain.errors import Notice
from cltrain.store import checkpoint
from tests.cltrain.experiments import FROZEN, patterns, save_image
from tests.cltrain.store.test_resume import ending

NAMES, DATA = ["ant", "bee", "cat", "dog", "elk", "fox"], patterns()
pytestmark = pytest.mark.filterwarnings("ignore::cltrain.errors.Notice")


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fill(folder, label, rows=range(15)):
    for row in rows:
        save_image(Path(folder, f"{NAMES[label]}{row}.png"), DATA["x_train"][6 * row + label])


def begin(method="ncm", folder="photos", classes=4, **options):
    for label in range(classes):
        fill(f"{folder}/{NAMES[label]}", label)
    own = {"method.train_first": False} if method in FROZEN else {"lr": 0.1, "batch_size": 4}
    return cltrain.run(dataset=folder, method=method, out="a", **own | options)


def go_on(dataset="photos", source="a", out="b"):
    """Also resumes it, which must find the same data again."""
    results = cltrain.run(dataset=dataset, continue_from=source, out=out)
    assert not results["unscored_classes"]
    assert cltrain.run(out=out, resume=True)["classes"] == results["classes"]
    return results


def answers(run, label):
    return set(cltrain.load(run).predict(DATA["x_test"][label::6]))


def scores(run):
    trained = cltrain.load(run)
    outputs = trained.classifier.outputs(torch.tensor(DATA["x_test"]))
    return trained._learner.strategy.scores(outputs)[:, np.argsort(trained.class_names)]


def fixed_vit(classes):
    from timm.models import VisionTransformer

    torch.manual_seed(0)
    return VisionTransformer(8, 4, 1, 0, embed_dim=16, depth=1, num_heads=2)


@pytest.mark.parametrize("method", FROZEN)
def test_frozen_statistics_equal_those_of_a_run_on_the_corrected_data(method):
    # These are otherwise chosen from the tasks, which the two runs divide differently.
    fixed = {"ranpac": {"method.ridge": 1}, "klda": {"method.gamma": 0.1}}
    options = fixed[method] | {"method.width": 200} if method in fixed else {}
    for label in range(5):
        fill(f"photos/test/{NAMES[label]}", label, range(30, 33))
    fill("photos/train/bee", 2, range(15, 22))
    fill("photos/train/dog", 5, range(4))
    for label in range(4):
        fill(f"photos/train/{NAMES[label]}", label)
    shutil.move("photos/test/elk", "elk")
    # An identity model has no random weights before its features.
    options |= {"model": "identity", "method.train_first": False}
    if method == "aper":
        options |= {"model": f"{__name__}:fixed_vit", "standardize": False}
    cltrain.run(dataset="photos", method=method, out="a", **options)
    for row in range(15, 22):
        shutil.move(f"photos/train/bee/cat{row}.png", "photos/train/cat")
    shutil.rmtree("photos/train/dog")
    fill("photos/train/dog", 3)
    fill("photos/train/elk", 4)
    shutil.move("elk", "photos/test")
    with pytest.warns(Notice, match=r"7 have another label.*was bee, and is cat.*4 have been rem"):
        results = go_on()
    assert results["classes"] == [["ant", "bee"], ["cat", "dog"], ["elk"]]
    cltrain.run(dataset="photos", method=method, out="fresh", **options)
    torch.testing.assert_close(scores("b"), scores("fresh"), atol=1e-3, rtol=1e-3)


def test_a_network_that_learned_the_first_task_stays_as_it_is():
    begin(**{"method.train_first": True})
    shutil.rmtree("photos/bee")
    assert go_on(Path("photos").absolute())["class_names"] == ["ant", "cat", "dog"]
    before, after = (cltrain.load(run).model.state_dict() for run in "ab")
    assert all(torch.equal(before[key], after[key]) for key in before)
    expected = ending(Path("b"))
    Path("b/checkpoint.pt").unlink()
    cltrain.run(out="b", resume=True)
    assert ending(Path("b")) == expected
    fill("photos/elk", 4)
    assert go_on(source="b", out="c")["class_names"] == ["ant", "cat", "dog", "elk"]
    assert answers("c", 4) == {"elk"}


def test_two_classes_that_are_merged_become_one():
    begin()
    shutil.copytree("photos/bee", "photos/cat", dirs_exist_ok=True)
    shutil.rmtree("photos/bee")
    assert sorted(go_on()["class_names"]) == ["ant", "cat", "dog"]


@pytest.mark.parametrize("method", ["ncm", "er"])
@pytest.mark.parametrize(
    ("moves", "names"),
    [
        ({"bee": "wasp"}, ["ant", "wasp", "cat", "dog"]),
        ({"bee": "x", "x": "Bee"}, ["ant", "Bee", "cat", "dog"]),
        ({"bee": "x", "dog": "bee", "x": "dog"}, ["ant", "dog", "cat", "bee"]),
    ],
)
def test_a_renamed_class_stays_one_class(method, moves, names):
    first = begin(method)
    for old, new in moves.items():
        shutil.move(f"photos/{old}", f"photos/{new}")
    fill("photos/elk", 4)
    results = go_on()
    assert results["classes"] == [names[:2], names[2:], ["elk"]]
    assert results["test_samples"] == [*first["test_samples"], 3]
    assert answers("b", 1) == {names[1]}


def test_a_new_name_alone_is_taken_too():
    begin()
    shutil.move("photos/bee", "photos/wasp")
    go_on()
    assert answers("b", 1) == {"wasp"}


@pytest.mark.parametrize("folder", ["photos", "more"])
def test_new_photos_under_another_case_join_their_class(folder):
    begin("er")
    fill(f"{folder}/BEE", 1, range(15, 25))
    assert go_on(folder)["classes"][2:] == [["bee"]]
    fill("last/elk", 4)
    assert go_on("last", "b", "c")["class_names"] == NAMES[:5]


@pytest.mark.parametrize("given", ["photos", "more"])
@pytest.mark.parametrize("removes", [False, True])
def test_other_methods_refuse_and_say_how_to_go_on(given, removes):
    begin("er")
    for row in range(5):
        shutil.move(f"photos/bee/bee{row}.png", "." if removes else "photos/cat")
    fill(f"{given}/elk", 4)
    cause = "have been removed" if removes else r"bee\d\.png was bee, and is cat"
    with pytest.raises(cltrain.InputError, match=f"{cause}.*er cannot unlearn.*Start a new run"):
        go_on(given)


def test_an_earlier_folder_may_be_tidied_or_corrected_too():
    begin()
    fill("more/bee", 1, range(15, 25))
    fill("more/elk", 4)
    go_on("more")
    shutil.move("photos/bee", "photos/wasp")
    shutil.move("photos/ant/ant0.png", "photos/ant/first.png")
    fill("last/fox", 5)
    results = go_on("last", "b", "c")
    assert results["classes"] == [["ant", "wasp"], ["cat", "dog"], ["wasp", "elk"], ["fox"]]
    shutil.rmtree("photos/cat")
    results = go_on("last", "c", "d")
    assert results["classes"] == [["ant", "wasp"], ["dog"], ["wasp", "elk"], ["fox"]]
    assert results["train_samples"] == [24, 12, 20, 12]


def test_a_folder_that_is_filled_anew_loses_no_class():
    begin()
    shutil.rmtree("photos")
    fill("photos/elk", 4)
    assert cltrain.run(continue_from="a")["class_names"] == NAMES[:5]


def test_labels_that_contradict_each_other_or_missing_data_are_refused():
    begin()
    fill("more/cat", 1, range(5))
    with pytest.raises(cltrain.InputError, match="one sample with different labels"):
        go_on("more")
    shutil.rmtree("photos")
    with pytest.raises(cltrain.InputError, match="of its other samples are not at hand"):
        go_on("more")


def test_labels_of_arrays_from_python_are_corrected():
    inputs, labels = DATA["x_train"], DATA["y_train"]
    wrong = np.where((labels == 1) & (np.arange(240) > 30), 2, labels)
    cltrain.run(dataset=(inputs, wrong), method="slda", out="a", steps=5)
    cltrain.load("a").learn((inputs, labels), out="b")
    assert answers("b", 1) == {"1"}


def test_a_checkpoint_without_labels_tells_them_by_the_order_of_its_samples():
    begin("er")
    stored = checkpoint.read(Path("a"))
    del stored["stages"][0]["after"]["labelled"]
    checkpoint.write(stored, Path("a"))
    fill("photos/elk", 4)
    go_on()
    for row in range(3):
        shutil.move(f"photos/ant/ant{row}.png", "photos/bee")
    with pytest.raises(cltrain.InputError, match="have another label now"):
        go_on(out="c")


def test_colour_photos_do_not_turn_grey_unnoticed():
    begin()
    fill("photos/elk", 4)
    grey = DATA["x_test"][4].repeat(3, 2)
    save_image(Path("photos/elk/rgb.png"), grey)
    go_on()
    save_image(Path("photos/elk/red.png"), grey * np.uint8([1, 0, 0]))
    with pytest.raises(cltrain.InputError, match=r"red\.png is in colour"):
        go_on(out="c")
