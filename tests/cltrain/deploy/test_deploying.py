"""Probabilities, the classifier as a module, and exported files."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import cltrain
from cltrain.cli import main
from cltrain.data.augment import _resizing
from tests.cltrain.experiments import METHODS, OWN, patterns, suited
from tests.helpers import relative_error

SMALL = {"tasks": 2, "epochs": 1, "train_per_class": 8, "batch_size": 8, "device": "cpu"}
CASES = {name: {"method": name} for name in METHODS} | {
    "er+pronc": {"method": "er", "add": "pronc", "model": "convnet", "image_size": 12},
    "frozen": {"method": "er", "freeze": True, "model": "convnet"},
    "ce": {"method": "koppa", "method.router": "ce", "method.calibration": "statistics"},
}
# Tracing takes seconds, so of the methods that classify in the same way only one is exported.
DISTINCT = ["ranpac", "icarl", "vcl", "frozen", "l2p", "dualprompt", "coda"]
DISTINCT += ["erace", "bic", "slda", "fecam", "slca", "hide", "inflora"]
DISTINCT += ["dernet", "foster", "aper", "ease", "scr", "clser"]
# It runs where importing clkernels fails, and loads each file at two batch sizes.
ELSEWHERE = """
import json, sys
sys.modules["clkernels"] = sys.modules["cltrain"] = None
import numpy as np, torch
samples, answers = np.load(sys.argv[1]), {}
for file in sys.argv[2:]:
    if file.endswith(".pt2"):
        extra = {"class_names.json": ""}
        module = torch.export.load(file, extra_files=extra).module()
        names, run = extra["class_names.json"], lambda x: module(torch.tensor(x)).detach().numpy()
    else:
        import onnxruntime
        session = onnxruntime.InferenceSession(file)
        names = session.get_modelmeta().custom_metadata_map["class_names"]
        run = lambda x: session.run(None, {"samples": x})[0]
    scores = np.concatenate([run(samples[:1]), run(samples[1:])])
    answers[file] = json.loads(names), scores.tolist()
print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")

    def folder(case):
        if not (root / case).exists():
            options = suited(SMALL | CASES[case])
            if options.get("model") == "test_vit":  # two blocks are enough, and quicker to trace
                options = OWN.get(case, {}) | SMALL | CASES[case] | {"model": f"{__name__}:vit"}
                options |= SHALLOW.get(options["method"], {"method.layers": 2})
            cltrain.run(dataset=patterns(), out=root / case, **options)
        return root / case

    return folder


SHALLOW = {"l2p": {}, "inflora": {}, "dualprompt": {"method.layers": 1, "method.shared_layers": 1}}
SHALLOW |= {"aper": {}, "ease": {}}


def vit(classes):
    from timm.models import VisionTransformer

    return VisionTransformer(8, 4, 1, classes, embed_dim=32, depth=2, num_heads=2, mlp_ratio=1)


@pytest.mark.parametrize("case", CASES)
def test_probabilities_rank_as_predict_does_and_the_module_gives_them(run_of, arrays, case):
    trained, samples = cltrain.load(run_of(case), device="cpu"), arrays["x_test"]
    scores = trained.predict_proba(samples)
    assert scores.shape == (60, 6)
    assert torch.allclose(scores.sum(1), torch.ones(60))
    assert [trained.class_names[best] for best in scores.argmax(1)] == trained.predict(samples)
    given = torch.tensor(samples)
    for layout in (given, given[..., 0], given.permute(0, 3, 1, 2)):
        assert relative_error(trained.classifier(layout), scores) < 1e-4
    assert trained.predict_proba([]).shape == (0, 6)


@pytest.mark.parametrize(
    ("suffix", "cases"), [(".pt2", DISTINCT), (".onnx", ["er+pronc", "koppa"])]
)
def test_an_exported_file_runs_without_clkernels(run_of, arrays, tmp_path, suffix, cases):
    files = {case: str(tmp_path / f"{case}{suffix}") for case in cases}
    for case, file in files.items():
        assert main(["export", str(run_of(case)), file]) == 0
    np.save(tmp_path / "samples.npy", arrays["x_test"])
    command = [sys.executable, "-c", ELSEWHERE, tmp_path / "samples.npy", *files.values()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    for case, (names, scores) in zip(cases, json.loads(done.stdout).values(), strict=True):
        trained, scores = cltrain.load(run_of(case), device="cpu"), torch.tensor(scores)
        assert [names[best] for best in scores.argmax(1)] == trained.predict(arrays["x_test"]), case
        assert relative_error(scores, trained.predict_proba(arrays["x_test"])) < 1e-4, case


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 70), st.integers(2, 70), st.integers(2, 70))
def test_the_exported_resizing_is_torchs(height, width, size):
    images = torch.rand(1, 2, height, width, dtype=torch.float64)
    resized = _resizing(height, size) @ images @ _resizing(width, size).T
    assert (
        relative_error(resized, F.interpolate(images, size, mode="bicubic", antialias=True)) < 1e-9
    )


def test_export_refuses_what_it_cannot_write(run_of, tmp_path, capsys):
    (tmp_path / "there.pt2").write_text("mine")
    for name, cause in [("x.pt", "must end in"), ("there.pt2", "exists"), ("a/b.pt2", "folder")]:
        assert main(["export", str(run_of("ncm")), str(tmp_path / name)]) == 2
        assert cause in capsys.readouterr().err
    assert (tmp_path / "there.pt2").read_text() == "mine"
    with pytest.raises(cltrain.InputError, match=r"takes torch.uint8 samples of \(8, 8, 1\)"):
        cltrain.load(run_of("ncm")).classifier(torch.rand(2, 8, 8, 1))


def test_predict_shows_the_best_classes_or_says_unknown(run_of, arrays, tmp_path, capsys):
    np.save(file := tmp_path / "some.npy", arrays["x_test"])
    trained = cltrain.load(run_of("ncm"), device="cpu")
    best = trained.predict_proba(arrays["x_test"]).topk(2)

    def lines(*flags):
        assert main(["predict", str(run_of("ncm")), str(file), *flags]) == 0
        return [line.split("\t")[1:] for line in capsys.readouterr().out.splitlines()]

    shown = lines("--top-k", "2")
    assert [[int(line[0]), int(line[2])] for line in shown] == best.indices.tolist()
    assert [float(line[1]) for line in shown] == pytest.approx(best.values[:, 0].tolist(), abs=1e-4)
    middle = float(best.values[:, 0].sort().values[29:31].mean())
    expected = [
        str(int(c)) if p >= middle else "unknown" for (p, _), (c, _) in zip(*best, strict=True)
    ]
    assert [name for (name,) in lines(f"--min-probability={middle}")] == expected
    for flag in ("--top-k=0", "--min-confidence=90"):
        assert main(["predict", str(run_of("ncm")), str(file), flag]) == 2
