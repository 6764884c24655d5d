from clkernels.objective import NegativeEntropy
from cltrain.config.options import LwFOptions
from cltrain.strategy.base import Setting, Strategy
from cltrain.strategy.terms import OwnHead, TeacherTerm, Term


class LwF(Strategy):
    """Learning without Forgetting (Li and Hoiem, 2017): distil the past classes on new samples."""

    options: LwFOptions

    def __init__(self, setting: Setting, options: LwFOptions) -> None:
        super().__init__(setting, options)
        self.distills = True

    def main_term(self) -> Term:
        return super().main_term() if self.setting.own_heads else OwnHead(range(self.classes.stop))

    def terms(self) -> list[Term]:
        if self.teacher is None:
            return []
        potential = NegativeEntropy(self.options.temperature)
        return [TeacherTerm(potential, self.past_classes, self.options.alpha)]
