"""Storing what an optimizer knows beyond its parameters, such as the curvature.

It has a key of its own in the state dict. `torch.distributed.checkpoint` keeps only "state" and
"param_groups", so the first group refers to the same objects. They are in a tuple there, which a
checkpoint stores whole, since a new optimizer has no tensors yet to load them into.
"""

from typing import Any

from torch.optim import Optimizer

FORMAT = 1


def reserve_key(optimizer: Optimizer, key: str) -> None:
    """A flattened checkpoint restores only the keys that the optimizer's groups have."""
    optimizer.param_groups[0][key] = None


def with_extra(state: dict[str, Any], key: str, extra: dict[str, Any]) -> dict[str, Any]:
    extra = {"format": FORMAT} | extra
    first, *others = state["param_groups"]
    return state | {"param_groups": [first | {key: (extra,)}, *others], key: extra}


def split_extra(state: dict[str, Any], key: str) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The state as torch's optimizers have it, and the extra part if there is one."""
    first, *others = state["param_groups"]
    extra = state.get(key) or (first.get(key) or [None])[0]
    if extra is not None and extra["format"] > FORMAT:
        raise ValueError(f"this state has format {extra['format']}: upgrade clkernels to load it")
    plain = {name: part for name, part in state.items() if name != key}
    return plain | {"param_groups": [first | {key: None}, *others]}, extra
