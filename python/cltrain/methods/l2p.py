from cltrain.config.options import L2POptions
from cltrain.errors import InputError
from cltrain.methods.prompt.base import KeyTerm, PromptStrategy
from cltrain.models.prompted import BestKeysPool
from cltrain.strategy.base import Setting
from cltrain.strategy.terms import Term


class L2P(PromptStrategy):
    """Learning to Prompt (Wang et al., 2022): one shared pool, from which each sample chooses."""

    def __init__(self, setting: Setting, options: L2POptions) -> None:
        if options.chosen > options.components:
            raise InputError(
                f"a sample cannot choose {options.chosen} prompts from a pool of "
                f"{options.components}: lower --method.chosen"
            )
        sizes = options.components, options.length, options.chosen
        super().__init__(setting, options, 1, lambda width: BestKeysPool(width, *sizes))

    def terms(self) -> list[Term]:
        return [KeyTerm(self.model.pool, self.options.key_weight)]
