"""EWC, refresh learning, replay and the forgetting tracker inside other packages' training loops.

The modules `transformers`, `lightning` and `avalanche` each need the extra of the same name.
"""

from clkernels.integrations.continual import Continual

__all__ = ["Continual"]
