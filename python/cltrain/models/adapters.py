"""Which of a model's weights train: --freeze, and LoRA adapters through peft."""

import importlib.util
import re

from torch import nn

from cltrain.errors import InputError
from cltrain.models.network import Network
from cltrain.options.run import ModelOptions


def restrict_training(network: Network, config: ModelOptions) -> None:
    """Freezes all but the head if the options ask for that, and adds the adapters."""
    if not (config.freeze or config.lora):
        return
    if network.head is None:
        raise InputError("--freeze and --lora need a model that ends in an nn.Linear, its head")
    network.model.requires_grad_(False)
    if config.lora:
        _add_adapters(network.model, network.head, config.lora)
    network.head.requires_grad_(True)
    network.keeps_eval_mode = True


def _add_adapters(model: nn.Module, head: nn.Linear, rank: int) -> None:
    if importlib.util.find_spec("peft") is None:
        raise InputError("--lora needs its package: pip install peft")
    import peft  # It takes seconds to load.

    names = [
        re.escape(name)
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, nn.Conv2d)
        and layer is not head
        and getattr(layer, "groups", 1) == 1
    ]
    if not names:
        raise InputError("--lora found no linear or convolutional layer before the model's head")
    adapters = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(names))
    peft.inject_adapter_in_model(adapters, model)
