"""Whole runs on the stand-in GPU."""

import contextlib
import json
import warnings

import pytest
import torch
from torch import nn

import clkernels as ck
import cltrain
from clkernels.ops import dispatch
from cltrain.cli import main
from cltrain.store import checkpoint
from cltrain.strategy.resolving import resolve
from cltrain.training import devices
from cltrain.training.gpu import graphs, kernel_check
from tests import stand_in
from tests.cltrain.experiments import METHODS, PLUGINS, as_folders, of_classes, suited
from tests.conftest import INTERPRETED
from tests.helpers import flat, relative_error

BASE = {"tasks": 2, "epochs": 1, "batch_size": 4, "train_per_class": 4, "test_per_class": 3}
BASE |= {"buffer_size": 12, "augment": True, "device": "cuda", "checkpoint_every": 0}
HOSTS = {"pronc": "derpp", "cpr": "ewc", "ova": "coda"}
PLAIN = [{"method": name} for name in METHODS] + [
    {"method": HOSTS[name], "add": name} for name in PLUGINS
]
CASES = [
    *PLAIN,
    *(
        case | {"refresh": "diagonal", "precision": ("bf16", "fp16")[n % 2]}
        for n, case in enumerate(PLAIN)
    ),
    {"method": "derpp", "refresh": "kfac", "model": "convnet", "momentum": 0.5},
    {"method": "er", "refresh": "ekfac", "refresh.preset": "official", "optimizer": "adam"},
    {"method": "ewc", "method.curvature": "kfac", "heads": "per-task"},
    {"method": "finetune", "optimizer": "natural"},
    {"method": "finetune", "optimizer": "natural", "precision": "fp16"},
    {"method": "mir", "replay_old_only": True, "steps_per_batch": 2, "replay_size": 2},
    {"method": "ncm", "analyze": True},
    {"method": "nct", "analyze": True},
    {"method": "koppa", "method.router": "ce", "method.refit": 2, "augment": False},
    {"method": "l2p", "add": "ova", "ova.router": "prototypes"},
]


def name(case):
    return "-".join(map(str, case.values()))


@pytest.fixture
def unchecked(monkeypatch):
    """Skips the check of the kernels, and returns the ops that it would have covered."""
    covered = set()

    def note(device, ops=None, *_):
        covered.update(ck.explain_backends() if ops is None else ops)
        return []

    monkeypatch.setattr(ck, "check_kernels", note)
    monkeypatch.setattr(ck, "check_calls", lambda: contextlib.nullcontext([]))
    return covered


@pytest.mark.parametrize("case", CASES, ids=name)
def test_a_method_runs_resumes_continues_and_predicts(arrays, tmp_path, unchecked, case):
    options, first = suited(BASE | case), of_classes(arrays, range(4))
    terms = {"terms": options.get("terms", ())}
    with stand_in.gpu(stand_in.WITHOUT_NVCC) as device, ck.record_backends() as used:
        outcome = cltrain.run(dataset=first, out=tmp_path / "a", **options)
        (tmp_path / "a" / "checkpoint.pt").unlink()
        resumed = cltrain.run(dataset=first, out=tmp_path / "a", resume=True, **terms)
        trained = cltrain.load(tmp_path / "a", device="cuda")
        trained.learn(arrays, out=tmp_path / "b", **terms)
        assert set(trained.predict(arrays["x_test"][:6])) <= set("012345")
        assert all(param.is_cuda for param in trained.model.parameters())
        learner = trained._learner
        excuse = graphs.capture_blocker(learner.stepper, learner.settings.config)
    assert resumed["accuracy"] == outcome["accuracy"]
    assert set(used.values()) == {"triton"}
    assert used.keys() <= unchecked
    assert bool(device.steps) == (case["method"] != "ranpac")
    assert excuse or not [wait for step in device.steps for wait in step.waits]


@pytest.mark.parametrize("method", ["derpp", "pronc", "koppa", "agem", "ewc"])
@pytest.mark.parametrize("installed", [stand_in.WITH_NVCC, ()], ids=["with nvcc", "no kernels"])
def test_no_step_waits_on_the_other_installs(arrays, unchecked, method, installed):
    with stand_in.gpu(installed) as device, warnings.catch_warnings(action="ignore"):
        outcome = cltrain.run(
            dataset=arrays, **suited(BASE | {"method": method, "refresh": "diagonal"})
        )
    assert outcome["backends"]["fisher_ascent_"] == ("cuda" if installed else "reference")
    assert [step.waits for step in device.steps] == [[]] * len(device.steps)


