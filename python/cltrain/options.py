"""Each method's options. They live apart from the methods so that reading them loads no torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from cltrain.fields import Count, Positive, Weight


@dataclass(frozen=True)
class NoOptions:
    pass


@dataclass(frozen=True)
class DEROptions:
    alpha: Weight = 0.1
    """Weight of the distance to the stored logits."""


@dataclass(frozen=True)
class DERPlusPlusOptions(DEROptions):
    beta: Weight = 0.5
    """Weight of the cross-entropy on replayed labels."""


@dataclass(frozen=True)
class RefreshOptions:
    """An option that is not given takes the preset's value."""

    preset: Literal["paper", "official"] = "paper"
    """paper, or official for what the authors' code does."""
    ascent_loss: Literal["whole", "current"] | None = None
    """whole: ascend on the method's loss. current: on the new samples' cross-entropy."""
    first_task: Count = 1
    """The first task that refreshes."""
    fisher_samples: Count | None = None
    """Samples of a task that estimate its Fisher; all of them if not given."""
    lr: Weight | None = None
    """Size of the ascent step."""
    damping: Positive | None = None
    """Added to the Fisher."""
    temperature: Weight | None = None
    """Strength of the noise."""
    normalize: bool | None = None
    """Rescale each tensor's gradient to the norm of its weights."""
    relative_fisher: bool | None = None
    """Divide the Fisher by its mean."""
    restore: bool | None = None
    """Descend from the original weights."""
    interval: Count | None = None
    """Refresh at every so many steps."""
    ascent_steps: Count | None = None
    """Ascents before each descent."""
    fisher_kind: Literal["sampled", "empirical", "weighted", "exact"] | None = None
    """sampled, empirical, weighted or exact."""
    fisher_decay: Weight | None = None
    """Factor on the old Fisher when a task's is added."""


@dataclass(frozen=True)
class ETFOptions:
    align: Weight = 5.0
    """Weight of the pull to each class's vertex. 0 leaves it out."""
    distill: Weight = 5.0
    """Weight of the pull to the last task's features. 0 leaves it out."""
    features: Literal["head-input", "before-relu"] = "head-input"
    """head-input, or before-relu for what enters the last ReLU, which can reach any vertex."""


@dataclass(frozen=True)
class ProNCOptions(ETFOptions):
    etf: Literal["progressive", "fixed"] = "progressive"
    """progressive, or fixed for one random ETF of all classes."""
    classifier: Literal["etf", "linear"] = "etf"
    """etf, or linear to predict as the method would without the ETF."""


@dataclass(frozen=True)
class NCMOptions:
    train_first: bool = True
    """Train on the first task before freezing. Turn it off for a pretrained model."""


class Method(NamedTuple):
    strategy: str
    """module:class, within cltrain.strategies."""
    options: type
    grows_head: bool = False
    """Whether the model starts with outputs for the first task alone."""


METHODS = {
    "finetune": Method("finetune:FineTuning", NoOptions),
    "joint": Method("joint:Joint", NoOptions),
    "er": Method("er:ExperienceReplay", NoOptions),
    "der": Method("der:DER", DEROptions),
    "derpp": Method("der:DERPlusPlus", DERPlusPlusOptions),
    "icarl": Method("icarl:ICaRL", NoOptions),
    "ncm": Method("ncm:NearestClassMean", NCMOptions),
    "nct": Method("nct:NCT", ETFOptions),
    "pronc": Method("pronc:ProNC", ProNCOptions, grows_head=True),
}

PLUGINS = {"pronc": Method("pronc:ProNCPlugin", ProNCOptions)}
# Their own way of classifying is what the method is, or they start afresh at each task.
NO_PLUGINS = ("joint", "ncm", "nct", "pronc")
