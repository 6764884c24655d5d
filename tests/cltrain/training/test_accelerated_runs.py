"""Whole runs whose layers are large enough for the convolution's and the product's kernels."""

import numpy as np
import pytest
import torch
from torch import nn

import clkernels as ck
import cltrain
from tests.cltrain.experiments import TINY_VIT
from tests.helpers import flat, relative_error

pytestmark = pytest.mark.usefixtures("slow_blas")
OPTIONS = {"tasks": 2, "steps": 2, "batch_size": 16, "buffer_size": 24, "lr": 0.01, "device": "cpu"}
OPTIONS |= {"train_per_class": 12, "test_per_class": 10, "refresh": "none"}


def own_model():
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, 32, 3, padding=1), nn.Tanh(), nn.Conv2d(32, 32, 3, padding=1)
    head = nn.Flatten(), nn.Linear(32 * 64, 100), nn.Tanh(), nn.Linear(100, 6)
    return nn.Sequential(*convolutions, *head)


@pytest.mark.parametrize("method", ["derpp", "lwf", "ewc", "gpm"])
def test_a_run_accelerates_a_users_model_and_puts_it_back(arrays, method):
    fast, plain = own_model(), own_model()
    start = flat(fast.parameters())
    with ck.record_backends() as used:
        cltrain.run(model=fast, dataset=arrays, method=method, **OPTIONS)
    with ck.use_backend("reference"):
        cltrain.run(model=plain, dataset=arrays, method=method, **OPTIONS)
    assert {"conv3x3", "conv3x3_backward", "linear"} <= used.keys()
    assert not ck.nn.is_accelerated(fast)
    assert relative_error(flat(fast.parameters()) - start, flat(plain.parameters()) - start) < 1e-3


def test_a_model_that_its_user_accelerated_stays_so(arrays):
    model = ck.nn.accelerate(own_model())
    cltrain.run(model=model, dataset=arrays, **OPTIONS)
    assert ck.nn.is_accelerated(model)


def test_a_resnet_resumes_to_the_same_bits_and_predicts_in_any_batch(arrays, tmp_path, monkeypatch):
    options = OPTIONS | {"model": "slim-resnet18", "method": "icarl", "image_size": 16}
    cltrain.run(dataset=arrays, out=tmp_path / "whole", **options)
    begin_task = cltrain.methods.ICaRL.begin_task

    def stop_in_the_second(method, task, optimizer):
        if task.index:
            raise KeyboardInterrupt
        begin_task(method, task, optimizer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(cltrain.methods.ICaRL, "begin_task", stop_in_the_second)
        cltrain.run(dataset=arrays, out=tmp_path / "broken", **options)
    with ck.record_backends() as used:
        cltrain.run(dataset=arrays, out=tmp_path / "broken", resume=True)
    whole, resumed = (cltrain.load(tmp_path / name) for name in ("whole", "broken"))
    assert used["conv3x3"] == "cpu"
    assert torch.equal(*(flat(run.model.state_dict().values()) for run in (whole, resumed)))
    together = whole.predict_proba(arrays["x_test"])
    alone = np.concatenate([whole.predict_proba(image[None]) for image in arrays["x_test"][:5]])
    np.testing.assert_allclose(alone, together[:5], atol=1e-4)


def test_steps_in_16_bits_cast_frozen_weights_once_a_task(arrays, monkeypatch):
    made, build = [], ck.nn.FrozenCasts
    monkeypatch.setattr(ck.nn, "FrozenCasts", lambda *given: made.append(build(*given)) or made[-1])
    options = OPTIONS | TINY_VIT | {"method": "coda", "precision": "bf16", "fp32_scoring": True}
    with torch.profiler.profile(record_shapes=True) as profile:
        cltrain.run(dataset=arrays, **options)
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    weights = [list(cast.weight.shape) for cast in made[0].casts.values()]
    widest = max(weights, key=lambda shape: shape[1])
    assert len(made) == 2
    assert shapes.count(widest) == 2 * weights.count(widest)