@pytest.mark.parametrize(
    "case",
    [
        {"method": "er"},
        {"method": "derpp"},
        {"refresh": "diagonal"},
        {"method": "pronc"},
        {"method": "koppa"},
    ],
    ids=name,
)
def test_an_install_without_nvcc_needs_no_more_launches(arrays, unchecked, case):
    launches = []
    for installed in (stand_in.WITH_NVCC, stand_in.WITHOUT_NVCC):
        with stand_in.gpu(installed) as device:
            cltrain.run(dataset=arrays, **suited(BASE | {"model": "convnet"} | case))
        launches.append(max(step.launches for step in device.steps[-2:]))
    assert launches[1] == pytest.approx(launches[0], rel=0.05)


def test_streamed_files_and_a_move_between_devices(arrays, tmp_path, unchecked):
    as_folders(tmp_path / "data", arrays)
    options = BASE | {
        "dataset": tmp_path / "data",
        "stream": True,
        "workers": 0,
        "out": tmp_path / "run",
    }
    expected = cltrain.run(**options | {"device": "cpu"})
    (tmp_path / "run" / "checkpoint.pt").unlink()
    with stand_in.gpu(), warnings.catch_warnings(action="ignore"):  # nothing can be pinned
        assert cltrain.run(**options, resume=True)["accuracy"] == expected["accuracy"]
    assert len(cltrain.load(tmp_path / "run", device="cpu").predict(arrays["x_test"])) == 60


@pytest.mark.parametrize("backend", INTERPRETED)
def test_the_main_job_on_the_triton_kernels_ends_at_the_weights_of_the_cpu(backend, tmp_path):
    flags = "run --preset cifar100-derpp-500 --refresh diagonal --dataset fashion-sample --augment "
    flags += (
        "--model convnet --tasks 2 --steps 3 --batch-size 6 --replay-size 6 --train-per-class 4"
    )
    flags += f" --test-per-class 2 --image-size 8 --out {tmp_path}/"
    assert main(f"{flags}cpu --device cpu".split()) == 0
    with stand_in.gpu(stand_in.WITHOUT_NVCC, interpreted=True):
        assert main(f"{flags}cuda --device cuda".split()) == 0
    cpu, cuda = (checkpoint.read(tmp_path / name) for name in ("cpu", "cuda"))
    assert set(cuda["results"]["backends"].values()) == {"triton"}
    assert cuda["results"]["kernel_failures"] == []
    weights = (flat(own["learner"]["descent"]["model"].values()) for own in (cuda, cpu))
    assert relative_error(*weights) < 1e-5


class Planted(nn.Linear):
    def __init__(self, fault):
        super().__init__(64, 6)
        self.fault = fault

    def forward(self, inputs):
        logits = super().forward(inputs.flatten(1))
        return self.fault(logits) if self.training else logits


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(6), "two devices"),
        (lambda x: x + float(x.detach().numpy().max()), "numpy cannot take"),
        (
            lambda x: x + torch.empty_like(x).normal_(generator=torch.Generator()),
            "generator is on cpu",
        ),
    ],
)
def test_a_planted_mix_of_devices_raises(arrays, unchecked, fault, message):
    with stand_in.gpu(), pytest.raises((RuntimeError, TypeError), match=message):
        cltrain.run(model=Planted(fault), dataset=arrays, method="er", **BASE)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x / x.abs().max().item(),
        lambda x: x + x[x > 0].sum(),
        lambda x: x + torch.ones(6).to(x.device),
        lambda x: torch.where(x > 0, x, torch.tensor(0.0)),
    ],
)
def test_a_planted_wait_is_found_with_its_line(arrays, unchecked, fault):
    with stand_in.gpu() as device:
        cltrain.run(model=Planted(fault), dataset=arrays, method="er", **BASE)
    assert (
        device.steps[-1]
        .waits[0]
        .startswith(f"training/test_stand_in.py:{fault.__code__.co_firstlineno} ")
    )


def plant(monkeypatch, op, backend, kernel):
    kernel.planted = True
    monkeypatch.setitem(dispatch.registered()[op].by_backend, backend, kernel)


