"""All three integrations on two ranks. They share one launch, since its imports take long."""

import sys
from pathlib import Path

import torch

from tests.helpers import flat
from tests.integrations import classifiers, test_avalanche, test_lightning, test_transformers
from tests.integrations.plain_loop import change_error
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


if __name__ == "__main__":
    # Avalanche must be imported before this.
    torch.distributed.init_process_group("gloo")
    folder, found = Path(sys.argv[1]), {"avalanche": test_avalanche.on_each_rank()}
    found["lightning"], found["report"] = test_lightning.on_each_rank()
    found["transformers"] = test_transformers.on_each_rank(folder)
    torch.save(found, folder / f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
