"""The modules and parameters that a method owns: finding, copying, saving and loading them.

A method owns each module, and each tensor that requires a gradient, that it holds in an attribute,
also within lists, tuples and dicts, and that is no part of the model.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cltrain.errors import InputError
from cltrain.models.network import Network

_PREFIX = "strategy"


class WholeModel(nn.Module):
    """The model and all that a method owns, as one module. Calling it gives the trained logits.

    The model's parameters keep their names, and the method's start with "strategy.".
    """

    def __init__(self, components: Callable[[], Sequence[Any]], logits: Callable[[Tensor], Tensor]):
        """`components` gives the method and then its plug-ins."""
        super().__init__()
        self._components, self._logits = components, logits
        self.strategy = nn.Module()
        """What the method owned at the last call of `follow`."""

    @property
    def _network(self) -> Network:
        return self._components()[0].network

    def forward(self, inputs: Tensor) -> Tensor:
        return self._logits(inputs)

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        memo = set() if memo is None else memo
        yield from self._network.model.named_modules(memo, prefix, remove_duplicate)
        yield from self.strategy.named_modules(
            memo, f"{prefix}.{_PREFIX}".lstrip("."), remove_duplicate
        )

    def get_submodule(self, target: str) -> nn.Module:
        is_owned = target.partition(".")[0] == _PREFIX
        return (
            super().get_submodule(target) if is_owned else self._network.model.get_submodule(target)
        )

    def follow(self) -> None:
        """Finds what the method owns now, and moves it to the run's device."""
        strategy, *plugins = self._components()
        model, device = self._network.model, self._network.example.device
        known: set[Any] = {*model.modules(), *model.parameters()}
        self.strategy = owned = nn.Module()
        # Stored states of the optimizer have the plug-ins' parameters first.
        for owner, part in [*((f"plugin{n}:", p) for n, p in enumerate(plugins)), ("", strategy)]:
            held = dict(sorted(vars(part).items())) | {"parameters()": list(part.parameters())}
            for name, found in _within(owner, held):
                if found in known:
                    continue
                if isinstance(found, nn.Module):
                    known |= {*found.modules(), *found.parameters()}
                    owned.add_module(f"[{name}]", found.to(device))
                else:
                    known.add(found)
                    owned.register_parameter(f"[{name}]", _as_parameter(found, device))

    def owned_parameters(self) -> list[Tensor]:
        """The method's parameters that are trained."""
        in_model = set(self._network.model.parameters())
        return [p for p in self.strategy.parameters() if p.requires_grad and p not in in_model]

    def train(self, mode: bool = True) -> "WholeModel":
        """A wholly frozen module of the method's stays in eval mode, and keeps its statistics."""
        network = self._network
        for module in self.strategy.children():
            _set_mode(module, mode)
        network.model.train(mode and not network.keeps_eval_mode and not _is_frozen(network.model))
        for part in self._components():
            part.training = mode
        return self

    @contextlib.contextmanager
    def keeping_modes(self) -> Iterator[None]:
        """After the block, each module and the method are in the mode that they had."""
        modes = [(part, part.training) for part in (*self.modules(), *self._components())]
        try:
            yield
        finally:
            for part, training in modes:
                part.training = training

    def owned_state(self) -> dict[str, Any]:
        """The weights of what the method owns, by the attribute that holds it."""
        params = {name: p.detach() for name, p in self.strategy.named_parameters(recurse=False)}
        return params | {name: part.state_dict() for name, part in self.strategy.named_children()}

    def resize_owned(self, stored: dict[str, Any]) -> None:
        """Gives the tensors that the method has now their sizes in an `owned_state`."""
        self.follow()
        for name, state in stored.items():
            target = getattr(self.strategy, name, None)
            if isinstance(target, Tensor):
                _fit(target, state)
            elif target is not None:
                for key, tensor in (*target.named_parameters(), *target.named_buffers()):
                    _fit(tensor, state.get(key, tensor))

    def load_owned(self, stored: dict[str, Any]) -> None:
        """The inverse of `owned_state`. A tensor takes the stored size, since it may have grown."""
        self.resize_owned(stored)
        for name, state in stored.items():
            target = getattr(self.strategy, name, None)
            if isinstance(target, Tensor):
                target.detach().copy_(state)
            elif target is None or state.keys() - target.state_dict().keys():
                raise InputError(self._not_built(name))
            else:
                target.load_state_dict(state)

    def _not_built(self, name: str) -> str:
        return (
            f"the checkpoint has weights for {type(self._components()[0]).__name__}.{name[1:-1]} "
            "that the method has not built. Make its modules in `__init__` or `build_for_task`, "
            "which also run when a checkpoint is loaded, and this one will load"
        )


def _within(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The modules and the trained tensors in a value, each with a name that has no dot."""
    if isinstance(value, Network):
        yield name, value.model
    elif isinstance(value, nn.Module | nn.Parameter) or _is_trained_leaf(value):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            is_top = not name or name.endswith(":")
            yield from _within(f"{name}{key if is_top else [key]}".replace(".", "_"), item)


def _is_trained_leaf(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


def _as_parameter(tensor: Tensor, device: torch.device) -> Any:
    """In place, since the method goes on using this very tensor."""
    if tensor.device != device:
        tensor.data = tensor.data.to(device)
    if type(tensor) is Tensor:  # Only a parameter has a Fisher, and is averaged over the ranks.
        tensor.__class__ = nn.Parameter
    return tensor


@torch.no_grad()
def _fit(tensor: Tensor, stored: Tensor) -> Tensor:
    if tensor.shape != stored.shape:
        tensor.grad = None
        tensor.set_(tensor.new_empty(stored.shape))  # type: ignore[call-overload]
    return tensor


def _is_frozen(module: nn.Module) -> bool:
    trains = [param.requires_grad for param in module.parameters()]
    return bool(trains) and not any(trains)


def _set_mode(module: nn.Module, training: bool) -> None:
    module.train(training and not _is_frozen(module))
    for child in module.children() if module.training else ():
        _set_mode(child, training)


def frozen_attributes(attributes: dict[str, Any], memo: dict[int, Any]) -> dict[str, Any]:
    """The attributes with copies of their modules and tensors. Other objects are shared."""

    def copied(value: Any) -> Any:
        if isinstance(value, Network):
            return value.frozen_copy(memo)
        if isinstance(value, nn.Module):
            return copy.deepcopy(value, memo).requires_grad_(False).eval()
        if isinstance(value, nn.Parameter):
            return copy.deepcopy(value, memo).requires_grad_(False)
        if isinstance(value, Tensor):
            return value.detach().clone()
        if type(value) is dict:
            return {key: copied(item) for key, item in value.items()}
        return type(value)(map(copied, value)) if type(value) in (list, tuple) else value

    return copied(attributes)
