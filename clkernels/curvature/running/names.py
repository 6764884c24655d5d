"""Finding parameters by name, whichever wrappers the model had when the name was stored."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from torch import Tensor, nn

# What `torch.compile`, DistributedDataParallel and torch's checkpoint wrapper add to a name.
_WRAPPERS = ("_orig_mod", "module", "_checkpoint_wrapped_module")
T = TypeVar("T")


def current_names(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """For each stored name, that of its parameter now. A name that matches none is left out."""
    current, by_bare_name = dict(model.named_parameters()), dict[str, list[str]]()
    for name in current:
        by_bare_name.setdefault(bare_name(name), []).append(name)
    matches = {n: [n] if n in current else by_bare_name.get(bare_name(n), []) for n in names}
    return {name: found[0] for name, found in matches.items() if len(found) == 1}


def renamed(model: nn.Module, by_name: Mapping[str, T]) -> dict[str, T]:
    """The mapping under the current names. A name that matches none stays as it is."""
    names = current_names(model, by_name)
    return {names.get(name, name): value for name, value in by_name.items()}


def same_but_for_wrappers(first: str, second: str) -> bool:
    return bare_name(first) == bare_name(second)


def bare_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class ByName:
    """A model's parameters as they are now, also after one of its layers was replaced."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self.model.get_parameter(name)
        except AttributeError:
            return self.model.get_parameter(current_names(self.model, [name]).get(name, name))
