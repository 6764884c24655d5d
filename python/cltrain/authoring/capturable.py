"""Whether a step could run as a CUDA graph. It is judged on the CPU, from the ops of real steps.

A graph replays fixed kernels on fixed addresses, and runs none of the step's Python. So a step may
not read a tensor's value on the host, and all steps under one `graph_key` must call the same ops,
with the same numbers, on the same tensors.
"""

import collections
import inspect
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from clkernels import torch_private
from cltrain.authoring.trial import LIBRARIES, Trial, changed, snapshot
from cltrain.strategy.step import Step
from cltrain.training.gpu import graphs
from cltrain.training.objective import Loss
from cltrain.training.trainer import Trainer

_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_UPLOADS = {"tensor", "new_tensor"}
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def fault_in_capturing(trial: Trial) -> str | None:
    """What keeps the step from running as a graph, whatever the class declares."""
    probes: list[_Probe] = []
    plain = {key: value for key, value in trial.options.items() if not key.startswith("refresh")}
    trial = Trial(plain).changed(refresh="none", precision="fp32", compile=False)
    objective = trial.run(lambda run: probes.append(_Probe(run))).stepper.objective
    stated = (part.capture_blocker for part in objective.components)
    return probes[0].fault or next((f"It says: {why}." for why in stated if why), None)


def _users_line() -> str | None:
    """The innermost line of the step that is not part of torch or of this package."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _Probe.device_step.__code__:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES:
            return f"{frame.f_code.co_filename}, line {frame.f_lineno}"
        frame = frame.f_back
    return None


class _Trace:
    """The ops of one step, in a form that is equal for steps that one graph could serve."""

    def __init__(self, columns: Sequence[Tensor], generators: list[torch.Generator]) -> None:
        self.generator_seeds = {generator.initial_seed() for generator in generators}
        self.calls: list[tuple[Hashable, str | None]] = []
        self.faults: list[str] = []
        self.paused = False
        """While it is set, ops are neither recorded nor judged."""
        self.made = {_address(column) for column in columns}
        self.kept: list[Any] = []
        """Every tensor stays alive, so that no address is used twice."""

    def complain(self, fault: str) -> None:
        if not self.paused and (line := _users_line()):
            self.faults.append(f"In {line}, {fault}.")

    def add(self, op: Any, given: list[Any], results: list[Any]) -> None:
        indices = [x for x in given[1:] if isinstance(x, Tensor)]
        by_mask = any(index.dtype is torch.bool for index in indices)
        if _WAITING_TAGS & set(op.tags) and (by_mask or op is not torch.ops.aten.index.Tensor):
            self.complain(f"`{op.overloadpacket.__name__}` makes the host wait for a value or size")
        for generator in (x for x in given if isinstance(x, torch.Generator)):
            if generator.initial_seed() not in self.generator_seeds:
                self.complain("a generator is drawn from that `generators()` does not return")
        if op is torch.ops.aten.lift_fresh.default:
            self.made.add(_address(given[0]))
            if given[0].dim():
                self.complain("a list or an array is copied from the host")
        self.calls.append(((op, *map(self._described, given)), _users_line()))
        old = {_address(x) for x in given if isinstance(x, Tensor)}
        self.made |= {_address(x) for x in results if isinstance(x, Tensor)} - old
        self.kept += [x.detach() for x in (*given, *results) if isinstance(x, Tensor)]

    def _described(self, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return None if isinstance(value, torch.Generator) else repr(value)
        is_new = _address(value) in self.made or not value.numel()
        return value.shape, None if is_new else value.data_ptr()


def _address(tensor: Tensor) -> int:
    return 0 if tensor.is_sparse else tensor.untyped_storage().data_ptr()


class _Reads(TorchFunctionMode):
    def __init__(self, trace: _Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _READS:
            self.trace.complain(f"`{name.strip('_')}` reads a tensor's value on the host")
        elif name in _UPLOADS and (name != "tensor" or "device" in (kwargs or {})):
            self.trace.complain(f"`{name}` copies from the host")
        elif name == "one_hot" and (args[1:] or kwargs) and not self.trace.paused:
            # Given the number of classes, it reads the labels only on the CPU, to check them.
            self.trace.paused = True
            result, self.trace.paused = func(*args, **kwargs or {}), False
            self.trace.made.add(_address(result))
            return result
        return func(*args, **kwargs or {})


class _Ops(torch_private.dispatch_mode_class()):  # type: ignore[misc]
    def __init__(self, trace: _Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results, trace = op(*args, **kwargs or {}), self.trace
        if not trace.paused:
            trace.add(op, torch_private.leaves((args, kwargs)), torch_private.leaves(results))
        return results


class _Probe:
    """Takes the place of a stepper's `device_step`, and traces all of it but the optimizer."""

    def __init__(self, experiment: Trainer) -> None:
        self.stepper, self.strategy = experiment.stepper, experiment.strategy
        self.untraced_step = self.stepper.device_step
        self.counts: collections.Counter[Hashable] = collections.Counter()
        self.captured: dict[Hashable, _Trace] = {}
        self.fault: str | None = None
        self.trace = _Trace([], [])
        vars(self.stepper).update(device_step=self.device_step, descend=self.descend)
        if self.strategy.memory.is_reservoir:
            self.strategy.memory.buffer.reserve(self.strategy.memory.capacity)

    def descend(self, step: Step) -> Loss:
        loss = self.stepper.backward(step)
        self.trace.paused = True
        self.stepper.optimizer.step()
        self.trace.paused = False
        return loss

    def device_step(self, *columns: Tensor) -> Tensor:
        kind = self.strategy.tasks_done, len(columns[0]), self.stepper.graph_key()
        self.counts[kind] += 1
        if self.fault or self.counts[kind] <= graphs.EAGER_FIRST:
            return self.untraced_step(*columns)
        before = snapshot(self.strategy, tensors=False)
        trace = self.trace = _Trace(columns, self.stepper.generators())
        with _Reads(trace), _Ops(trace):
            loss = self.untraced_step(*columns)
        if names := changed(before, snapshot(self.strategy, tensors=False)):
            trace.faults.append(
                f"A step changes {', '.join(names)} in Python, which a replay would not. Keep such "
                "state in a tensor, and change it in place."
            )
        first = self.captured.setdefault(kind, trace)
        self.fault = next(iter(trace.faults), None) or _difference(first, trace)
        return loss


def _difference(first: _Trace, later: _Trace) -> str | None:
    for one, other in itertools.zip_longest(first.calls, later.calls, fillvalue=(None, None)):
        if one[0] != other[0]:
            place = f"In {line}, two" if (line := other[1] or one[1]) else "Two"
            return (
                f"{place} steps with the same `graph_key` use other ops, numbers or tensors. "
                "Change tensors in place, and let `graph_key` return whatever else varies."
            )
    return None
