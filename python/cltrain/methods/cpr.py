"""Classifier-projection regularisation (Cha et al., 2021), as a plug-in and as a method."""

from dataclasses import dataclass

from clkernels.objective import NegativeEntropy
from cltrain import LossTerm, Plugin, Strategy, StrategyContext, from_uniform
from cltrain.options import Weight


class CPRPlugin(Plugin):
    """CPR's term, KL(output ‖ uniform), which rewards the output's entropy."""

    @dataclass(frozen=True)
    class Options:
        beta: Weight = 0.1
        """Weight of the output's entropy."""

    name = "cpr"
    capture_blocker = None

    def terms(self) -> list[LossTerm]:
        return [from_uniform(NegativeEntropy(), self.options.beta, reverse=True)]


class CPR(Strategy):
    """Classifier-projection regularisation."""

    @dataclass(frozen=True)
    class Options(CPRPlugin.Options):
        pass

    name = "cpr"
    capture_blocker = None
    accepts = ("pronc",)

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.plugins.append(CPRPlugin(self, options))
