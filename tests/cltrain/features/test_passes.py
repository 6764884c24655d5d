"""Runs that share stored features, and the precision of features and scoring."""

import contextlib
from unittest import mock

import pytest
import torch
from timm.layers import PatchEmbed
from timm.models import VisionTransformer
from torch import nn

import clkernels as ck
import cltrain
from cltrain.errors import Notice
from cltrain.features.store import Store
from cltrain.options.run import CacheOptions
from cltrain.store import checkpoint
from tests import stand_in
from tests.cltrain.experiments import experiment, of_classes, patterns
from tests.helpers import relative_error

SMALL = {"method": "ncm", "method.train_first": False, "tasks": 3, "device": "cpu"}
DATA = {key: own[:36] for key, own in patterns().items()}


def vit(seed=0, classes=6, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "in_chans": 1, "num_classes": 0}
        model = VisionTransformer(8, 2, **sizes | options)
    model.reset_classifier(classes)
    return model


@pytest.fixture
def passed(monkeypatch):
    """Each image that goes through a ViT."""
    images, forward = [], PatchEmbed.forward

    def noting(self, inputs):
        images.extend(tuple(image.flatten().tolist()) for image in inputs)
        return forward(self, inputs)

    monkeypatch.setattr(PatchEmbed, "forward", noting)
    return images


def run(model=None, data=DATA, **options):
    defaults = SMALL if options.get("method", "ncm") in ("ncm", "slda", "fecam") else {"tasks": 3}
    return cltrain.run(model=model or vit(), dataset=data, **defaults | options)


def features(model=None, **options):
    trainer = experiment(DATA, model or vit(), **SMALL | options)
    return trainer.strategy.features(trainer.tasks[0].train)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "slda", "seed": 3, "class_seed": 5, "eval_batch_size": 7},
        {"method": "ranpac", "method.width": 50, "tasks": 2, "train_per_class": 4},
        {"method": "er", "freeze": True, "epochs": 1},
    ],
    ids=lambda options: options["method"],
)
def test_a_second_run_makes_no_pass(passed, tmp_path, options):
    run()
    assert len(set(passed)) == 72
    passed.clear()
    run(out=tmp_path, **options)
    assert not passed


@pytest.mark.parametrize("options", [{}, {"method": "er", "freeze": True, "epochs": 1}], ids=str)
def test_the_flops_owe_nothing_to_what_the_store_held(options):
    with ck.analysis.FlopCounter() as backbone:
        vit(classes=0)(torch.zeros(36, 1, 8, 8))
    unstored, cold, warm = (run(cache=on, **options)["flops"] for on in (False, True, True))
    assert unstored == cold == warm == pytest.approx(backbone.total, rel=0.02)


def test_a_continued_run_passes_only_the_new_samples(passed, tmp_path):
    run(vit(classes=4), of_classes(DATA, range(4)), tasks=2, out=tmp_path / "old")
    passed.clear()
    with pytest.warns(Notice, match="not learned again"):
        cltrain.run(model=vit(classes=4), dataset=DATA, continue_from=tmp_path / "old")
    assert len(set(passed)) == 24


def test_prompt_methods_take_their_queries_from_it(passed):
    expected = features()
    with mock.patch("tests.cltrain.experiments.TINY_VIT", {}):
        trainer = experiment(DATA, vit(), method="l2p", model="<VisionTransformer>")
    passed.clear()
    samples = trainer.tasks[0].train
    assert torch.equal(trainer.strategy.queries(samples), expected)
    assert not passed
    own = trainer.strategy.model.queries(trainer.strategy.transform.plain(samples.inputs))
    assert relative_error(expected, own) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("follows_batch", [False, True])
def test_the_bits_owe_nothing_to_what_the_store_held(monkeypatch, precision, follows_batch):
    if follows_batch:  # as a kernel might round
        forward = PatchEmbed.forward
        monkeypatch.setattr(PatchEmbed, "forward", lambda s, x: forward(s, x + 0.1 * x.mean()))
    expected = features(precision=precision, cache=False)
    assert not Store(CacheOptions()).folder.exists()
    run(precision=precision, class_seed=1, train_per_class=3)
    for _ in ("partly filled", "filled"):
        assert torch.equal(features(precision=precision), expected)


def test_features_that_follow_the_thread_count_are_kept_apart(monkeypatch):
    forward, threads = PatchEmbed.forward, [2]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(PatchEmbed, "forward", lambda self, x: forward(self, x + threads[-1]))
    on_two = features()
    threads.append(1)
    assert not torch.equal(features(), on_two)
    assert torch.equal(features(), features(cache=False))


def nudged():
    (model := vit()).blocks[0].mlp.fc1.bias.data[0] += 0.1
    return model


def rescaled():
    (model := vit()).blocks[0].norm1.eps = 0.1
    return model


