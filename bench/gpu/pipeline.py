"""The step `pipeline`: what surrounds a run's kernels. That is the precision of frozen features,
the reading of image files, and going on after a capture has failed."""

import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image
from torch import nn

import cltrain
from bench.gpu.machine import Machine
from bench.gpu.table import Row, Rows, checked
from bench.runs import cases, protocol

PRECISIONS: dict[str, dict[str, Any]] = {
    "`--precision fp32 --tf32 false`": {"precision": "fp32", "tf32": False},
    "`--precision fp32 --tf32`": {"precision": "fp32", "tf32": True},
    "`--precision bf16`": {"precision": "bf16"},
}


def rows(machine: Machine) -> Rows:
    yield from frozen_features(machine)
    yield from streaming(machine)
    # torch does not undo a failed capture in full, so this one gets a process of its own.
    yield protocol.in_new_process(failed_capture, machine)


def _timed(machine: Machine, **options: Any) -> tuple[float, dict[str, Any]]:
    """A whole run, which finds nothing in the user's cache and leaves nothing there."""
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=cache),
        warnings.catch_warnings(action="ignore"),
    ):
        start = time.perf_counter()
        results = cltrain.run(device=str(machine.device), **options)
        return time.perf_counter() - start, results


def frozen_features(machine: Machine) -> Rows:
    """The time that more images add to a run of `ncm`, which leaves out building the model."""
    model, side, few, many = (
        (cases.VIT, 224, 512, 8704) if machine.is_gpu else ("test_vit", 32, 8, 40)
    )
    options = {"method": "ncm", "model": model, "weights": "random", "image_size": side, "tasks": 2}
    rates = []
    for name, precision in PRECISIONS.items():
        _, short, long = (
            _timed(machine, dataset=protocol.made_up(count, (3, 32, 32), 4), **options, **precision)
            for count in (few, few, many)
        )
        rates.append((many - few) / max(long[0] - short[0], 1e-3))
        result = f"{rates[-1]:.0f} images a second, {rates[-1] / rates[0]:.2f}× the first row"
        yield Row(f"Frozen features of {model}, {name}", result)


def streaming(machine: Machine) -> Rows:
    """Many short epochs and scorings, where starting the workers anew for each would show."""
    classes, files, epochs, side = (10, 120, 10, 64) if machine.is_gpu else (2, 6, 2, 8)
    options = {"method": "finetune", "model": "convnet", "tasks": classes // 2, "image_size": side}
    options |= {"epochs": epochs, "batch_size": 32 if machine.is_gpu else 4}
    with tempfile.TemporaryDirectory() as folder:
        for number, image in enumerate(protocol.made_up(classes * files, (side, side, 3), 1)[0]):
            path = Path(folder, f"class{number % classes}", f"{number}.jpg")
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(image.numpy()).save(path)
        _timed(machine, dataset=folder, **options | {"epochs": 1})
        workers = 8 if machine.is_gpu else 1
        readings: dict[str, dict[str, Any]] = {
            "held in memory": {"stream": False},
            "streamed by the run's own process": {"stream": True, "workers": 0},
            f"streamed with `--workers {workers}`": {"stream": True, "workers": workers},
        }
        for name, reading in readings.items():
            with mock.patch("os.fork", wraps=os.fork) as fork:
                seconds, results = _timed(machine, dataset=folder, **options, **reading)
            epoch = 1e3 * results["train_seconds"] / (epochs * classes // 2)
            result = f"{epoch:.0f} ms an epoch; {seconds:.1f} s in all; {fork.call_count} forks"
            yield Row(f"Epochs over {classes * files} JPEG files, {name}", result)


def failed_capture(machine: Machine) -> Row:
    """An fp16 run whose capture fails after the optimizer's step, beside one without graphs."""
    data, update = protocol.made_up(512, (3, 8, 8), 4), torch.amp.GradScaler.update
    options = {"method": "er", "precision": "fp16", "lr": 2**-7, "schedule": "constant"}
    options |= {"tasks": 2, "epochs": 1, "augment": False, "fused": True}

    def waiting_in_a_capture(scaler: torch.amp.GradScaler) -> None:
        if machine.is_gpu and torch.cuda.is_current_stream_capturing():
            scaler.get_scale()
        update(scaler)

    weights = []
    for graph in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
        with mock.patch.object(torch.amp.GradScaler, "update", waiting_in_a_capture):
            _, results = _timed(machine, model=model, dataset=data, graph=graph, **options)
        weights.append(nn.utils.parameters_to_vector(model.parameters()).detach())
    error = float((weights[1] - weights[0]).norm() / weights[0].norm())
    has_failed = "capturing a step failed" in (results["environment"]["eager"] or "")
    result = (
        f"{'it failed' if has_failed else 'none failed'}, and the weights differ by {error:.1e}"
    )
    holds = error < 1e-4 and has_failed == machine.is_gpu
    return checked("A run whose capture is made to fail, against an eager one", result, holds)
