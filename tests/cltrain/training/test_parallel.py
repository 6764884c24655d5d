import json
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cltrain
from cltrain.distributed import Ranks
from tests.cltrain.experiments import experiment, patterns
from tests.helpers import flat, relative_error
from tests.ranks import on_two_ranks, torchrun

# Odd sizes, so that the ranks' shares differ. A sampled Fisher would draw other labels.
BASE = {"tasks": 2, "train_per_class": 8, "batch_size": 7, "augment": True, "buffer_size": 30}
EXACT = {"refresh.fisher_kind": "empirical", "refresh.temperature": 1e-3}
CASES = {
    "derpp": {"refresh": "diagonal", **EXACT},
    "er": {"refresh": "diagonal", "refresh.preset": "official", "add": "cpr"},
    "ewc": {"method.curvature": "kfac", "method.strength": 10},
    "koppa": {"optimizer": "sgd", "lr": 0.01, "augment": False},
    "vcl": {"optimizer": "sgd"},
    "mir": {"replay_old_only": True, "steps_per_batch": 2},
    "clser": {"method.consistency": 2},
    **{name: {} for name in ("lwf", "agem", "gem", "gpm", "icarl", "nct", "joint", "unified")},
    "pronc": {"method.etf": "fixed"},
    "own": {"method": "tests.cltrain.own_methods:Mixed", "add": "tests.cltrain.own_methods:Near"},
}
UNLIKE_ONE_RANK = {
    "derpp with BatchNorm": {"model": "convnet", "refresh": "kfac", "analyze": True},
    "pronc in fp16": {"precision": "fp16", "momentum": 0.5},
    "l2p in bf16": {"add": "ova", "precision": "bf16"},
    "ranpac alone": {},
}


def outcome(name, ranks=None):
    options = BASE | {"method": name.split()[0]} | (CASES | UNLIKE_ONE_RANK)[name]
    run = experiment(patterns(), ranks=ranks, **options)
    first = {param: param.detach().clone() for param in run.stepper.parameters() if param.numel()}
    accuracy = run.train(None, progress=False)["accuracy"]
    state = torch.utils._pytree.tree_leaves(run.stepper.state_dict())
    change = flat([param[: len(old)] - old for param, old in first.items()])
    return change, flat(filter(torch.is_tensor, state)), accuracy


def interrupted(out, at):
    torch.manual_seed(0)
    layers = nn.Flatten(), nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 6)
    model, calls = nn.Sequential(*layers), []

    def count(*_):
        calls.append(None)
        if len(calls) == at and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGINT)

    model.register_forward_hook(count)
    options = {"method": "er", "tasks": 2, "epochs": 2, "batch_size": 8, "device": "cpu"}
    cltrain.run(model=model, dataset=patterns(), out=out, resume=True, **options)
    return flat(model.state_dict().values())


def on_each_rank(folder):
    found = {name: outcome(name, Ranks(dist.get_rank(), 2)) for name in CASES | UNLIKE_ONE_RANK}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        interrupted(folder / "broken", 9)
    found["resumed"] = interrupted(folder / "broken", 0), interrupted(folder / "whole", 0)
    own = cltrain.run(dataset=patterns(), epochs=1, seed=dist.get_rank(), device="cpu")
    return found | {"apart": own["environment"]["ranks"]}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return on_two_ranks(
        "tests.cltrain.training.test_parallel", "on_each_rank", tmp_path_factory.mktemp("ranks")
    )


@pytest.mark.parametrize("name", CASES | UNLIKE_ONE_RANK)
def test_two_ranks_end_equal_and_take_the_steps_of_one(found, name):
    (change, state, accuracy), other = (own[name] for own in found)
    assert torch.equal(state, other[1])
    assert accuracy == other[2]
    if name in CASES:
        assert relative_error(change, outcome(name)[0]) < 1e-3


def test_a_signal_to_one_rank_stops_both_and_they_resume_exactly(found):
    for resumed, whole in (own["resumed"] for own in found):
        assert torch.equal(resumed, whole)


def test_ranks_with_other_options_work_alone(found):
    assert [own["apart"] for own in found] == [1, 1]


def test_no_thread_of_the_process_group_outlives_the_command(tmp_path):
    """One that frees a tensor while Python shuts down aborts the process."""
    (script := tmp_path / "command.py").write_text(
        "import atexit, pathlib\n"
        "from cltrain.cli import main\n"
        "names = pathlib.Path('/proc/self/task').glob('*/comm')\n"
        "atexit.register(lambda: print('left:', *(name.read_text() for name in names)))\n"
        "raise SystemExit(main())\n"
    )
    flags = "--epochs=1", "--train-per-class=20", "--device=cpu", f"--out={tmp_path / 'run'}"
    printed = torchrun(script, "run", *flags).stdout
    assert printed.count("left:") == 2
    assert "gloo" not in printed.partition("left:")[2]


def test_the_command_under_torchrun_speaks_and_writes_once(tmp_path):
    options = {"method": "derpp", "epochs": 2, "train_per_class": 60, "device": "cpu"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = torchrun("-m", "cltrain", "run", *flags, "--out", tmp_path)
    stored = json.loads((tmp_path / "results.json").read_bytes())
    assert (done.stdout.count("Wrote"), stored["environment"]["ranks"]) == (1, 2)
    assert stored["summary"] == pytest.approx(cltrain.run(**options)["summary"], abs=0.5)
