"""A sharded Fisher in an optimizer's state dict.

`torch.distributed.checkpoint` stores one rank's parameter groups, but every rank's shards of what
is under "state". So the Fisher goes there, beside the momentum.
"""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_PREFIX = "fisher of "


def moved_into_state(
    plain: dict[str, Any], curvature: dict[str, Any], optimizer: Optimizer, model: nn.Module
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The optimizer's state dict with the Fisher, and the curvature's with only its names."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    numbers = (number for group in plain["param_groups"] for number in group["params"])
    # A checkpoint keeps no state of a frozen parameter, so a trained one carries that Fisher.
    number_of = {id(p): n for p, n in zip(params, numbers, strict=True) if p.requires_grad}
    state = {number: dict(entries) for number, entries in plain["state"].items()}
    for name, fisher in curvature["fisher"].items():
        number = number_of.get(id(model.get_parameter(name)), min(number_of.values(), default=0))
        state.setdefault(number, {})[_PREFIX + name] = fisher
    return plain | {"state": state}, curvature | {"fisher": {}, "sharded": [*curvature["fisher"]]}


def taken_from_state(
    plain: dict[str, Any], curvature: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inverse of `moved_into_state`."""
    fisher: dict[str, Tensor] = {}
    state: dict[Any, dict[str, Any]] = {}
    for number, entries in plain["state"].items():
        for key, value in entries.items():
            if isinstance(key, str) and key.startswith(_PREFIX):
                fisher[key.removeprefix(_PREFIX)] = value
            else:
                state.setdefault(number, {})[key] = value
    if missing := [name for name in curvature["sharded"] if name not in fisher]:
        raise ValueError(
            f"the state lacks the Fisher of {missing[0]}: load it without "
            "flatten_optimizer_state_dict, and with the same parameters frozen as when it was saved"
        )
    return plain | {"state": state}, curvature | {"fisher": fisher}
