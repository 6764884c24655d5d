"""Reading data takes at most 1.5 times the memory of what is kept."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils import data

from cltrain.data.continuing import stages
from cltrain.data.read import sources
from cltrain.data.samples import Streamed
from cltrain.options.run import Config


@pytest.mark.parametrize("stored", ["bytes", "compressed floats", "arrays", "Dataset"])
def test_no_second_copy_is_made(tmp_path, stored):
    x, y = np.zeros((1000, 64, 64, 3), np.uint8), np.arange(1000) % 10
    x[:, 0, :2, 0] = np.stack(np.divmod(np.arange(1000), 256), 1)
    config, given = Config(dataset=str(tmp_path / "a.npz")), None
    if stored == "bytes":
        np.savez(config.dataset, x=x, y=y)
    elif stored == "compressed floats":
        np.savez_compressed(config.dataset, x=x.astype(np.float32), y=y)
    else:
        given = (x, y) if stored == "arrays" else data.TensorDataset(*map(torch.tensor, (x, y)))
    tracemalloc.start()  # It sees what NumPy and Python allocate, and not the tasks' tensors.
    try:
        dataset = sources.load(config, given)
        stage = stages.first(dataset, config, tasks_given=True)
        _, tasks = stages.load([stage], dataset, config, torch.device("cpu"), 0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert isinstance(dataset.train, Streamed)
    assert sum(task.train.inputs.nbytes + task.test.inputs.nbytes for task in tasks) == x.nbytes
    assert peak < 0.5 * x.nbytes
