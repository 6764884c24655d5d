"""Scoring many tasks at once, and models that return more than plain logits."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

import cltrain
from tests.cltrain.experiments import suited
from tests.helpers import flat, relative_error

SMALL = {"epochs": 1, "batch_size": 8, "device": "cpu", "buffer_size": 30}


@pytest.mark.parametrize("method", ["er", "icarl", "ranpac", "l2p"])
def test_pooling_small_tasks_changes_no_figure(arrays, method):
    options = suited(SMALL | {"method": method, "tasks": (2, 1, 1, 2), "train_per_class": 8})
    alone, pooled = (cltrain.run(dataset=arrays, eval_batch_size=n, **options) for n in (9, 41))
    for key in ("accuracy", "routing", "confusion"):
        assert pooled[key] == alone[key]
    assert pooled["feature_shift"][-1] == pytest.approx(alone["feature_shift"][-1], abs=1e-5)


def test_passes_grow_far_slower_than_the_square_of_the_tasks():
    model, passes, labels = nn.Linear(4, 120), [], torch.arange(1200) % 120
    model.register_forward_hook(lambda module, *_: passes.append(module.training))
    data = torch.randn(1200, 4), labels, torch.randn(1200, 4), labels
    cltrain.run(model=model, dataset=data, method="finetune", tasks=60, **SMALL)
    assert passes.count(False) < 60 * 60 / 2 / 2.5


def test_accuracy_over_samples_and_the_confusion_are_those_of_predict(arrays, tmp_path):
    results = cltrain.run(dataset=arrays, method="er", tasks=(4, 1, 1), out=tmp_path, **SMALL)
    answers = np.array(cltrain.load(tmp_path).predict(arrays["x_test"]), int)
    summary, rows = results["summary"], results["accuracy"]["class_il"]
    assert summary["accuracy"] == pytest.approx(100 * np.mean(answers == arrays["y_test"]))
    assert abs(summary["accuracy"] - summary["class_il"]) > 1
    shares = [np.average(row, weights=[4, 1, 1][: len(row)]) for row in rows]
    assert summary["average_incremental_accuracy"] == pytest.approx(np.mean(shares))
    pairs = collections.Counter(zip(arrays["y_test"].tolist(), answers.tolist(), strict=True))
    assert {(true, given): count for true, given, count in results["confusion"]} == pairs


class Wrapping(nn.Module):
    def __init__(self, wrap=lambda logits: logits, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head, self.wrap = nn.Embedding(20, 6, sparse=sparse), nn.Linear(6, 4), wrap

    def forward(self, tokens):
        return self.wrap(self.head(self.words(tokens).mean(1)))


def weights_after(model, **options):
    tokens, labels = torch.randint(20, (48, 5)), torch.arange(48) % 4
    cltrain.run(model=model, dataset=(tokens, labels) * 2, tasks=2, **SMALL | options)
    return flat(model.parameters())


Both = collections.namedtuple("Both", ["aux_logits", "logits"])


@pytest.mark.parametrize(
    "wrap", [lambda x: (x, None), lambda x: {"logits": x}, lambda x: Both(2 * x, x)]
)
@pytest.mark.parametrize("method", ["derpp", "ewc"])
def test_further_outputs_are_left_aside(wrap, method):
    expected = weights_after(Wrapping(), method=method)
    assert torch.equal(weights_after(Wrapping(wrap), method=method), expected)


@pytest.mark.parametrize("method", ["agem", "gem", "gpm", "ewc"])
def test_sparse_gradients_end_as_dense_ones(method):
    expected = weights_after(Wrapping(), method=method)
    assert relative_error(weights_after(Wrapping(sparse=True), method=method), expected) < 1e-5


class UnderAutocast(nn.Sequential):
    def forward(self, inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(inputs)


@pytest.mark.parametrize("method", ["ranpac", "ncm", "icarl", "derpp", "pronc"])
def test_a_model_whose_whole_forward_is_under_autocast(arrays, method):
    model = UnderAutocast(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 6))
    options = suited(SMALL | {"method": method, "tasks": 3, "epochs": 8, "lr": 0.1})
    assert cltrain.run(model=model, dataset=arrays, **options)["summary"]["task_il"] > 75
