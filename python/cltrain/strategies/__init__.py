"""The methods. Each is a few terms of an objective and a memory policy."""

import pkgutil

from torch import nn

from cltrain.config import Settings
from cltrain.data.transform import Transform
from cltrain.options import METHODS
from cltrain.strategies.base import Strategy
from cltrain.strategies.memory import Memory


def build(settings: Settings, model: nn.Module, transform: Transform, seed: int) -> Strategy:
    config = settings.config
    memory = Memory(config.buffer_size, config.replay_size or config.batch_size, transform, seed)
    strategy = pkgutil.resolve_name(f"{__name__}.{METHODS[config.method].strategy}")
    return strategy(model, settings.method, transform, memory)
