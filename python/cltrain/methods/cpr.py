"""Classifier-projection regularisation (Cha et al., 2021), as a plug-in and as a method."""

from clkernels.objective import NegativeEntropy
from cltrain.config.options import CPROptions
from cltrain.strategy.base import Plugin, Setting, Strategy
from cltrain.strategy.terms import Term, UniformTerm


class CPRPlugin(Plugin):
    """KL(output ‖ uniform), which rewards the output's entropy."""

    def terms(self) -> list[Term]:
        return [UniformTerm(NegativeEntropy(), self.options.beta, reverse=True)]


class CPR(Strategy):
    def __init__(self, setting: Setting, options: CPROptions) -> None:
        super().__init__(setting, options)
        self.plugins.append(CPRPlugin(self, options))
