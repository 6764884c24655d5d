"""Learning to prompt (Wang et al., 2022)."""

from dataclasses import dataclass

from cltrain.errors import InputError
from cltrain.methods.shared.heads import StartOptions
from cltrain.methods.shared.prompts import PromptStrategy, key_term
from cltrain.models.prompted import BestKeysPool
from cltrain.options.fields import Count, Even, Weight
from cltrain.strategy.base import StrategyContext
from cltrain.strategy.terms import LossTerm


class L2P(PromptStrategy):
    """Learning to prompt.

    There is one shared pool of prompts, from which each sample chooses.
    """

    @dataclass(frozen=True)
    class Options(StartOptions):
        components: Count = 30
        """Prompts in the pool."""
        length: Even = 20
        """A prompt's length: half for the keys, half for the values."""
        chosen: Count = 5
        """Prompts that a sample takes."""
        key_weight: Weight = 1.0
        """Weight of the pull of the chosen keys toward the query."""

    name = "l2p"
    capture_blocker = None

    def __init__(self, context: StrategyContext, options: Options) -> None:
        if options.chosen > options.components:
            raise InputError(
                f"a sample cannot choose {options.chosen} prompts from a pool of "
                f"{options.components}: lower --method.chosen"
            )
        sizes = options.components, options.length, options.chosen
        super().__init__(context, options, 1, lambda width: BestKeysPool(width, *sizes))

    def terms(self) -> list[LossTerm]:
        return [key_term(self.model.pool, self.options.key_weight)]
