"""CUDA graphs' rules on the CPU: a capture runs nothing, a replay runs no Python of the step, all
addresses and numbers are frozen, and reading a value on the host is an error."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from clkernels.nn import replay
from clkernels.ops import etf
from cltrain.training.gpu import graphs

WAITING = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        dynamic = torch.Tag.dynamic_output_shape in func.tags and "index" not in func.name()
        if dynamic or torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError(f"{func} waits for the device")
        given = dict(zip((own.name for own in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            written = argument.alias_info and argument.alias_info.is_write
            if written or argument.name.startswith("running_"):
                tensors = filter(torch.is_tensor, tree_leaves(given.get(argument.name)))
                self.overwritten += [(own.data, own.detach().clone()) for own in tensors]
        result = func(*args, **kwargs)
        if (
            func.namespace != "profiler"
            and not func.is_view
            and torch.Tag.inplace_view not in func.tags
        ):
            # `.data` pins the memory and the shape, whatever becomes of the tensor objects.
            self.calls.append(
                (func, *tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result)))
            )
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, results in self.calls:
            for fixed, new in zip(
                tree_leaves(results), tree_leaves(func(*args, **kwargs)), strict=True
            ):
                if torch.is_tensor(fixed) and fixed.data_ptr() != new.data_ptr():
                    fixed.copy_(new)


class NoWaiting(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in WAITING:
            raise RuntimeError(f"{func.__name__} waits for the device")
        return func(*args, **kwargs or {})


class NotingWaits(TorchFunctionMode):
    """Within an op the CPU's own kernels do read values, and the mode is off."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in WAITING:
            self.waits.append(func.__name__)
        return func(*args, **kwargs or {})


def install(monkeypatch):
    """Returns a list that gets an entry for each replay."""
    replays = []

    class Recorder:
        failure = None
        suits = staticmethod(lambda device: True)

        def __init__(self, device):
            pass

        @contextlib.contextmanager
        def rehearsing(self):
            with NotingWaits() as mode:
                yield mode.waits

        def capture(self, work, generators):
            states = [(own, own.get_state()) for own in (torch.default_generator, *generators)]
            recording = Recording()
            try:
                with monkeypatch.context() as patch, recording, NoWaiting():
                    patch.setattr(replay, "_is_capturing", lambda _: True)
                    patch.setattr(etf, "_can_pass_on", lambda _: False)  # as on a GPU
                    output = work()
            finally:
                for tensor, before in reversed(recording.overwritten):
                    tensor.copy_(before)
                for generator, state in states:
                    generator.set_state(state)
            return lambda: replays.append(recording.replay()), output

    monkeypatch.setattr(graphs, "Recorder", Recorder)
    return replays
