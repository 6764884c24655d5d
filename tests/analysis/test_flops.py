import threading

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import clkernels as ck
from clkernels.analysis import FlopCounter, flops
from clkernels.selfcheck.cases import CASES
from tests.helpers import flat

MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 7)), (40, 256)),
    "resnet": (lambda: timm.create_model("test_resnet"), (4, 3, 64, 64)),
    "vit": (lambda: timm.create_model("test_vit"), (4, 3, 160, 160)),
    "transposed": (
        lambda: nn.Sequential(nn.Conv1d(4, 6, 3, 2), nn.ConvTranspose1d(6, 5, 4, 2)),
        (3, 4, 20),
    ),
}


def counted(work):
    with FlopCounter() as counter:
        work()
    return counter.total


def counted_by_torch(work):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_it_agrees_with_torch_on_the_plain_model_and_changes_no_bit(name, is_frozen):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, inputs = build().requires_grad_(not is_frozen), torch.randn(shape, requires_grad=True)
    trained, gradients = [p for p in (inputs, *model.parameters()) if p.requires_grad], []

    def step():
        for param in trained:
            param.grad = None
        model(inputs).square().mean().backward()
        gradients.append(flat(param.grad for param in trained))

    expected = counted_by_torch(step)
    assert counted(step) == expected > 0
    ck.nn.accelerate(model)
    assert counted(step) == expected
    step()
    assert torch.equal(gradients[-1], gradients[-2])


@pytest.mark.parametrize("op", CASES)
def test_a_fused_op_counts_as_its_reference(op, monkeypatch):
    def work():
        generator = torch.Generator().manual_seed(0)
        CASES[op](lambda *shape: torch.randn(shape, generator=generator))

    with ck.use_backend("cpu"):
        fused = counted(work)
    if op.startswith("attention"):  # Its reference's backward computes the weights again.
        monkeypatch.delitem(flops.OF_KERNELS, "attention")
    else:
        monkeypatch.setattr(flops, "OF_KERNELS", {})
    with ck.use_backend("reference"):
        assert fused == counted(work)


def test_autocast_vmap_and_checkpoints_count_what_is_computed():
    weight, inputs = torch.randn(5, 3, requires_grad=True), torch.randn(4, 2, 3)
    once = 2 * 8 * 3 * 5
    with torch.autocast("cpu", torch.bfloat16):
        assert counted(lambda: F.linear(inputs, weight)) == once
    layer = nn.Linear(3, 5)
    with ck.nn.frozen_passes(layer, torch.bfloat16):
        assert counted(lambda: layer(inputs)) == once
    assert counted(lambda: torch.vmap(lambda rows: rows @ weight.T)(inputs)) == once
    with torch.inference_mode():
        assert counted(lambda: torch.einsum("abc,dc->abd", inputs, weight)) == once

    def checkpointed():
        loss = torch.utils.checkpoint.checkpoint(
            lambda: F.linear(inputs, weight).sin().sum(), use_reentrant=False
        )
        loss.backward()

    assert counted(checkpointed) == 3 * once


def test_a_compiled_model_counts_alike_and_compiles_once():
    graphs, model, inputs = [], nn.Linear(3, 5), torch.randn(4, 3)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert counted(lambda: compiled(inputs)) == 2 * 4 * 3 * 5
    compiled(inputs)
    assert len(graphs) == 1


def test_counters_nest_pause_and_end_with_an_error():
    square, outer, inner = torch.eye(2), FlopCounter(), FlopCounter()
    with outer:
        with inner:
            square @ square
            with FlopCounter.paused():
                square @ square
        square @ square
    with pytest.raises(RuntimeError, match="cannot be multiplied"), outer:
        square @ torch.eye(3)
    square @ square
    with inner, pytest.raises(RuntimeError, match="counting already"), inner:
        pass
    assert (outer.total, inner.total) == (32, 16)


def test_another_thread_may_multiply_while_counters_come_and_go():
    ones, sums, done = torch.ones(40, 40), set(), threading.Event()

    def multiply():
        while not done.is_set():
            sums.add(float((ones @ ones).sum()))

    (thread := threading.Thread(target=multiply)).start()
    for _ in range(300):
        counted(lambda: ones @ ones)
    done.set()
    thread.join()
    assert sums == {40**3}
