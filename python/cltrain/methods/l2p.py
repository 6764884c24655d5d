"""Learning to prompt (Wang et al., 2022)."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from cltrain import InputError, LossTerm, StrategyContext
from cltrain.methods.shared import (
    PromptStrategy,
    StartOptions,
    key_cosines,
    key_term,
    uniform_parameter,
)
from cltrain.options import Count, Even, Weight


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


class BestKeysPool(nn.Module):
    """Each sample takes the prompts of its best keys, in the first block."""

    def __init__(self, width: int, components: int, length: int, chosen: int) -> None:
        super().__init__()
        self.chosen = chosen
        self.keys = uniform_parameter(components, width)
        self.prompts = uniform_parameter(components, length, width)

    def forward(self, queries: Tensor) -> Mapping[int, Tensor]:
        best = key_cosines(queries, self.keys.detach()).topk(self.chosen).indices
        # All of their key halves, then all of their value halves.
        halves = self.prompts.index_select(0, best.flatten()).unflatten(0, best.shape)
        return {0: halves.unflatten(2, (2, -1)).transpose(1, 2).flatten(1, 3)}

    def key_loss(self, queries: Tensor) -> Tensor:
        return (1 - key_cosines(queries, self.keys).topk(self.chosen).values).mean()