def hooked():
    (model := vit()).blocks[0].register_forward_hook(lambda _, __, tokens: tokens + tokens**2)
    return model


@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((model, {}) for model in (nudged, rescaled, hooked, lambda: vit(num_heads=4))),
        (vit, {"precision": "bf16"}),
        (vit, {"mean": (0.2,), "std": (0.5,)}),
        (vit, {"image_size": 8, "crop_share": 0.75}),
    ],
)
def test_nothing_stale_is_read(model, options):
    usual, expected = features(), features(model(), cache=False, **options)
    assert not torch.equal(usual, expected)
    assert torch.equal(features(model(), **options), expected)


def test_other_kernels_have_other_entries(slow_blas):
    features()
    with ck.use_backend("reference"):
        assert torch.equal(features(), features(cache=False))
    assert len(Store(CacheOptions()).listing()) == 2


def test_a_write_that_leaves_no_version_is_seen():
    trainer = experiment(DATA, model := vit(), **SMALL)
    samples = trainer.tasks[0].train
    trainer.strategy.features(samples)
    model.blocks[0].mlp.fc1.bias.data[0] += 0.1
    assert torch.equal(trainer.strategy.features(samples[:]), features(nudged(), cache=False))


def test_a_model_with_the_users_own_code_is_not_stored():
    class Doubled(nn.Module):
        def forward(self, tokens):
            return 2 * tokens

    (model := vit()).norm = Doubled()
    run(model)
    assert not Store(CacheOptions()).folder.exists()


def test_a_run_resumes_exactly_without_its_store(tmp_path):
    whole = run(method="slda", out=tmp_path / "whole")
    with (
        mock.patch("cltrain.training.trainer.Trainer.stop_requested", return_value=True),
        pytest.raises(KeyboardInterrupt),
    ):
        run(method="slda", out=tmp_path / "cut")
    moved = {"out": tmp_path / "cut", "resume": True, "cache_dir": tmp_path / "elsewhere"}
    assert run(method="slda", **moved)["accuracy"] == whole["accuracy"]
    first, second = (
        checkpoint.read(tmp_path / name)["learner"]["descent"]["strategy"]["lda"]
        for name in ("whole", "cut")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 6))


@pytest.mark.parametrize(("model", "options"), [(vit, {}), (mlp, {"method": "er", "lr": 0.3})])
def test_predictions_have_the_precision_of_the_run(tmp_path, model, options):
    results = run(model(), precision="bf16", out=tmp_path, **options)

    def loaded():
        return cltrain.load(tmp_path, model=model(), device="cpu")

    names = loaded().predict(DATA["x_test"])
    right = sum(name == str(label) for name, label in zip(names, DATA["y_test"], strict=True))
    assert 100 * right / 36 == pytest.approx(results["summary"]["accuracy"])
    exact = loaded().classifier(torch.tensor(DATA["x_test"])).detach()
    rounding = relative_error(loaded().predict_proba(DATA["x_test"]), exact)
    assert 1e-4 < rounding < 0.2
    # An earlier release had no such option, and scored in fp32.
    stored = torch.load(tmp_path / "checkpoint.pt")
    for kind in ("asked", "resolved"):
        del stored["options"][kind]["fp32_scoring"]
    torch.save(stored, tmp_path / "checkpoint.pt")
    assert relative_error(loaded().predict_proba(DATA["x_test"]), exact) < rounding / 20


def test_scoring_rounds_the_features_but_not_the_logits():
    trainer = experiment(DATA, vit(), method="er", precision="bf16")
    strategy, samples = trainer.strategy, trainer.tasks[0].test
    with torch.no_grad():
        (outputs,) = strategy.outputs(samples, 100)
        exact = strategy.network(strategy.transform.plain(samples.inputs))
        assert relative_error(outputs.logits, strategy.network.head(outputs.features)) < 1e-6
    assert 1e-4 < relative_error(outputs.features, exact.features) < 3e-2


@pytest.mark.parametrize("options", [{}, {"tf32": False}, {"fp32_scoring": True}], ids=str)
def test_tf32_reaches_a_gpus_passes_and_not_the_statistics(options):
    seen = {PatchEmbed: set(), ck.nn.StreamingLDA: set()}

    def noting(kind, name):
        def call(self, inputs, *more):
            if len(inputs):
                seen[kind].add(torch.backends.cuda.matmul.fp32_precision)
            return usual(self, inputs, *more)

        usual = getattr(kind, name)
        return mock.patch.object(kind, name, call)

    with contextlib.ExitStack() as stack:
        for context in (noting(PatchEmbed, "forward"), noting(ck.nn.StreamingLDA, "update")):
            stack.enter_context(context)
        stack.enter_context(stand_in.gpu())
        run(method="slda", device="cuda", tasks=1, **options)
    assert list(seen.values()) == [{"ieee" if options else "tf32"}, {"ieee"}]
