"""The methods whose usual defaults do not suit a pretrained model."""

import numpy as np
import pytest
import torch
from torch import nn

import cltrain
from cltrain.strategy.resolving import resolve
from tests.cltrain.experiments import experiment

DINO = {"model": "facebook/dinov2-small"}


@pytest.mark.parametrize(
    ("options", "read", "usual", "pretrained"),
    [
        ({"method": "csrel"}, lambda s: s.method.alpha, 4, 1),
        ({"method": "gdumb"}, lambda s: s.config.epochs, 128, 8),
        (
            {"method": "pass"},
            lambda s: (s.method.temperature, s.config.batch_size),
            (0.1, 64),
            (1, 16),
        ),
        ({"method": "nct"}, lambda s: (s.method.projector, s.method.align), (0, 18), (512, 60)),
        ({"method": "pronc"}, lambda s: s.method.classifier, "etf", "linear"),
        ({"method": "er", "add": "pronc"}, lambda s: s.added["pronc"].classifier, "etf", "linear"),
    ],
)
def test_they_apply_only_to_a_slow_pretrained_backbone(options, read, usual, pretrained):
    assert read(resolve(options | DINO)) == pretrained
    for other in ({}, DINO | {"backbone_lr": 0.01}, DINO | {"weights": "random"}):
        assert read(resolve(options | other)) == usual


def test_a_given_option_wins():
    assert resolve(DINO | {"method": "gdumb", "epochs": 3}).config.epochs == 3
    assert resolve(DINO | {"method": "nct", "method.projector": 0}).method.projector == 0


@pytest.mark.parametrize("method", ["nct", "pronc"])
def test_an_etf_method_learns_on_features_that_barely_move(method):
    random, labels = np.random.default_rng(0), np.arange(300) % 6
    inputs = (random.normal(size=(6, 32))[labels] + random.normal(size=(300, 32))).astype("f4")
    settings = resolve(DINO | {"method": method})
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 2 if method == "pronc" else 6))
    options = {"method_options": vars(settings.method), "backbone_lr": settings.config.backbone_lr}
    results = cltrain.run(dataset=(inputs, labels), model=model, method=method, **options)
    assert results["summary"]["class_il"] > 85


@pytest.mark.parametrize(("is_older", "slow_tensors"), [(False, 4), (True, 16)])
def test_only_an_older_runs_projector_takes_the_backbones_rate(arrays, is_older, slow_tensors):
    stepper = experiment(arrays, method="nct", backbone_lr=1e-5, **{"method.projector": 16}).stepper
    stepper.load_state_dict(stepper.state_dict() | {"added_join_backbone": is_older})
    group = stepper.optimizer.param_groups[1]
    assert (group["lr"], len(group["params"])) == (1e-5, slow_tensors)
