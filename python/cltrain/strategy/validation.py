"""Refusing a user's class that the engine would misuse or partly ignore, before anything trains."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable
from typing import Any

from cltrain.errors import InputError
from cltrain.options import fields
from cltrain.strategy.base import CLASSIFYING_HOOKS, Plugin, Strategy, overrides, owner_of
from cltrain.strategy.terms import LossTerm

# The hooks of other libraries that an author may expect the engine to call, and ours.
_HOOKS_ELSEWHERE = {
    "observe": "main_term and terms",
    "before_task": "begin_task",
    "after_task": "end_task",
}
_SWITCHES = "stores", "stores_logits", "needs_teacher", "relearns_classes", "has_class_state"


def check_class(kind: Any, name: str, *, is_plugin: bool) -> None:
    """Checks the class's parent, its options, and the names and signatures of its hooks."""
    base, other = (Plugin, Strategy) if is_plugin else (Strategy, Plugin)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        message = f"{name} is no subclass of cltrain.{base.__name__}"
        if isinstance(kind, type) and issubclass(kind, other):
            message += f": give it to {'--method' if is_plugin else '--add'}"
        raise InputError(message)
    _check_options(kind, name)
    hooks = dict(inspect.getmembers(base, inspect.isfunction))
    written = {key for own in kind.__mro__[:-1] if not _is_ours(own) for key in vars(own)}
    for key in sorted(written):
        value = getattr(kind, key)
        if key in hooks:
            _check_signature(kind, name, key, hooks[key])
        elif key in _SWITCHES and callable(value):
            raise InputError(f"{name}.{key} must be True or False, not a function")
        elif key in _HOOKS_ELSEWHERE:
            raise InputError(f"the engine never reads {name}.{key}: use {_HOOKS_ELSEWHERE[key]}")
        elif key == "loss" and _arity(value) == 2:
            raise InputError(f"the engine never calls {name}.loss(step): use main_term and terms")
        elif (
            is_plugin
            and key in vars(Strategy)
            and _arity(value) == _arity(vars(Strategy)[key]) != 0
        ):
            raise InputError(f"a plug-in has no hook {key}: write {name} as a cltrain.Strategy")
        elif key[0] != "_" and not any(hasattr(p, key) for p in filter(_is_ours, kind.__mro__)):
            for hook in difflib.get_close_matches(key, hooks.keys() - written, 1, cutoff=0.85):
                if _arity(value) == _arity(hooks[hook]):
                    raise InputError(f"the engine never calls {name}.{key}. Did you mean {hook}?")


def _is_ours(kind: type) -> bool:
    """What a class inherits from this package is known to be right."""
    return kind.__module__.startswith("cltrain.")


def check_plugins(strategy: Strategy) -> None:
    """Refuses a plug-in that would silently replace a classifier that a user has written."""
    for plugin in filter(lambda plugin: plugin.classifies(), strategy.plugins):
        for hook in CLASSIFYING_HOOKS:
            owner = owner_of(strategy, hook)
            if overrides(strategy, hook) and not (_is_ours(owner) or "accepts" in vars(owner)):
                raise InputError(
                    f"{type(strategy).__name__}.{hook} would be ignored, since "
                    f"{type(plugin).__name__} predicts"
                )


def _arity(function: Any) -> int:
    return len(inspect.signature(function).parameters) if inspect.isfunction(function) else 0


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in function may not tell its signature
        return True
    return True


def _check_signature(kind: type, name: str, hook: str, original: Callable[..., Any]) -> None:
    names = list(inspect.signature(original).parameters)
    is_plain = inspect.isfunction(inspect.getattr_static(kind, hook))
    if not _takes(getattr(kind, hook), len(names) - (not is_plain)):
        raise InputError(f"{name}.{hook} must be a method that takes ({', '.join(names)})")


def _check_options(kind: Any, name: str) -> None:
    options = kind.Options
    declared = getattr(options, "__annotations__", {}).keys()
    if not (isinstance(options, type) and dataclasses.is_dataclass(options)) or (
        declared - vars(options).get("__dataclass_fields__", {}).keys()
    ):
        raise InputError(f"{name}.Options must be a class under @dataclass(frozen=True)")
    names = {field.name for field in dataclasses.fields(options)}
    for key, value in vars(options).items():
        if key not in names and key[0] != "_" and isinstance(value, int | float | str):
            raise InputError(
                f"{name}.Options.{key} needs a type, as in `{key}: {type(value).__name__} = ...`"
            )
    for parent in filter(_is_ours, kind.__mro__):
        if lacking := {field.name for field in dataclasses.fields(parent.Options)} - names:
            raise InputError(
                f"{name}.Options lacks {', '.join(sorted(lacking))}, which {parent.__name__} "
                f"reads: let it inherit from {parent.__name__}.Options"
            )
    fields.check_types(options, f"{name}.Options")


def checked_terms(owner: object, hook: str, terms: Any) -> list[LossTerm]:
    """What `terms` returned, or `main_term` within a list."""
    if isinstance(terms, list | tuple) and all(isinstance(term, LossTerm) for term in terms):
        return list(terms)
    wanted, found = ("a", terms[0]) if hook == "main_term" else ("a list of", terms)
    raise InputError(
        f"{type(owner).__name__}.{hook} must return {wanted} cltrain.LossTerm, not {found!r:.80}"
    )


def check_term(term: LossTerm) -> None:
    """Checks that the engine can call the term's loss and its source."""
    if not _takes(term.loss, 2):
        raise InputError(
            f"a term's loss must be a function of (batch, outputs), unlike {name_of(term)}"
        )
    if not _takes(term.source, 1):
        raise InputError(
            f"the source of {name_of(term)} must be cltrain.new_samples, cltrain.all_samples, or "
            f"the memory's labels, logits or joined, not {term.source!r:.80}"
        )


def name_of(term: LossTerm) -> str:
    """What a message calls a term."""
    return getattr(term.loss, "__qualname__", f"{term.loss!r:.80}")
