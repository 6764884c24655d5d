"""All three integrations on two ranks. They share one launch, since its imports take long."""

import contextlib
import gc
import sys
from pathlib import Path

import torch

from tests.helpers import flat
from tests.integrations import (
    classifiers,
    test_avalanche,
    test_lightning,
    test_lightning_tasks,
    test_trainer_tasks,
    test_transformers,
)
from tests.integrations.plain_loop import change_error
from tests.integrations.stopping import Fuse, Killed, assert_equal
from tests.ranks import torchrun


def test_two_ranks_give_the_weights_of_a_plain_loop(tmp_path):
    torchrun("-m", "tests.integrations.test_ranks", tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    loops = {
        "avalanche": (classifiers.problem, classifiers.by_hand(replay=False)),
        "lightning": (classifiers.problem, classifiers.by_hand()),
        "transformers": (test_transformers.problem, test_transformers.by_hand()),
    }
    for name, (problem, (start, wanted, _)) in loops.items():
        model, _ = problem()
        model.load_state_dict(first[name])
        assert change_error(model, wanted, start) < 1e-4, name
        assert torch.equal(flat(first[name].values()), flat(second[name].values())), name
    assert first["report"] == second["report"]
    for loop in ("trainer", "fit"):
        for found in (first[f"broken {loop}"], second[f"broken {loop}"], second[f"whole {loop}"]):
            assert_equal(found, first[f"whole {loop}"])


def whole_and_broken(folder):
    """Each loop of the docs, and the same with all ranks killed in the second task."""
    ddp = {"devices": 2, "strategy": "ddp", **test_lightning_tasks.LOOPS["each step"]}
    options = test_trainer_tasks.LOOPS["whole model"][2]
    options |= {"ddp_backend": "gloo", "per_device_train_batch_size": 1}
    loops = {
        "trainer": lambda *given: test_trainer_tasks.the_docs_loop("whole model", *given)[0],
        "fit": lambda *given: test_lightning_tasks.the_docs_loop(*given, **ddp),
    }
    found = {}
    for name, loop in loops.items():
        runs = {"whole": loop(folder / name / "whole", Fuse())}
        with contextlib.suppress(Killed):
            loop(folder / name / "broken", Fuse(10))
        torch.distributed.barrier()
        runs["broken"] = loop(folder / name / "broken", Fuse())
        for kind, run in runs.items():
            found[f"{kind} {name}"] = run.model.state_dict(), run.state_dict()
    return found


if __name__ == "__main__":
    gc.collect = lambda *_: 0  # as in conftest.py
    # Avalanche must be imported before this.
    torch.distributed.init_process_group("gloo")
    folder, found = Path(sys.argv[1]), {"avalanche": test_avalanche.on_each_rank()}
    found["lightning"], found["report"] = test_lightning.on_each_rank()
    found["transformers"] = test_transformers.on_each_rank(folder)
    found |= whole_and_broken(folder)
    torch.save(found, folder / f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
