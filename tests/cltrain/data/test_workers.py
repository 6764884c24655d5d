"""The processes that read ahead are started once, and end with the run."""

import multiprocessing
import os

import numpy as np
import pytest
import torch
from torch.utils import data

import cltrain
from cltrain.data.samples import Streamed
from cltrain.data.workers import Reader, keeping_workers

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="it counts forks")


def test_a_run_forks_no_more_for_more_epochs_and_scorings(arrays, monkeypatch):
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    parts = [
        data.TensorDataset(torch.tensor(arrays[f"x_{part}"]), torch.tensor(arrays[f"y_{part}"]))
        for part in ("train", "test")
    ]
    options = {"method": "er", "tasks": 3, "epochs": 2, "eval_every": 64, "device": "cpu"}
    held, running = cltrain.run(dataset=parts, **options), multiprocessing.active_children()
    streamed = cltrain.run(dataset=parts, stream=True, workers=2, **options)
    assert 0 < len(forks) <= 4
    assert set(multiprocessing.active_children()) <= set(running)
    assert (streamed["accuracy"], streamed["anytime"]) == (held["accuracy"], held["anytime"])


def test_what_a_worker_draws_depends_on_its_batch_alone():
    def noisy(rows):
        return torch.rand(len(rows), 1) + np.random.rand()

    def inputs(workers, skip):
        samples = Streamed(Reader(noisy, workers), torch.zeros(0, 1), torch.arange(12))
        with keeping_workers():
            return torch.cat([batch[0] for batch in samples.batches(2, skip=skip)])

    whole = inputs(2, 0)
    assert len(whole.unique()) == 12
    assert torch.equal(inputs(1, 3), whole[6:])
