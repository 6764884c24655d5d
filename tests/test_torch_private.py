"""Each private API of torch that we use still does what we rely on."""

import ast
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from clkernels import torch_private

ROOT = Path(__file__).parents[1]
MODULE = Path(torch_private.__file__)


def test_no_other_module_uses_a_private_name_of_torch():
    private = re.compile(r"\b(torch(\.\w+)*|forward_ad)\._(?!_|foreach_)|\._(buffers|values)\b")
    files = [*ROOT.glob("clkernels/**/*.py"), *ROOT.glob("python/cltrain/**/*.py")]
    assert [f.name for f in files if private.search(f.read_text("utf-8"))] == [MODULE.name]


def test_each_name_has_a_test():
    body = ast.parse(MODULE.read_text("utf-8")).body
    names = [n.name for n in body if isinstance(n, ast.FunctionDef)]
    names += [n.targets[0].id for n in body if isinstance(n, ast.Assign)]
    assert [name for name in names if f"test_{name}" not in globals()] == []


def test_below_autograd():
    with torch_private.below_autograd():
        assert not (2 * torch.ones(1, requires_grad=True)).requires_grad


def test_any_requires_grad():
    plain, trained = torch.ones(1), torch.ones(1, requires_grad=True)
    assert torch_private.any_requires_grad(plain, 3, [plain, trained])
    assert not torch_private.any_requires_grad(plain, None, [plain])


class Noting(torch_private.dispatch_mode_class()):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.op = op
        return op(*args, **kwargs or {})


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def test_calls_are_watched():
    found = []
    harmless = torch.device("cpu"), torch.profiler.profile()
    for context in (*harmless, Passing(), Noting(), forward_ad.dual_level()):
        with context:
            found.append(torch_private.calls_are_watched())
    assert found == [False, False, True, True, True]


def test_is_profiling():
    with torch.profiler.profile():
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


def test_override_call():
    layer = torch.nn.ReLU()
    torch_private.override_call(layer, lambda value: "replaced")
    assert layer(torch.ones(1)) == "replaced"
    assert pickle.loads(pickle.dumps(layer))(torch.ones(1)) == 1
    torch_private.override_call(layer, None)
    assert vars(layer).keys() == vars(torch.nn.ReLU()).keys()


def test_call_override():
    layer = torch.nn.ReLU()
    assert torch_private.call_override(layer) is None
    torch_private.override_call(layer, abs)
    assert torch_private.call_override(layer) is abs


def test_call_as_usual():
    layer = torch.nn.ReLU()
    layer.register_forward_hook(lambda _, __, output: output + 1)
    torch_private.override_call(layer, abs)
    assert torch_private.call_as_usual(layer, -torch.ones(1) * 3) == 1


def test_running_functions():
    found = list(torch_private.running_functions())

    def note(value):
        found.extend(torch_private.running_functions())
        return value + 1

    one = torch.ones((), requires_grad=True)
    output = torch.utils.checkpoint.checkpoint(note, one, use_reentrant=True)
    assert found == [output.grad_fn]


def test_dispatch_mode_class():
    with Noting() as mode:
        torch.ones(1).neg()
    assert mode.op is torch.ops.aten.neg.default


def test_dispatch_modes():
    with Noting():
        assert torch_private.dispatch_modes() == 1
    assert torch_private.dispatch_modes() == 0


def test_has_storage():
    found = [torch_private.has_storage(torch.ones(2))]
    torch.vmap(lambda row: found.append(torch_private.has_storage(row)) or row)(torch.ones(2, 2))
    assert found == [True, False]


def test_retains_graph():
    found, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: found.append(torch_private.retains_graph()))
    for retain in (True, False):
        (2 * leaf).backward(retain_graph=retain)
    assert found == [True, False]


def test_key_after_autograd():
    keys = torch._C._dispatch_keys(torch.ones(1, requires_grad=True))
    keys = keys.remove(torch._C.DispatchKey.ADInplaceOrView)
    assert torch_private.key_after_autograd(keys) == "CPU"


def test_in_forward_mode():
    with forward_ad.dual_level():
        assert torch_private.in_forward_mode()
    assert not torch_private.in_forward_mode()


def test_dlpack_exchange_api():
    assert type(torch_private.dlpack_exchange_api()).__name__ == "PyCapsule"


def test_sparse_values():
    tensor = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    assert torch_private.sparse_values(tensor).tolist() == [1, 2]


def test_own_buffers():
    norm = torch.nn.BatchNorm1d(2)
    assert torch_private.own_buffers(norm)["running_mean"] is norm.running_mean


def test_map_tensors():
    tree = {"a": [torch.ones(2), 3], "b": (torch.ones(1), None)}
    assert torch_private.map_tensors(len, tree) == {"a": [2, 3], "b": (1, None)}


def test_leaves():
    assert torch_private.leaves(({"a": [1, 2]}, 3)) == [1, 2, 3]


