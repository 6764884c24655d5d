"""Tensors that stay on the CPU, but behave as on a GPU.

Those whose storage is marked say that they are on cuda:0. They raise on mixed devices, `.numpy()`
and a generator of the other device. An aten op that is no view or allocation counts as a launch.
"""

import contextlib
import re
import traceback
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
# The call that is under way, whether its new tensors go to the GPU, and what is counting.
NOW = SimpleNamespace(call="", on_gpu=False, counts=())
_WAITING = re.compile(
    r"_local_scalar_dense|nonzero|masked_select|_?unique.*|bincount|equal|_linalg_.*"
)
_FREE = re.compile(r"(new_)?empty.*|_unsafe_view|set_|resize_|_local_scalar_dense|lift_fresh")
_TAKES_HOST_SCALARS = re.compile(
    r"_foreach.*|_fused.*|__.*__|(masked_|index_)?fill_?|where|.*index_put.*"
)
_PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
_ONLY_ON_A_GPU = {
    torch.ops.aten.mm.dtype_out: lambda a, b, dtype, out: out.copy_(a.to(dtype) @ b.to(dtype))
}
_KERNEL_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def on_gpu(value):
    """Whether a tensor is on the stand-in, or a device is the stand-in."""
    if isinstance(value, Tensor):
        return getattr(_storage(value), "on_gpu", False)
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def now(**changes):
    before = vars(NOW).copy()
    vars(NOW).update(changes)
    try:
        yield
    finally:
        vars(NOW).update(before)


def launched(kernels=1):
    for counts in NOW.counts:
        counts.launches += kernels


def _waited(cause):
    """Notes the wait with the last line that is neither torch's nor the stand-in's."""
    for counts in NOW.counts:
        frames = traceback.extract_stack()
        frame = [f for f in frames if not re.search("/torch/|/stand_in/", f.filename)][-1]
        counts.waits.append(f"{'/'.join(frame.filename.split('/')[-2:])}:{frame.lineno} {cause}")


class Calls(TorchFunctionMode):
    """Answers where a tensor is, and decides where a call's new tensors go."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and (asked := getattr(func.__self__, "__name__", "")) in _PROPERTIES:
            return _PROPERTIES[asked] if on_gpu(args[0]) else func(*args)
        if name in ("__get__", "_parse_to", "device"):
            return func(*args, **kwargs)
        there = source = any(map(on_gpu, _tensors(args, kwargs)))
        if source and name in ("numpy", "__array__", "pin_memory") and not kwargs.get("force"):
            raise TypeError(f"{name} cannot take a tensor on cuda:0")
        if source and name == "tolist":
            _waited(name)
        if name in ("cpu", "cuda"):
            func, name, args = Tensor.to, "to", (args[0], name)
        place = kwargs.get("device")
        if name in ("to", "type_as"):
            source, place = on_gpu(args[0]), place or (*args, None)[1]
        if isinstance(place, str | torch.device | Tensor):
            there = on_gpu(place)
            if there and not isinstance(place, Tensor):
                args, kwargs = tree_map(lambda v: CPU if v is place else v, (args, kwargs))
        if (drawn := kwargs.get("generator")) is not None and on_gpu(drawn.device) != there:
            raise RuntimeError(f"{name}: the generator is on {drawn.device}, the tensor is not")
        with now(on_gpu=there, call="move" if name == "__deepcopy__" else name):
            result = func(*args, **kwargs)
            if name == "__deepcopy__":
                _storage(result).on_gpu = there
            if name in ("to", "type_as", "tensor", "as_tensor") and there != source:
                if not kwargs.get("non_blocking"):
                    _waited(name)
                with now(call="move"):
                    result = result.clone()
        return result


class Ops(TorchDispatchMode):
    """Refuses mixed devices, marks the results, and counts."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace == "clkernels":
            return watched(_redispatch)(func, args, kwargs)
        if func.namespace != "aten":
            return func(*args, **kwargs)
        given, moves = _tensors(args, kwargs), NOW.call == "move"
        if name == "lift_fresh" and NOW.call in ("new_tensor", "__getitem__") and NOW.on_gpu:
            _storage(args[0]).on_gpu = True
            _waited(NOW.call)
        if (there := any(map(on_gpu, given))) and not moves:
            self.check(func, name, args, given)
        if moves or not given or name.startswith("new_") or name.endswith("_like"):
            there = NOW.on_gpu
        with torch._C.DisableTorchFunction():
            result = _ONLY_ON_A_GPU.get(func, func)(*args, **kwargs)
        for storage in set(map(_storage, _tensors(result))) - set(map(_storage, given)):
            storage.on_gpu = there
        if there and not (moves or func.is_view or _FREE.fullmatch(name)):
            launched()
        return result

    def check(self, func, name, args, given):
        hosts = [tensor for tensor in given if not on_gpu(tensor)]
        if _WAITING.fullmatch(name) and NOW.call != "one_hot":  # which checks only on the CPU
            _waited(name)
        if (name == "index" or "index_put" in name) and on_gpu(args[0]):
            if any(index.dtype is torch.bool or not on_gpu(index) for index in _tensors(args[1])):
                _waited("an index that is a mask, or on the host")
            hosts = [tensor for tensor in _tensors(args[2:]) if not on_gpu(tensor)]
        if hosts and name in ("copy_", "where"):  # `where` moves a host scalar to the device first
            _waited(name)
        if hosts and name not in ("copy_", "set_"):
            scalars = torch.Tag.pointwise in func.tags or _TAKES_HOST_SCALARS.fullmatch(name)
            written = func._schema.is_mutable and not on_gpu(given[0])
            if written or not scalars or any(tensor.dim() for tensor in hosts):
                raise RuntimeError(f"{func}: found two devices, cuda:0 and cpu")


def _redispatch(op, args, kwargs):
    return op._handle.redispatch_boxed(_KERNEL_KEYS, *args, **kwargs)


def watched(function):
    """Turns the modes on again, where torch has turned them off: in an op or a backward pass."""

    def run(*args, **kwargs):
        modes = _get_current_function_mode_stack() + _get_current_dispatch_mode_stack()
        absent = [kind() for kind in (Calls, Ops) if kind not in map(type, modes)]
        with contextlib.ExitStack() as stack:
            for mode in [torch._C._EnableTorchFunction(), *absent]:
                stack.enter_context(mode)
            return function(*args, **kwargs)

    return run
