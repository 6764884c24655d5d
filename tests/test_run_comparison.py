"""The plain loops of bench/runs must do the work of our runs, without our code."""

import collections
import contextlib
import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from timm.layers import PatchEmbed
from torch import nn

import clkernels as ck
from bench.runs import compare, ours, plain, protocol
from bench.runs.cases import CASES
from bench.runs.plain import models as plain_models
from bench.runs.protocol import Job, Outcome
from cltrain import models

TINY = {"classes": 6, "tasks": 2, "train_per_class": 4, "test_per_class": 2, "batch_size": 6}


def tiny(name, **changes):
    case = CASES[name]._replace(**TINY, buffer_size=12, image_size=32, weights="random")
    case = case._replace(model="test_vit" if case.has_prompts else "slim-resnet18")
    case = case._replace(**changes)
    images, labels, test_images, test_labels = protocol.arrays_of(case, protocol.MADE_UP)
    return Job(case, (images[..., :8, :8], labels, test_images[..., :8, :8], test_labels))


@contextlib.contextmanager
def counting_samples():
    """The samples that pass through a model, by whether they need gradients."""
    counts = collections.Counter()

    def count(module, inputs):
        # A run also tries its model on up to four samples, and no batch here is so small.
        if isinstance(module, nn.AdaptiveAvgPool2d | PatchEmbed) and len(inputs[0]) > 4:
            # A run fills its last pass of a frozen ViT with copies, so that all have one size.
            samples = inputs[0].unique(dim=0) if isinstance(module, PatchEmbed) else inputs[0]
            counts[torch.is_grad_enabled()] += len(samples)

    with nn.modules.module.register_module_forward_pre_hook(count):
        yield counts


@pytest.mark.parametrize("name", ["er", "derpp", "icarl", "coda", "koppa"])
def test_both_sides_pass_the_same_samples_through_the_model(name):
    job = tiny(name)
    with counting_samples() as expected:
        own = ours.run(job)
    with counting_samples() as found:
        other = plain.loop(job)
    assert found[True] >= 24
    assert (found, other.steps) == (expected, own.steps)


@pytest.mark.parametrize("name", ["mlp", *plain_models.WIDTHS])
def test_a_plain_model_computes_what_the_built_in_one_does(name):
    model, built_in = plain_models.build(tiny("er", model=name)), models.build(name, (3, 8, 8), 6)
    model.load_state_dict(
        dict(zip(model.state_dict(), built_in.state_dict().values(), strict=True))
    )
    inputs = torch.randn(8, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(model(inputs), built_in(inputs), rtol=1e-3, atol=1e-3)


def test_the_plain_vit_computes_what_ours_does():
    model = plain_models.PromptedViT(tiny("coda").case)
    inputs, prefixes = torch.randn(3, 3, 32, 32), torch.randn(3, 5, 8, model.vit.embed_dim)
    found = model(inputs, prefixes)
    expected = ck.nn.PrefixViT(model.vit)(inputs, prefixes.transpose(0, 1))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_plain_loop_imports_none_of_our_packages():
    code = "import sys, bench.runs.plain; assert not {'clkernels', 'cltrain'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


@pytest.fixture
def measured(monkeypatch):
    """Made-up times in place of runs: a warm-up takes 100 s, ours 1 s and the plain loop 3 s."""
    calls = []

    def measure(name, case, setting, seed):
        is_first = name not in [earlier for earlier, *_ in calls]
        calls.append((name, case, seed))
        seconds = 100.0 if is_first else {"ours": 1.0, "plain": 3.0}[name]
        return Outcome(seconds, seconds + 1, 7, 10.0 * seed), 50.0

    here = contextlib.nullcontext(lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(compare, "measure", measure)
    monkeypatch.setattr(protocol, "own_process", lambda **_: here)
    return calls


def test_on_a_gpu_the_warm_up_sees_every_shape_and_is_not_counted(measured):
    case = CASES["icarl"]
    _, other = compare.compare(case, compare.Setting(device="cuda", rounds=2))
    warm_ups = [(name, case._replace(epochs=1), 0) for name in ("ours", "plain")]
    assert measured == warm_ups + [(n, case, seed) for seed in (0, 1) for n in ("ours", "plain")]
    assert (other.train_most, other.train_ratio, other.run_ratio) == (3, 3, 2)


def test_each_command_adds_its_rows_to_the_file(measured, tmp_path):
    file = tmp_path / "results/runs.csv"
    for threads in "12":
        compare.main(["--dataset=made-up", "--cases=er", "--threads", threads, f"--results={file}"])
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert [(row["threads"], row["code"], row["train_ratio"]) for row in rows] == [
        (threads, *figures)
        for threads in "12"
        for figures in (("clkernels", "1.0"), ("plain loop", "3.0"))
    ]
    assert (rows[0]["torch"], rows[0]["class_il"]) == (torch.__version__, "10.0")


def test_a_case_takes_the_first_samples_of_the_first_classes(tmp_path):
    labels = np.array([2, 1, 0, 1, 0, 0])
    images = np.arange(6, dtype=np.uint8)[:, None, None, None] + np.zeros((4, 5, 3), np.uint8)
    np.savez(
        file := tmp_path / "data.npz", x_train=images, y_train=labels, x_test=images, y_test=labels
    )
    case = CASES["er"]._replace(classes=2, train_per_class=2, test_per_class=1)
    train, train_labels, test, _ = protocol.arrays_of(case, str(file))
    assert train.shape == (4, 3, 4, 5)
    assert (train[:, 0, 0, 0].tolist(), train_labels.tolist()) == ([2, 4, 1, 3], [0, 0, 1, 1])
    assert test[:, 0, 0, 0].tolist() == [2, 1]
    with pytest.raises(ValueError, match="has no class 3"):
        protocol.arrays_of(case._replace(classes=4), str(file))


def test_a_process_of_its_own_has_its_variables_and_its_own_peak():
    ballast = torch.ones(1 << 27)
    with protocol.own_process(**protocol.ALLOCATOR) as call:
        assert call(os.getenv, "MALLOC_MMAP_THRESHOLD_") == str(32 << 20)
        assert call(protocol.peak_mebibytes) < protocol.peak_mebibytes() - ballast.nbytes / 2**21
