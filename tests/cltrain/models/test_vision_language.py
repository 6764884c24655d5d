import contextlib
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("transformers")

import clkernels as ck
import cltrain
from cltrain import InputError, cli
from cltrain.store import results
from tests import stand_in
from tests.cltrain import emulated_graphs
from tests.cltrain.experiments import METHODS, OWN
from tests.cltrain.two_towers import NAMES, named, save, their_outputs
from tests.helpers import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::cltrain.errors.NearChance")
QUICK = {"tasks": 3, "epochs": 1, "batch_size": 8, "class_order": NAMES}
IMAGES = named()["x_test"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: save(kind, tmp_path_factory.mktemp(kind)) for kind in ("siglip", "clip")}


@pytest.fixture(params=["siglip", "clip"])
def folder(folders, request):
    return folders[request.param]


@pytest.fixture
def clip(folders):
    return folders["clip"]


def learned(folder, out, method="zeroshot", classes=range(6), **options):
    order = {"class_order": [NAMES[number] for number in classes], "tasks": len(classes) // 2}
    options = QUICK | order | {"dataset": named(classes)} | options
    cltrain.run(model=str(folder), method=method, out=out, **options)
    return cltrain.load(out)


def sentences(names, template="This is a photo of {}."):
    return [template.format(name.replace("_", " ")) for name in names]


def logits(trained, images=IMAGES):
    """Up to a constant for each sample."""
    found = trained.predict_proba(images).log() / trained.classifier.scale
    return centred(found)


def centred(scores):
    return scores - scores.mean(1, keepdim=True)


def test_zero_shot_equals_the_model_of_transformers(folder, tmp_path):
    theirs = their_outputs(folder, IMAGES, sentences(NAMES)).logits_per_image
    trained = learned(folder, tmp_path)
    assert relative_error(logits(trained), centred(theirs)) < 1e-3
    assert trained.predict(IMAGES) == [NAMES[best] for best in theirs.argmax(1)]
    assert [task["cost"] for task in trained.results["zero_shot"]] == [0, 0, None]


def test_templates_may_have_commas_and_are_averaged(folder, tmp_path):
    templates = "a drawing, of {}", "{}"
    parts = [their_outputs(folder, IMAGES, sentences(NAMES, template)) for template in templates]
    cosines = parts[0].image_embeds @ F.normalize(sum(part.text_embeds for part in parts)).T
    trained = learned(folder, tmp_path, method_options={"template": " | ".join(templates)})
    assert relative_error(*(F.normalize(x) for x in (logits(trained), centred(cosines)))) < 1e-3


def test_the_mix_follows_its_formula_in_any_order_of_tasks(clip, tmp_path):
    rows = torch.arange(39)  # Three classes have 7 images, and three have 6.
    data = {key: own[: len(rows)] for key, own in named().items()}
    train, test = (their_outputs(clip, x, sentences(NAMES)) for x in (data["x_train"], IMAGES))
    lda = ck.nn.StreamingLDA(24)
    lda.update(train.image_embeds, rows % 6)
    offsets, spare = test.image_embeds[:, None] - lda.means, 2 / (1 / 7 + 1 / 6) - 1
    distances = (offsets @ lda.precision() * offsets).sum(2) / (1 + 1 / lda.counts)
    expected = test.logits_per_image - 0.1 * spare / (spare + 10) / 24**0.5 * distances / 2
    options = {"dataset": data, "method_options": {"weight": 0.1}}
    for name, order in {"forward": [*range(6)], "shuffled": [4, 1, 5, 0, 3, 2]}.items():
        trained = learned(clip, tmp_path / name, "textlda", order, **options)
        assert relative_error(logits(trained), centred(expected[:, order])) < 1e-3


@pytest.mark.parametrize("method", ["finetune", "joint", "derpp", "ewc", "wa", "slca"])
def test_a_trained_head_starts_at_the_zero_shot_logits(folder, tmp_path, method):
    theirs = their_outputs(folder, IMAGES, sentences(NAMES)).logits_per_image
    trained = learned(folder, tmp_path, method, lr=1e-9)
    found = trained.classifier.outputs(torch.tensor(IMAGES)).logits
    assert relative_error(found, theirs) < 1e-3


def test_the_names_of_later_tasks_do_not_reach_training(clip, tmp_path):
    heads = []
    for number, names in enumerate([NAMES, [*NAMES[:4], "owl", "cup"]]):
        options = {"dataset": named(names=names), "class_order": names, "checkpoint_every": 0}
        learned(clip, out := tmp_path / str(number), "finetune", **options)
        heads.append(cltrain.load(out / "checkpoint.previous.pt").model.head.weight)
    assert len(heads[0]) == 4
    assert torch.equal(*heads)


@pytest.mark.parametrize("method", [*METHODS, "zeroshot", "textlda"])
def test_every_method_predicts_as_it_was_scored_and_goes_on(folders, tmp_path, method):
    own = dict(OWN.get(method, {}))
    own |= {
        "dualprompt": {"method.shared_layers": 1, "method.layers": 1},
        "gdumb": {"buffer_size": 12},
    }.get(method, {"method.layers": 2} if method in ("coda", "koppa", "hide") else {})
    folder = folders["clip" if len(method) % 2 else "siglip"]
    np.savez(file := tmp_path / "old.npz", **named(range(4)))
    trained = learned(folder, tmp_path / "a", method, range(4), dataset=file, **own)
    after = trained.learn(named([4, 5]), out=tmp_path / "b", terms=own.get("terms", ()))
    right = np.array(trained.predict(IMAGES)) == named()["y_test"]
    assert 100 * right.mean() == pytest.approx(after["summary"]["accuracy"])
    assert len(after["accuracy"]["class_il"][-1]) == 3


@pytest.mark.parametrize(
    "options",
    [{"method": "derpp", "momentum": 0.5}, {"method": "er", "freeze": True}, {"method": "textlda"}],
    ids=str,
)
def test_a_run_resumes_and_goes_on_without_the_files_of_its_model(clip, tmp_path, options):
    copy = shutil.copytree(clip, tmp_path / "model")
    every = 0 if options["method"] == "textlda" else 1
    options = options | {"classes": range(4), "epochs": 2, "checkpoint_every": every}
    unbroken = learned(copy, out := tmp_path / "run", **options)
    shutil.rmtree(copy)
    (out / "checkpoint.pt").unlink()
    resumed = cltrain.run(dataset=named(range(4)), out=out, resume=True)
    assert resumed["zero_shot"] == unbroken.results["zero_shot"]
    trained = cltrain.load(out)
    assert torch.equal(trained.predict_proba(IMAGES), unbroken.predict_proba(IMAGES))
    trained.learn(named([4, 5]), out=tmp_path / "more")
    assert sorted(trained.class_names) == sorted(NAMES)


def test_the_cost_of_a_task_is_measured_and_reported(clip, tmp_path):
    # Random towers are right by chance, so the later classes are those that they get right.
    right = their_outputs(clip, IMAGES, sentences(NAMES)).logits_per_image.argmax(1)
    order = (right == torch.arange(30) % 6).view(5, 6).sum(0).argsort(stable=True).tolist()
    options = {"backbone_lr": 0.03, "epochs": 3}
    learned(clip, tmp_path / "run", "finetune", order, tasks=2, **options)
    alone = learned(clip, tmp_path / "first", "finetune", order[:3], tasks=1, **options)
    later = named(order[3:])
    theirs = their_outputs(clip, later["x_test"], sentences(NAMES))
    moved = alone.classifier.outputs(torch.tensor(later["x_test"])).features
    before, after = (
        100 * np.mean(np.array(NAMES)[(part @ theirs.text_embeds.T).argmax(1)] == later["y_test"])
        for part in (theirs.image_embeds, moved)
    )
    assert before != after
    first, last = results.read(tmp_path / "run" / "results.json")["zero_shot"]
    assert first == pytest.approx({"before": before, "after": after, "cost": before - after})
    assert last == dict.fromkeys(first)
    assert cli.main(["report", str(tmp_path / "run"), "--out", str(tmp_path / "report")]) == 0
    assert f"{before - after:.2f}" in (tmp_path / "report" / "zero-shot.md").read_text("utf-8")
    assert "zero-shot.csv" in (tmp_path / "report" / "index.html").read_text("utf-8")


@pytest.mark.parametrize("method", ["zeroshot", "ncm", "textlda"])
def test_an_added_class_wins_where_its_name_fits_best(folder, tmp_path, method):
    best = their_outputs(folder, IMAGES, sentences(NAMES)).logits_per_image.argmax(1).tolist()
    added = [best[0], next(n for n in range(6) if n != best[0])]
    trained = learned(folder, tmp_path, method, kept := [n for n in range(6) if n not in added])
    before = trained.predict(IMAGES)
    trained.add_classes([NAMES[added[0]], NAMES[kept[0]].upper()])
    trained.add_classes(f"{NAMES[added[1]]}, {NAMES[added[0]]},")
    assert trained.class_names == [NAMES[number] for number in (*kept, *added)]
    expected = [NAMES[n] if n in added else own for n, own in zip(best, before, strict=True)]
    assert trained.predict(IMAGES) == expected
    probabilities, confidence = trained.predict_with_confidence(IMAGES)
    assert torch.allclose(probabilities.sum(1), torch.ones(30))
    assert confidence[0] > 0.8


def test_the_commands_add_classes_and_export_them(clip, tmp_path, capsys):
    trained = learned(clip, run := tmp_path / "run", "textlda", range(4))
    trained.add_classes(["bus", "rose", "owl"])
    np.save(file := tmp_path / "new.npy", IMAGES)
    capsys.readouterr()
    assert cli.main(["predict", str(run), str(file), "--classes", "bus,rose,owl"]) == 0
    answers = [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()]
    assert answers == trained.predict(IMAGES)
    flags = ["--classes", "bus,rose,owl", "--confidence"]
    assert cli.main(["export", str(run), str(tmp_path / "x.pt2"), *flags]) == 0
    extra = {"class_names.json": ""}
    exported = torch.export.load(tmp_path / "x.pt2", extra_files=extra).module()
    assert json.loads(extra["class_names.json"]) == trained.class_names
    pairs = zip(
        exported(torch.tensor(IMAGES)), trained.predict_with_confidence(IMAGES), strict=True
    )
    assert all(relative_error(*pair) < 1e-4 for pair in pairs)
    trained.learn(named([5]), out=tmp_path / "more")
    assert trained.class_names[4:] == ["rose", "bus", "owl"]


@pytest.mark.parametrize("form", ["{}", "class_{}", "n0144076{}", "Label {}"])
def test_numbers_are_no_names(clip, tmp_path, form):
    names = [form.format(number) for number in range(6)]
    options = {"dataset": named(names=names), "class_order": names}
    with pytest.raises(InputError, match=f"zeroshot needs class names .* unlike {names[0]}"):
        learned(clip, tmp_path, **options)
    trained = learned(clip, tmp_path, "ncm", **options)
    assert trained.results["summary"]["accuracy"] > 90
    with pytest.raises(InputError, match="have names in words"):
        trained.add_classes(["owl"])


def test_other_bad_input_is_named(clip, tmp_path):
    with pytest.raises(InputError, match="needs a pretrained SigLIP or CLIP"):
        learned("mlp", tmp_path / "a")
    with pytest.raises(InputError, match=r"--method\.template needs \{\}"):
        learned(clip, tmp_path / "a", method_options={"template": "a photo"})
    copy = shutil.copytree(clip, tmp_path / "model")
    (copy / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        learned(copy, tmp_path / "a")
    trained = learned(clip, tmp_path / "a", classes=range(4))
    with pytest.raises(InputError, match="--classes needs class names"):
        trained.add_classes("1,2")
    with pytest.raises(InputError, match="zeroshot needs class names"):
        trained.learn(named([4, 5], list("012345")), out=tmp_path / "b")
    assert trained.class_names == NAMES[:4]
    with pytest.raises(InputError, match="nct has features of its own"):
        learned(clip, tmp_path / "c", "nct", method_options={"projector": 24}).add_classes("owl")


def test_a_text_vector_depends_on_its_own_name_alone(folder):
    towers = []

    class Reading(cltrain.methods.ZeroShot):
        def begin_task(self, task, optimizer):
            towers.append(self.context.texts.state_dict() | {"known": {}})

    cltrain.run(model=str(folder), method=Reading, dataset=named(), tasks=1)
    alone = cltrain.TextTower(**towers[0])

    @settings(max_examples=5, deadline=None, derandomize=True)
    @given(st.lists(st.text(max_size=200), max_size=3))
    def check(others):
        vectors = cltrain.TextTower(**towers[0]).vectors([*others, "fox"])
        assert torch.equal(vectors[-1], alone.vectors(["fox"])[0])
        assert torch.allclose(vectors.norm(dim=1), torch.ones(len(vectors)))

    check()


@pytest.mark.parametrize("method", ["textlda", "derpp"])
def test_on_a_gpu_it_runs_goes_on_and_adds_classes(folder, tmp_path, monkeypatch, method):
    monkeypatch.setattr(ck, "check_kernels", lambda *_: [])
    monkeypatch.setattr(ck, "check_calls", lambda: contextlib.nullcontext([]))
    with stand_in.gpu(stand_in.WITHOUT_NVCC):
        trained = learned(folder, tmp_path / "a", method, range(2), device="cuda")
        trained.learn(named([2, 3]), out=tmp_path / "b")
        trained.add_classes("owl")
        assert trained.results["config"]["device"].startswith("cuda")
        assert trained.predict_with_confidence(IMAGES)[0].shape == (30, 5)


def test_captured_steps_follow_the_growing_head(clip, tmp_path, monkeypatch):
    replays = emulated_graphs.install(monkeypatch)
    options = {"fused": True, "lr": 2**-7, "backbone_lr": 2**-9, "epochs": 4, "buffer_size": 12}
    heads = [
        learned(clip, tmp_path / str(graph), "derpp", graph=graph, **options).model.head.weight
        for graph in (False, True)
    ]
    assert replays
    assert torch.equal(*heads)