def cannot_start(*_):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("broken", "successor"), [(["cuda"], "triton"), (["cuda", "triton"], "reference")]
)
@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(lambda *_: None, "differs from the reference"), (cannot_start, "no kernel image")],
)
def test_a_wrong_kernel_is_replaced_before_training(
    arrays, tmp_path, monkeypatch, broken, successor, kernel, cause
):
    options = BASE | {"dataset": arrays, "method": "er"}
    expected = cltrain.run(**options | {"device": "cpu"})
    for backend in broken:
        plant(monkeypatch, "reservoir_update_", backend, kernel)
    with (
        stand_in.gpu(),
        pytest.warns(ck.FallbackWarning, match=f"{cause}.*the {successor} backend"),
    ):
        cltrain.run(out=tmp_path, **options)
    stored = json.loads((tmp_path / "results.json").read_bytes())
    assert stored["accuracy"] == expected["accuracy"]
    assert stored["backends"] == {
        "assemble_batch": "cuda",
        "reservoir_update_": successor,
        "reservoir_draw": "cuda",
    }
    for backend, line in zip(broken, stored["kernel_failures"], strict=True):
        assert f"the {backend} kernel of reservoir_update_" in line


def test_a_binary_that_only_the_runs_own_shapes_get_is_replaced(arrays, tmp_path, monkeypatch):
    options = BASE | {"dataset": arrays, "method": "derpp", "model": "convnet"}
    reference = dispatch.registered()["segment_batch_norm"].by_backend["reference"]

    def wrong_for_the_run(output, inputs, *arguments):
        statistics = reference(output, inputs, *arguments)
        output *= 1 if len(inputs) == 9 else 1.1  # the batch of `check_kernels`
        return statistics

    plant(monkeypatch, "segment_batch_norm", "triton", wrong_for_the_run)
    with stand_in.gpu() as device, pytest.warns(ck.FallbackWarning, match="of shape.*differs"):
        cltrain.run(out=tmp_path / "gpu", **options)
    cltrain.run(out=tmp_path / "cpu", **options | {"device": "cpu"})
    cpu, gpu = (checkpoint.read(tmp_path / name) for name in ("cpu", "gpu"))
    (line,) = gpu["results"]["kernel_failures"]
    assert "the triton kernel of segment_batch_norm, for torch.float32 of shape" in line
    weights = (flat(own["learner"]["descent"]["model"].values()) for own in (gpu, cpu))
    assert relative_error(*weights) < 1e-4
    assert not [wait for step in device.steps for wait in step.waits]


def test_code_of_the_users_has_all_kernels_checked():
    assert "etf_loss" not in kernel_check.needed(resolve({}), None)
    assert kernel_check.needed(resolve({}), nn.Identity()) is None
    assert kernel_check.needed(resolve({"model": "mine:make"}), None) is None


def flags():
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    precisions = matmul.fp32_precision, cudnn.conv.fp32_precision
    return *precisions, cudnn.benchmark, torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("options", "in_steps"),
    [
        ({}, ("tf32", "tf32", True, False)),
        ({"tf32": False, "cudnn_benchmark": False}, ("ieee", "ieee", False, False)),
        ({"fp32_scoring": True}, ("tf32", "tf32", True, False)),
        ({"deterministic": True}, ("tf32", "tf32", False, True)),
    ],
)
def test_tf32_is_for_steps_and_scoring_and_all_flags_are_restored(
    arrays, unchecked, options, in_steps
):
    model, seen, before = Planted(lambda x: x), {True: set(), False: set()}, flags()
    model.register_forward_hook(lambda module, *_: seen[module.training].add(flags()))
    with stand_in.gpu():
        cltrain.run(model=model, dataset=arrays, **BASE | options)
    exact = "ieee", "ieee", *in_steps[2:]  # as in the trial passes
    scoring = exact if options.get("fp32_scoring") else in_steps
    assert seen == {True: {in_steps}, False: {exact, scoring}}
    assert flags() == before
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)


def test_options_that_the_gpu_cannot_honour_are_refused(arrays):
    with stand_in.gpu(capability=(7, 5)), pytest.raises(cltrain.InputError, match=r"sm_80.*fp16"):
        cltrain.run(dataset=arrays, precision="bf16", **BASE)
    with pytest.raises(cltrain.InputError, match="does not go with --deterministic"):
        resolve({"deterministic": True, "cudnn_benchmark": True})


def test_ranks_that_share_a_gpu_are_told_apart(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with stand_in.gpu():
        assert [devices.shared_by_ranks(name) for name in ("cuda", "cpu")] == [True, False]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "device_count", lambda: 2)
            assert [devices.shared_by_ranks(name) for name in ("cuda", "cuda:0")] == [False, True]
