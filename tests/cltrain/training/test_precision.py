"""The options that make a step quicker, and running out of memory."""

import copy

import pytest
import torch
from torch import nn

import cltrain
from cltrain.cli import main
from cltrain.training.optimizers import QuickSGD
from tests.cltrain.experiments import METHODS, experiment
from tests.helpers import flat, relative_error


def change(arrays, **options):
    """What two tasks of a few steps do to the weights."""
    run = experiment(arrays, **{"tasks": 2, "train_per_class": 11} | options)
    before = {param: param.detach().clone() for param in run.stepper.parameters()}
    run.train(None, progress=False)
    return flat([param[: len(old)] - old for param, old in before.items() if old.numel()])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "derpp", "refresh": "diagonal"},
        {
            "method": "er",
            "refresh": "kfac",
            "refresh.preset": "official",
            "add": "pronc",
            "pronc.etf": "fixed",
        },
        {"method": "ewc", "method.strength": 30},
        *({"method": name} for name in ("lwf", "agem", "gem", "gpm", "icarl")),
        {"method": "nct", "method.align": 5, "method.distill": 5},
        {"method": "vcl", "optimizer": "sgd"},
        {"method": "finetune", "optimizer": "natural"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_mixed_precision_takes_nearly_the_same_steps(arrays, monkeypatch, options, precision):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda device: scaler(device, 2.0**10))
    error = relative_error(
        change(arrays, precision=precision, **options), change(arrays, **options)
    )
    assert 0 < error < (0.2 if precision == "bf16" else 0.08)


@pytest.mark.parametrize("method", [name for name, own in METHODS.items() if own.own_head])
def test_prompt_methods_in_bf16(arrays, method):
    options = {"method": method, "optimizer": "sgd", "augment": True, "train_per_class": 4}
    assert (
        0
        < relative_error(change(arrays, precision="bf16", **options), change(arrays, **options))
        < 0.1
    )


@pytest.mark.parametrize("refresh", ["none", "diagonal"])
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_skips_the_step_and_lowers_the_scale(arrays, refresh, fused):
    run = experiment(
        arrays, method="er", precision="fp16", refresh=refresh, fused=fused, momentum=0.9
    )
    run.stepper.scaler._init_scale, samples = 2.0**40, run.tasks[0].train[::10]
    before = flat(run.stepper.parameters())
    with run.stepper.training():
        run.stepper.step(samples.inputs, samples.labels)
    assert torch.equal(flat(run.stepper.parameters()), before)
    assert run.stepper.scaler.get_scale() == 2.0**39
    assert not any(own["momentum_buffer"].any() for own in run.stepper.optimizer.state.values())


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"optimizer": "adam", "lr": 1e-3}])
def test_fused_optimizers_and_either_memory_format_agree(arrays, options):
    colour = {key: own.repeat(3, 3) if key[0] == "x" else own for key, own in arrays.items()}
    options = options | {
        "method": "pronc",
        "method.etf": "fixed",
        "model": "convnet",
        "train_per_class": 3,
    }
    expected = change(colour, **options, channels_last=False)
    assert relative_error(change(colour, **options, fused=True), expected) < 2e-2


def test_channels_last_reaches_a_users_model_only_when_asked(arrays):
    colour = {key: own.repeat(3, 3) if key[0] == "x" else own for key, own in arrays.items()}
    for asked in (None, True):
        model, seen = nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten(), nn.Linear(4, 6)), set()
        model.register_forward_pre_hook(
            lambda _, args, seen=seen: seen.add(args[0].is_contiguous())
        )
        cltrain.run(model=model, dataset=colour, method="er", epochs=1, channels_last=asked)
        assert seen == {not asked} == {model[0].weight.is_contiguous()}


def test_plain_sgd_gives_torchs_bits():
    models = [model := nn.Linear(33, 7), copy.deepcopy(model)]
    for own, kind in zip(models, (QuickSGD, torch.optim.SGD), strict=True):
        own(torch.ones(33)).square().sum().backward()
        kind(own.parameters(), 0.3).step()
    assert torch.equal(*(flat(own.parameters()) for own in models))


@pytest.mark.parametrize(
    "options", [{"method": "derpp", "add": "pronc"}, {"method": "vcl"}, {"method": "koppa"}]
)
def test_compiled_passes_take_the_same_steps_without_compiling_again(arrays, monkeypatch, options):
    graphs, compile_ = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda run, **own: compile_(run, backend=backend, **own))
    options = options | {"epochs": 3, "optimizer": "sgd", "train_per_class": 6}
    assert relative_error(change(arrays, compile=True, **options), change(arrays, **options)) < 1e-5
    assert 1 <= len(graphs) <= (2 if options["method"] == "koppa" else 1)


class Greedy(nn.Linear):
    """Asks for a petabyte in the second task."""

    steps = 0

    def forward(self, inputs):
        self.steps += self.training
        if self.steps > 12:
            torch.empty(1 << 50, dtype=torch.uint8)
        return super().forward(inputs.flatten(1))


def test_running_out_of_memory_names_the_size_and_the_option(arrays, tmp_path):
    options = {"dataset": arrays, "method": "er", "batch_size": 8, "epochs": 1, "tasks": 3}
    message = "training step asked for 1,048,576.00 GiB. Lower --batch-size"
    with pytest.raises(torch.OutOfMemoryError, match=message):
        cltrain.run(model=Greedy(64, 6), out=tmp_path, device="cpu", **options)
    assert cltrain.load(tmp_path, model=Greedy(64, 6)).class_names == ["0", "1"]


def test_the_command_tells_it_in_one_line(tmp_path, capsys):
    flags = ["--method", "ranpac", "--method.width", str(10**13), "--out", str(tmp_path)]
    assert main(["run", *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory: the model asked for 3,725,290.30 GiB. Lower" in line


def test_a_step_takes_no_memory_that_stays(arrays):
    run = experiment(arrays, method="derpp", refresh="diagonal", buffer_size=10)
    sizes = []
    for task in run.tasks:
        run.train_task(task)
        leaves = torch.utils._pytree.tree_leaves(run.stepper.state_dict())
        sizes.append(sum(own.nbytes for own in leaves if torch.is_tensor(own)))
    assert len(set(sizes)) == 1