def test_compiler_is_loaded():
    code = "import torch; from clkernels.torch_private import compiler_is_loaded as loaded\n"
    code += "assert not loaded(); torch.compile(abs); assert loaded()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_recompile_limit():
    traced = []
    double = torch.compile(
        lambda x: 2 * x, dynamic=False, backend=lambda g, _: traced.append(g) or g
    )
    with torch_private.recompile_limit(12):
        for size in range(2, 14):
            double(torch.ones(size))
    assert len(traced) == 12


def test_without_profiler_hook():
    def step(self, closure=None):
        pass

    bare = type("Bare", (torch.optim.SGD,), {"step": torch_private.without_profiler_hook(step)})
    bare([torch.ones(1, requires_grad=True)])
    assert bare.step is step


def test_saved_tensor_hooks():
    hooks = torch.Tensor.detach, torch.Tensor.clone
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert torch_private.saved_tensor_hooks() == hooks
    assert torch_private.saved_tensor_hooks() is None


def test_version_of():
    before = torch_private.version_of(tensor := torch.ones(1))
    assert torch_private.version_of(tensor.zero_()) > before


def test_is_exporting():
    class Told(torch.nn.Module):
        def forward(self, inputs):
            return inputs + torch_private.is_exporting()

    zero = torch.zeros(())
    assert torch.compile(Told(), fullgraph=True, backend="eager")(zero) == 0
    for strict in (False, True):
        assert torch.export.export(Told(), (zero,), strict=strict).module()(zero) == 1


def test_forget_step():
    scaler, param = torch.amp.GradScaler("cpu"), torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([param], lr=0.25, fused=True)
    scaler.scale(param).backward()
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        scaler.step(optimizer)
    torch_private.forget_step(scaler, optimizer)
    scaler.step(optimizer)
    assert param == 0.75
    torch_private.forget_step(scaler, optimizer)
    assert not torch_private.has_unscaled(scaler, optimizer)


def test_has_unscaled():
    scaler, param = torch.amp.GradScaler("cpu"), torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([param])
    scaler.scale(param).backward()
    assert not torch_private.has_unscaled(scaler, optimizer)
    scaler.unscale_(optimizer)
    assert torch_private.has_unscaled(scaler, optimizer)
    scaler.update()
    assert not torch_private.has_unscaled(scaler, optimizer)


@pytest.mark.parametrize("action", ["state_dict", "load_state_dict"])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_state_dict_hooks(action, when):
    optimizer = torch.optim.SGD([torch.ones(1)])
    getattr(optimizer, f"register_{action}_{when}_hook")(print)
    assert torch_private.state_dict_hooks(optimizer, f"{action}_{when}") == [print]


def test_forget_flat_size():
    optimizer = torch.optim.LBFGS([param := torch.ones(1)])
    assert optimizer._numel() == 1
    param.resize_(3)
    torch_private.forget_flat_size(optimizer)
    assert optimizer._numel() == 3


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_end_allocating_to_pool():
    assert "tuple" in torch._C._cuda_endAllocateToPool.__doc__.lower()
    if torch.cuda.is_available():
        with pytest.raises(RuntimeError):
            torch_private.end_allocating_to_pool(torch.device("cuda:0"), (0, 12345))


def test_BatchNorm():
    for kind in (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d):
        assert kind.forward is torch_private.BatchNorm.forward
    assert issubclass(torch.nn.SyncBatchNorm, torch_private.BatchNorm)


def test_in_func_transform():
    found = [torch_private.in_func_transform()]
    torch.func.grad(lambda x: found.append(torch_private.in_func_transform()) or x)(torch.ones(()))
    assert found == [False, True]


def test_check_input_dimensions():
    torch_private.check_input_dimensions(torch.nn.BatchNorm1d(2), torch.ones(3, 2))
    with pytest.raises(ValueError, match="4D"):
        torch_private.check_input_dimensions(torch.nn.BatchNorm2d(2), torch.ones(3, 2))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(kind, monkeypatch):
    layer, every = torch.nn.ReLU(), torch.nn.modules.module
    monkeypatch.setattr(every, "_global_is_full_backward_hook", None)  # removing a hook leaves it
    for owner, prefix in ((layer, "register"), (every, "register_module")):
        with getattr(owner, f"{prefix}_{kind}_hook")(print):
            assert torch_private.has_hooks(layer)
        assert not torch_private.has_hooks(layer)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_ops_are_intercepted():
    found = []

    def note(value):
        found.append(torch_private.ops_are_intercepted())
        return value + 1

    one = torch.ones(())
    note(one)
    for watcher in (torch.device("cpu"), FlopCounterMode(display=False), torch.profiler.profile()):
        with watcher:
            note(one)
    torch.func.grad(note)(one)
    torch.jit.trace(note, one, check_trace=False)
    assert found == [False] + [True] * 5


def test_without_forward_hooks():
    layer, calls = torch.nn.Identity(), []
    layer.register_forward_pre_hook(lambda *_: calls.append("before"))
    layer.register_forward_hook(lambda *_: calls.append("after"))
    with torch_private.without_forward_hooks(layer, __name__):
        layer(0)
    assert calls == []
    with torch_private.without_forward_hooks(layer, "another.package"):
        layer(0)
    assert calls == ["before", "after"]
