"""The methods. Each is a few terms of an objective and a memory policy."""

import pkgutil

from cltrain.config.options import METHODS, PLUGINS
from cltrain.config.settings import Settings
from cltrain.strategy.base import Setting, Strategy


def build(settings: Settings, setting: Setting) -> Strategy:
    def named(path: str) -> type:
        return pkgutil.resolve_name(f"cltrain.methods.{path}")

    options = settings.terms if settings.config.method == "unified" else settings.method
    strategy = named(METHODS[settings.config.method].strategy)(setting, options)
    for name, own in settings.added.items():
        strategy.plugins.append(named(PLUGINS[name].strategy)(strategy, own))
    return strategy
