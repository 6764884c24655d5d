"""Frozen and slowly trained backbones, adapters, and the defaults for a pretrained model."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cltrain
from cltrain.errors import NearChance
from cltrain.strategy.resolving import resolve
from tests.cltrain.experiments import of_classes
from tests.helpers import flat, relative_error

SMALL = {"tasks": 3, "epochs": 2, "batch_size": 8, "device": "cpu"}


class Counting(nn.Module):
    def __init__(self, classes=6, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), norm(32), nn.ReLU())
        self.head, self.samples = nn.Linear(32, classes), 0

    def forward(self, inputs):
        self.samples += len(inputs) * (len(inputs) not in (2, 4))  # The engine's probes.
        return self.head(self.body(inputs))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "ncm", "method.train_first": False, "eval_batch_size": 45},
        {"method": "ranpac", "method.width": 50},
        {"method": "derpp", "freeze": True, "refresh": "diagonal"},
        {"method": "icarl", "freeze": True},
    ],
    ids=lambda options: options["method"],
)
def test_a_frozen_backbone_sees_each_sample_once(arrays, options):
    model = Counting(norm=nn.BatchNorm1d)
    before = flat(model.body.state_dict().values()).clone()
    assert cltrain.run(model=model, dataset=arrays, **SMALL | options)["summary"]["task_il"] > 60
    assert model.samples == 240 + 60
    assert torch.equal(flat(model.body.state_dict().values()), before)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_a_backbone_that_the_user_froze_is_scored_once_unless_its_statistics_move(arrays, norm):
    def run(method):
        (model := Counting(norm=norm)).body.requires_grad_(False)
        results = cltrain.run(model=model, dataset=arrays, method=method, **SMALL)
        return results["accuracy"], model.samples - 2 * 240

    class Uncached(cltrain.Strategy):
        def forward(self, batch):
            return super().forward(batch)

    accuracy, scored = run("finetune")
    assert accuracy == run(Uncached)[0]
    assert (scored == 60) == (norm is nn.Identity)


def test_freezing_is_training_the_head_alone_and_goes_on_to_new_classes(arrays, tmp_path):
    old, options = of_classes(arrays, range(4)), SMALL | {"method": "er", "tasks": 2}
    options |= {"epochs": 10, "lr": 0.5}
    by_hand, by_flag = Counting(4), Counting(4)
    by_hand.body.requires_grad_(False)
    cltrain.run(model=by_hand, dataset=old, **options)
    cltrain.run(model=by_flag, dataset=old, freeze=True, out=tmp_path / "old", **options)
    assert relative_error(by_flag.head.weight, by_hand.head.weight) < 1e-5
    trained = cltrain.load(tmp_path / "old", model=Counting(4))
    results = trained.learn(arrays, out=tmp_path / "new")
    loaded = cltrain.load(tmp_path / "new", model=Counting(4))
    right = [
        name == str(y)
        for name, y in zip(loaded.predict(arrays["x_test"]), arrays["y_test"], strict=True)
    ]
    assert 100 * sum(right) / 60 == pytest.approx(results["summary"]["accuracy"])
    assert results["summary"]["accuracy"] > 70


@pytest.mark.parametrize("options", [{"freeze": True, "augment": True}, {"lora": 2}], ids=str)
def test_only_the_head_and_adapters_move(arrays, tmp_path, options):
    model = Counting(norm=nn.BatchNorm1d)
    kept = [*model.body.parameters(), *model.body.buffers()]
    before, head = flat(kept).clone(), model.head.weight.clone()
    cltrain.run(model=model, dataset=arrays, method="er", out=tmp_path, **SMALL | options)
    assert torch.equal(flat(kept), before)
    assert not torch.equal(model.head.weight, head)
    adapters = [param for name, param in model.named_parameters() if "lora_B" in name]
    assert [bool(param.any()) for param in adapters] == [True] * ("lora" in options)
    loaded = cltrain.load(tmp_path, model=Counting(norm=nn.BatchNorm1d), device="cpu")
    assert torch.equal(flat(loaded.model.parameters()), flat(model.parameters()))


def test_the_backbone_takes_its_own_rate(arrays):
    model, twin = Counting(), Counting()
    options = {"tasks": 1, "steps": 1, "batch_size": 240, "lr": 0.5, "backbone_lr": 0.125}
    cltrain.run(model=model, dataset=arrays, method="finetune", **SMALL | options)
    inputs, labels = torch.tensor(arrays["x_train"]) / 255, torch.tensor(arrays["y_train"])
    F.cross_entropy(twin(inputs), labels).backward()
    for (name, new), old in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert relative_error(old - new, (0.5 if "head" in name else 0.125) * old.grad) < 1e-3


def test_a_pretrained_model_gets_defaults_that_keep_its_weights():
    def chosen(**options):
        settings = resolve({"model": "facebook/dinov2-small"} | options)
        config = settings.config
        return config.method, config.backbone_lr, getattr(settings.method, "train_first", None)

    assert chosen(tasks=2)[::2] == ("ncm", False)
    assert chosen(method="ncm")[2] is False
    assert chosen(method="er") == ("er", 1e-5, None)
    assert chosen(epochs=3) == ("derpp", 1e-5, None)
    assert chosen(method="ncm", lr=0.01) == ("ncm", 1e-5, True)
    assert chosen(weights="random") == chosen(model="convnet") == ("derpp", None, None)


def test_a_run_near_chance_says_what_to_try(arrays):
    with pytest.warns(NearChance, match=r"guessing gives 16\.7%.*one class.*only 5 steps"):
        cltrain.run(dataset=arrays, method="finetune", **SMALL | {"tasks": 6, "epochs": 1})


def test_the_default_run_does_not_load_the_compiler():
    code = "import sys, cltrain; cltrain.run(epochs=1); assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
