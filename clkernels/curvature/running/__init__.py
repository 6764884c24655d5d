"""Curvature that is summed over tasks, in memory that does not grow with them."""

import sys

from clkernels.curvature.running import block, kfac, names, sharded
from clkernels.curvature.running.diagonal import RunningDiagonal

# A stored pickle of an optimizer, a penalty or a `Continual` names its classes by these modules.
_STORED_AS = {"block": block, "names": names, "running_kfac": kfac, "running_sharded": sharded}
sys.modules.update({f"clkernels.curvature.{name}": module for name, module in _STORED_AS.items()})

__all__ = ["RunningDiagonal"]
