"""The LoRA adapters of a peft model, followed from task to task."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from clkernels.curvature.running.names import bare_name

_DOWN = re.compile(r"(?P<layer>.*)\.lora_(embedding_)?A\.(?P<adapter>[^.]+)(\.weight)?")
_MARKED_ENTRIES = 64


class Lora(NamedTuple):
    """One adapter in one layer, whose weight it changes by B·A."""

    layer: str
    """The layer's name, without those of wrappers such as DistributedDataParallel."""
    adapter: str
    module: nn.Module
    down: Tensor
    """A, [rank, inputs]."""
    up: Tensor
    """B, [outputs, rank]."""


def loras_of(model: nn.Module) -> list[Lora]:
    params, found = dict(model.named_parameters()), []
    for name, down in params.items():
        if match := _DOWN.fullmatch(name):
            letter = match.start("adapter") - 2
            up, layer = params[f"{name[:letter]}B{name[letter + 1 :]}"], match["layer"]
            module = model.get_submodule(layer)
            found.append(Lora(bare_name(layer), match["adapter"], module, down, up))
    return found


def trained_loras(model: nn.Module) -> list[Lora]:
    return [lora for lora in loras_of(model) if lora.up.requires_grad]


def peft_part(model: nn.Module) -> Any:
    """The outermost module that has peft's configurations, or None."""
    return next((module for module in model.modules() if hasattr(module, "peft_config")), None)


def base_marks(model: nn.Module) -> dict[str, Tensor]:
    """A few entries of each frozen weight under an adapter. Merging changes them."""
    marks = {}
    for lora in loras_of(model):
        weight = getattr(getattr(lora.module, "base_layer", None), "weight", None)
        if weight is not None and not weight.requires_grad:
            marks[lora.layer] = _mark(weight)
    return marks


def changed_bases(model: nn.Module, marks: Mapping[str, Tensor]) -> set[str]:
    """The layers whose frozen weight is not the one that was marked."""
    now = base_marks(model)
    return {layer for layer in now.keys() & marks.keys() if not _is_same(marks[layer], now[layer])}


def _mark(weight: Tensor) -> Tensor:
    entries = weight.detach().flatten()
    return entries[:: 1 + len(entries) // _MARKED_ENTRIES].to("cpu", copy=True)


def _is_same(old: Tensor, new: Tensor) -> bool:
    coarser = min(old.dtype, new.dtype, key=lambda dtype: dtype.itemsize)
    old, new = (mark.to("cpu", coarser).float() for mark in (old, new))
    return old.shape == new.shape and torch.allclose(old, new, rtol=1e-5, atol=1e-8)


class Adapters:
    """Knows which adapters hold an ended task, and adds new ones."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        state = state or {"learned": {}, "bases": {}, "added": []}
        self.learned: dict[str, dict[str, Tensor]] = dict(state["learned"])
        """For each adapter, a mark of its B in each layer."""
        self.bases: dict[str, Tensor] = dict(state["bases"])
        self.added: list[str] = list(state["added"])

    def state_dict(self) -> dict[str, Any]:
        return {"learned": dict(self.learned), "bases": dict(self.bases), "added": list(self.added)}

    def end_task(self, model: nn.Module) -> None:
        self.learned, self.bases = {}, base_marks(model)
        for lora in loras_of(model):
            if lora.up.any():
                self.learned.setdefault(lora.adapter, {})[lora.layer] = _mark(lora.up)

    def restarted(self, model: nn.Module) -> list[Lora]:
        """Fresh adapters under the name of one that has learned, which was merged or reset."""
        merged = changed_bases(model, self.bases)

        def is_fresh(lora: Lora) -> bool:
            if (old := self.learned.get(lora.adapter, {}).get(lora.layer)) is None:
                return False
            # Merging and unmerging changes a base by rounding, but leaves B as it was.
            return not lora.up.any() or (lora.layer in merged and not _is_same(old, _mark(lora.up)))

        return list(filter(is_fresh, loras_of(model)))

    def holds_a_task(self, model: nn.Module) -> bool:
        """Whether training would overwrite an adapter of an ended task."""
        fresh = {lora.adapter for lora in self.restarted(model)}
        return any(lora.adapter in {*self.learned} - fresh for lora in trained_loras(model))

    def add(self, model: nn.Module, names: Iterable[str]) -> None:
        """Each that is missing trains on top of the earlier ones, which stay active and frozen."""
        for name in names:
            if name not in {lora.adapter for lora in loras_of(model)}:
                _add_adapter(model, name)
            if name not in self.added:
                self.added.append(name)


def _add_adapter(model: nn.Module, name: str) -> None:
    from peft import PeftModel

    owner, trained = peft_part(model), trained_loras(model)
    if not isinstance(owner, PeftModel) or not trained:
        raise ValueError(
            f"the adapter {name} needs a model from peft.get_peft_model, with a LoRA that trains"
        )
    flags = {param: param.requires_grad for param in model.parameters()}
    for lora in trained:
        flags |= {
            p: False for n, p in lora.module.named_parameters() if lora.adapter in n.split(".")
        }
    config: Any = copy.deepcopy(owner.peft_config[trained[-1].adapter])
    # A head stays with the first adapter, and trains on. Other starts would change the base.
    config.modules_to_save, config.trainable_token_indices = None, None
    config.init_lora_weights, config.inference_mode = True, False
    active = [*owner.active_adapters, name]
    is_wide = trained[-1].up.dtype is torch.float32
    PeftModel.add_adapter(owner, name, config, autocast_adapter_dtype=is_wide)
    tuner: Any = owner.base_model
    tuner.set_adapter(active)
    for param, flag in flags.items():
        param.requires_grad_(flag)
