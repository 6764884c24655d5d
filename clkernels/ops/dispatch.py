"""The choice of a backend for each call."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import torch

from clkernels.backends import triton
from clkernels.backends.native import modules, shortcuts
from clkernels.backends.native.table import DTYPE_CODES

# The device type that each fused backend runs on.
DEVICE_TYPES = {"cpu": "cpu", "cuda": "cuda", "triton": "cuda"}
_CPU = torch.device("cpu")


class BackendError(RuntimeError):
    """The backend named in `use_backend` cannot serve a call."""


class FallbackWarning(UserWarning):
    """A slower backend serves a call, because a kernel is missing or has failed its check."""


class Choice(NamedTuple):
    backend: str
    reason: str


# Process-wide and not per thread, because autograd runs a GPU's backward on a thread of its own.
_forced: str | None = None
_through: Callable[..., Any] | None = None
_records: list[dict[str, str]] = []
_warned: set[str] = set()
_ops: dict[str, "Kernels"] = {}


@dataclass(frozen=True)
class Kernels:
    """One op's implementations, by the name of their backend. The first that can run serves."""

    op: str
    by_backend: Mapping[str, Callable[..., Any]]
    dtypes: Collection[torch.dtype] = frozenset(DTYPE_CODES)
    """Those that its fused kernels take."""
    _defaults: dict[tuple[object, ...], str] = field(default_factory=dict, init=False, repr=False)
    _retired: dict[tuple[str, str, int], str] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        _ops[self.op] = self

    def choose(self, device: torch.device, dtypes: Collection[torch.dtype]) -> Callable[..., Any]:
        if _forced is None:
            backend = self._default(device, dtypes)
        elif obstacle := self._unsuited(_forced, device, dtypes) or _missing(_forced, device):
            raise BackendError(f"the {_forced!r} backend cannot serve {self.op}: {obstacle}")
        else:
            backend = _forced
        self._record(backend)
        if backend == "triton" and _through is not None:
            return functools.partial(_through, self)
        return self.kernel(backend)

    def kernel(self, backend: str) -> Callable[..., Any]:
        return self.by_backend[backend]

    def shortcut(self, function: Callable[..., Any], tensor: object, *arguments: Any) -> Any:
        """Tries a function of `shortcuts` if the C++ kernel would serve a call on this tensor.

        It returns None if the op itself must be called.
        """
        if not shortcuts.may_take(tensor) or not self.serves_cpu():
            return None
        if (result := function(*arguments)) is not None:
            self._record("cpu")
        return result

    def serves_cpu(self) -> bool:
        """Whether the C++ kernel is built, and `use_backend` has named no other."""
        return (_forced or self._default(_CPU, ())) == "cpu"

    def on_cpu(self) -> Callable[..., Any]:
        """The C++ kernel, for a caller that has found that it serves."""
        self._record("cpu")
        return self.by_backend["cpu"]

    def is_forced_for(self, tensor: torch.Tensor) -> bool:
        """Whether `use_backend` has named one of this op's backends, for a call on the CPU.

        Under autocast the op is torch's own function, whose precision the caller has asked for.
        """
        return _forced in self.by_backend and tensor.is_cpu and not torch.is_autocast_enabled("cpu")

    def is_fused(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether a call would get a fused kernel, or a backend that `use_backend` has named."""
        return _forced is not None or self._default(device, (dtype,)) != "reference"

    def explain(self, device: torch.device, dtype: torch.dtype) -> Choice:
        obstacles = self.obstacles(device, dtype)
        for backend, obstacle in obstacles.items():
            if obstacle is None:
                kind = "Triton kernel" if backend == "triton" else modules.describe(backend)
                return Choice(backend, kind)
        reasons = ". ".join(dict.fromkeys(filter(None, obstacles.values())))
        return Choice("reference", reasons or f"there is no fused kernel for {device.type}")

    def obstacles(self, device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
        """For each fused backend of the device, the best first, what keeps it from serving."""
        return {
            backend: self._unsuited(backend, device, [dtype]) or self._obstacle(backend, device)
            for backend in self._fused_for(device)
        }

    def retire(self, backend: str, device: torch.device, reason: str) -> None:
        """From now on the next backend serves this op on the device, unless this one is forced."""
        self._retired[backend, device.type, device.index or 0] = reason
        self._defaults.clear()

    def is_retired(self, backend: str, device: torch.device) -> bool:
        return (backend, device.type, device.index or 0) in self._retired

    def _default(self, device: torch.device, dtypes: Collection[torch.dtype]) -> str:
        if (backend := self._defaults.get(key := (device, *dtypes))) is None:
            backend = self._defaults[key] = self._fastest(device, dtypes)
        return backend

    def _record(self, backend: str) -> None:
        for record in _records:
            if (earlier := record.setdefault(self.op, backend)) != backend:
                record[self.op] = "+".join(sorted({*earlier.split("+"), backend}))

    def _fused_for(self, device: torch.device) -> list[str]:
        return [name for name in self.by_backend if DEVICE_TYPES.get(name) == device.type]

    def _obstacle(self, backend: str, device: torch.device) -> str | None:
        retired = self._retired.get((backend, device.type, device.index or 0))
        return retired or _missing(backend, device)

    def _fastest(self, device: torch.device, dtypes: Collection[torch.dtype]) -> str:
        if not all(map(self.dtypes.__contains__, dtypes)):
            return "reference"
        obstacles = []
        for backend in self._fused_for(device):
            if (obstacle := self._obstacle(backend, device)) is None:
                return backend
            obstacles.append(obstacle)
        if not _warned.issuperset(obstacles) and not self._retired:  # its check has warned
            _warned.update(obstacles)
            message = f"running on plain torch, which is slower. {'. '.join(obstacles)}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
        return "reference"

    def _unsuited(
        self, backend: str, device: torch.device, dtypes: Collection[torch.dtype]
    ) -> str | None:
        if backend == "reference":
            return None
        if backend not in self.by_backend:
            return f"this op's backends are {', '.join(self.by_backend)}"
        if DEVICE_TYPES[backend] != device.type:
            return f"the tensors are on {device}"
        for dtype in dtypes:
            if dtype not in self.dtypes:
                return f"the fused kernels do not take {dtype}"
        return None


def implementations(
    reference: Callable[..., Any], cpu: Callable[..., Any], cuda: Callable[..., Any]
) -> dict[str, Callable[..., Any]]:
    """The backends of an op that has CUDA C++, and Triton for where that was not built.

    The Triton function has the file name and the function name of the reference.
    """
    stem = reference.__module__.rpartition(".")[2]
    without_nvcc = triton.on_demand(stem, reference.__name__)
    return {"reference": reference, "cpu": cpu, "cuda": cuda, "triton": without_nvcc}


def family(
    reference: ModuleType, native: ModuleType, names: Sequence[str], prefix: str = ""
) -> dict[str, Kernels]:
    """Ops that have a function of their name in each backend's module, and Triton for the GPU."""
    stem = reference.__name__.rpartition(".")[2]
    return {
        name: Kernels(
            prefix + name,
            {
                "reference": getattr(reference, name),
                "cpu": getattr(native, name),
                "triton": triton.on_demand(stem, name),
            },
        )
        for name in names
    }


def registered() -> Mapping[str, Kernels]:
    """Every op's kernels, by the op's name."""
    return _ops


def _missing(backend: str, device: torch.device) -> str | None:
    if backend == "triton":
        return triton.missing(device)
    return None if backend == "reference" else modules.missing(backend, device)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs every op inside the block on "reference", "cpu", "cuda" or "triton", on all threads.

    A call that this backend cannot serve raises `BackendError`; nothing falls back.
    """
    global _forced
    if name != "reference" and name not in DEVICE_TYPES:
        raise ValueError(f"unknown backend {name!r}: choose reference, {', '.join(DEVICE_TYPES)}")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def is_forced() -> bool:
    """Whether `use_backend` has named a backend."""
    return _forced is not None


@contextlib.contextmanager
def triton_through(function: Callable[..., Any] | None) -> Iterator[None]:
    """In the block, `function(kernels, *arguments)` makes the calls of Triton's backend."""
    global _through
    previous, _through = _through, function
    try:
        yield
    finally:
        _through = previous


@contextlib.contextmanager
def record_backends() -> Iterator[dict[str, str]]:
    """Yields a dict that fills with each op called in the block and the backend that ran it.

    Several backends of one op are joined with "+".
    """
    _records.append({})
    try:
        yield _records[-1]
    finally:
        _records.pop()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keeps the block's calls out of every `record_backends` around it."""
    hidden, _records[:] = list(_records), []
    try:
        yield
    finally:
        _records[:] = hidden


def explain_backends(
    device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> dict[str, Choice]:
    """For each op, the backend that would serve such tensors by default, and why.

    Off the CPU it leaves out the ops that are torch's own functions there, such as `conv3x3`.
    """
    device = torch.device(device)
    return {
        op: kernels.explain(device, dtype)
        for op, kernels in _ops.items()
        if device.type == "cpu" or "triton" in kernels.by_backend
    }
