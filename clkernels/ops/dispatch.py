"""The choice of a backend for each call."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import torch

from clkernels.backends import triton
from clkernels.backends.native import modules
from clkernels.backends.native.table import DTYPE_CODES

# The device type that each fused backend runs on.
DEVICE_TYPES = {"cpu": "cpu", "cuda": "cuda", "triton": "cuda"}


class BackendError(RuntimeError):
    """The backend named in `use_backend` cannot serve a call."""


class FallbackWarning(UserWarning):
    """Plain torch serves a call because a compiled module is missing."""


class Choice(NamedTuple):
    backend: str
    reason: str


# Process-wide and not per thread, because autograd runs a GPU's backward on a thread of its own.
_forced: str | None = None
_records: list[dict[str, str]] = []
_warned: set[str] = set()
_ops: dict[str, "Kernels"] = {}


@dataclass(frozen=True)
class Kernels:
    """One op's implementations, by the name of their backend."""

    op: str
    by_backend: Mapping[str, Callable[..., Any]]
    _defaults: dict[tuple[object, ...], str] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        _ops[self.op] = self

    def choose(self, device: torch.device, dtypes: Collection[torch.dtype]) -> Callable[..., Any]:
        if _forced is None:
            if (backend := self._defaults.get(key := (device, *dtypes))) is None:
                backend = self._defaults[key] = self._fastest(device, dtypes)
        elif obstacle := self._unsuited(_forced, device, dtypes) or _missing(_forced, device):
            raise BackendError(f"the {_forced!r} backend cannot serve {self.op}: {obstacle}")
        else:
            backend = _forced
        for record in _records:
            earlier = record.setdefault(self.op, backend).split("+")
            if backend not in earlier:
                record[self.op] = "+".join(sorted([*earlier, backend]))
        return self.by_backend[backend]

    def explain(self, device: torch.device, dtype: torch.dtype) -> Choice:
        backend = self._fused_for(device)
        if backend is None:
            return Choice("reference", f"there is no fused kernel for {device.type}")
        if obstacle := self._unsuited(backend, device, [dtype]) or _missing(backend, device):
            return Choice("reference", obstacle)
        return Choice(
            backend, "Triton kernel" if backend == "triton" else modules.describe(backend)
        )

    def _fused_for(self, device: torch.device) -> str | None:
        kind = device.type
        for backend in self.by_backend:
            if DEVICE_TYPES.get(backend) == kind:
                return backend
        return None

    def _fastest(self, device: torch.device, dtypes: Collection[torch.dtype]) -> str:
        backend = self._fused_for(device)
        if backend is None or not all(map(DTYPE_CODES.__contains__, dtypes)):
            return "reference"
        if (obstacle := _missing(backend, device)) is None:
            return backend
        if obstacle not in _warned:
            _warned.add(obstacle)
            message = f"running on plain torch, which is slower. {obstacle}"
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
            if dtype not in DTYPE_CODES:
                return f"the fused kernels do not take {dtype}"
        return None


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


def explain_backends(
    device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> dict[str, Choice]:
    """For each op, the backend that would serve such tensors by default, and why."""
    return {op: kernels.explain(torch.device(device), dtype) for op, kernels in _ops.items()}
