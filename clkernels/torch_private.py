"""Every use of a private API of torch, each with a test in tests/test_torch_private.py.

A new version of torch may change any of them. `torch._foreach_*` is left out, since it is
documented and every optimizer is built on it. Nothing here is public API of clkernels.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree

below_autograd = torch._C._AutoDispatchBelowAutograd
"""A context in which an op's call skips its autograd kernel."""
any_requires_grad = torch._C._any_requires_grad
"""(*arguments): whether any tensor among them, or in a list among them, requires a gradient."""
dispatch_modes = torch._C._len_torch_dispatch_stack
"""(): how many dispatch modes are on, as while a tracer records ops."""
has_storage = torch._C._has_storage
"""(tensor): False for a tensor that `vmap` has batched."""
is_profiling = torch._C._autograd._profiler_enabled
"""(): whether torch's profiler is recording."""
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
"""(): within a backward pass, whether it was called with `retain_graph`."""


def dispatch_mode_class() -> type:
    """The base class of a mode that sees every aten op."""
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def ops_are_intercepted() -> bool:
    """Whether a mode, a transform of `torch.func`, a tracer or the profiler would see an op."""
    return bool(
        dispatch_modes()
        or torch._C._is_torch_function_mode_enabled()
        or in_func_transform()
        or torch._C._is_tracing()
        or is_profiling()
    )


def calls_are_watched() -> bool:
    """Whether a mode, a tracer, forward mode or `torch.func` would see a call of torch.

    The mode behind `torch.set_default_device` does not count, since it changes only factories.
    """
    if torch._C._is_torch_function_mode_enabled() and any(
        type(mode).__name__ != "DeviceContext"
        for mode in torch.overrides._get_current_function_mode_stack()
    ):
        return True
    return bool(
        dispatch_modes() or in_func_transform() or in_forward_mode() or torch._C._is_tracing()
    )


def call_override(module: nn.Module) -> Any:
    """What runs in place of a call of the module, as after `module.compile()`, or None."""
    return module._compiled_call_impl


def override_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Sets or removes that. Copies and pickles of the module leave it out."""
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = call


def call_as_usual(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Runs the module's hooks and its `forward`, whatever overrides its call."""
    return module._call_impl(*args, **kwargs)


def key_after_autograd(keys: Any) -> str:
    """The name of the dispatch key that follows autograd in an op's key set, such as "CPU"."""
    return (keys & torch._C._after_autograd_keyset).highestPriorityTypeId().name


def in_forward_mode() -> bool:
    """Whether a level of forward-mode differentiation is open."""
    return forward_ad._current_level >= 0


def running_functions() -> Iterator[Any]:
    """The node of each `autograd.Function` whose forward is running, such as a checkpoint."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, torch.autograd.function.BackwardCFunction):
                yield first


def dlpack_exchange_api() -> Any:
    """The capsule through which C++ reads a tensor's properties. It raises if torch has none."""
    return Tensor.__dlpack_c_exchange_api__


def sparse_values(tensor: Tensor) -> Tensor:
    """The values of a sparse tensor, also of one that is not coalesced."""
    return tensor._values()


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """A module's buffers by name, in a tenth of the time that its attributes take."""
    return module._buffers


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Nested dicts, lists and tuples, with the function applied to each tensor in them."""
    return _pytree.tree_map_only(Tensor, function, tree)


def leaves(tree: Any) -> list[Any]:
    """All that nested dicts, lists and tuples hold."""
    return _pytree.tree_leaves(tree)


def compiler_is_loaded() -> bool:
    """Nothing can have been compiled unless it is, and loading it takes seconds."""
    return "torch._dynamo" in sys.modules


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which torch 2.11 takes for True in all that it compiles."""
    return torch.compiler._is_exporting_flag


def recompile_limit(limit: int) -> contextlib.AbstractContextManager[Any]:
    """A context in which a compiled function may be compiled again so many times."""
    return torch._dynamo.config.patch(recompile_limit=limit)


def without_profiler_hook(step: Any) -> Any:
    """Marks an optimizer's `step` as wrapped already, so that torch does not wrap it."""
    step.hooked = True
    return step


def end_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """Tells the CUDA allocator that a capture into the pool has ended. It raises if it knew."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


BatchNorm = nn.modules.batchnorm._BatchNorm
"""The base class of every batch normalisation layer."""
in_func_transform = torch._C._are_functorch_transforms_active
"""(): whether a transform of `torch.func`, such as `grad` or `vmap`, is running."""


def check_input_dimensions(norm: BatchNorm, inputs: Tensor) -> None:
    """Raises the layer's usual error if the inputs have the wrong number of dimensions."""
    norm._check_input_dim(inputs)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs a hook, be it the module's or one for all modules."""
    every = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def saved_tensor_hooks() -> Any:
    """The innermost pair of hooks on saved tensors, such as an activation checkpoint's, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def version_of(tensor: Tensor) -> int:
    """A number that rises with each in-place change of the tensor."""
    return tensor._version


def has_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    """Whether the scaler has unscaled the optimizer's gradients since its last update."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def forget_step(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
    """Drops what a step that never ran to its end has left on the host. The scale stays."""
    scaler._per_optimizer_states.clear()
    # `scaler.step` lends these to a fused optimizer, and would multiply the scale by a stale one.
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)


def state_dict_hooks(optimizer: torch.optim.Optimizer, event: str) -> list[Callable[..., Any]]:
    """Those for "state_dict_pre", "state_dict_post", and the same two with "load_" in front."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())


def forget_flat_size(optimizer: torch.optim.LBFGS) -> None:
    """Makes L-BFGS count its parameters' elements again."""
    optimizer._numel_cache = None


@contextlib.contextmanager
def without_forward_hooks(model: nn.Module, package: str) -> Iterator[None]:
    """Within the block, the model's forward passes skip the hooks that a package has defined."""
    tables = [t for part in model.modules() for t in (part._forward_pre_hooks, part._forward_hooks)]
    before = [dict(table) for table in tables]
    for table, hooks in zip(tables, before, strict=True):
        for key, hook in hooks.items():
            if (getattr(hook, "__module__", None) or "").startswith(package):
                del table[key]
    try:
        yield
    finally:
        for table, hooks in zip(tables, before, strict=True):
            table.clear()
            table.update(hooks)
