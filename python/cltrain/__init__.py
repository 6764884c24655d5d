"""Whole continual-learning experiments on top of clkernels. `__init__.pyi` lists its names."""

import lazy_loader

# Each name is imported on demand, so that the command line can answer --help without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
