"""Running a function of a test module on two gloo ranks, under torchrun on the loopback."""

import importlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from cltrain.distributed import Ranks


def torchrun(*words):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, *map(str, words)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done


def on_two_ranks(module, function, folder):
    """What `function(folder)` returned on each."""
    torchrun("-m", "tests.ranks", module, function, folder)
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


if __name__ == "__main__":
    module, function, folder = sys.argv[1:]
    Ranks.join(torch.device("cpu"), function)
    found = getattr(importlib.import_module(module), function)(Path(folder))
    torch.save(found, Path(folder, f"rank{torch.distributed.get_rank()}.pt"))
    torch.distributed.barrier()
