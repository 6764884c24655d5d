"""Parents and helpers that several methods are built from. A method of your own may use them."""

from cltrain.data.generators import generator_state, restore_generator
from cltrain.data.samples import Streamed
from cltrain.errors import check_known
from cltrain.methods.shared import heads
from cltrain.methods.shared.adapters import AdapterStrategy, adapt_vit, blocks_of
from cltrain.methods.shared.contrastive import Contrastive
from cltrain.methods.shared.drawing import DrawsOnDevice
from cltrain.methods.shared.etf import (
    ETFFeatures,
    ETFOptions,
    check_width,
    etf_term,
    make_head,
    with_projector,
)
from cltrain.methods.shared.exemplars import DistilsWithExemplars, ExemplarStrategy, HerdingStrategy
from cltrain.methods.shared.fitting import (
    KeepsFirstWeights,
    balanced_rows,
    constant,
    cosine_decay,
    fit,
)
from cltrain.methods.shared.frozen import FrozenFeatures
from cltrain.methods.shared.growing import JoinsBackbones, KeepsFrozenCopies
from cltrain.methods.shared.heads import StartOptions
from cltrain.methods.shared.means import (
    MeanClassifier,
    class_sums,
    mean_directions,
    plain_class_sums,
)
from cltrain.methods.shared.penalties import Anchored, Penalised, flat, regrown
from cltrain.methods.shared.prompts import PromptStrategy, key_cosines, key_term, uniform_parameter
from cltrain.models.text_tower import TEMPLATE
from cltrain.options.defaults import VIT
from cltrain.strategy.predicting import COSINE_SCALE, Classes, best_within, mask_of

__all__ = [
    "COSINE_SCALE",
    "TEMPLATE",
    "VIT",
    "AdapterStrategy",
    "Anchored",
    "Classes",
    "Contrastive",
    "DistilsWithExemplars",
    "DrawsOnDevice",
    "ETFFeatures",
    "ETFOptions",
    "ExemplarStrategy",
    "FrozenFeatures",
    "HerdingStrategy",
    "JoinsBackbones",
    "KeepsFirstWeights",
    "KeepsFrozenCopies",
    "MeanClassifier",
    "Penalised",
    "PromptStrategy",
    "StartOptions",
    "Streamed",
    "adapt_vit",
    "balanced_rows",
    "best_within",
    "blocks_of",
    "check_known",
    "check_width",
    "class_sums",
    "constant",
    "cosine_decay",
    "etf_term",
    "fit",
    "flat",
    "generator_state",
    "heads",
    "key_cosines",
    "key_term",
    "make_head",
    "mask_of",
    "mean_directions",
    "plain_class_sums",
    "regrown",
    "restore_generator",
    "uniform_parameter",
    "with_projector",
]
