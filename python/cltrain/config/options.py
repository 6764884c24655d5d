"""Each method's options. They live apart from the methods so that reading them loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cltrain.config.fields import Count, Even, Positive, Share, Size, Weight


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


Curvature = Literal["diagonal", "kfac", "ekfac"]
FisherKind = Literal["sampled", "empirical", "weighted", "exact"]


@dataclass(frozen=True)
class FisherOptions:
    curvature: Curvature = "diagonal"
    """diagonal, kfac or ekfac."""
    fisher_kind: FisherKind = "sampled"
    """sampled, empirical, weighted or exact."""
    fisher_decay: Weight = 1.0
    """Factor on the old Fisher when a task's is added."""
    fisher_samples: Count | None = None
    """Samples of a task that estimate its Fisher; all of them if not given."""


@dataclass(frozen=True)
class NaturalOptions(FisherOptions):
    alpha: Positive = 100.0
    """The step is lr times the gradient over (alpha * F + 1), with the past tasks' Fisher."""


@dataclass(frozen=True)
class EWCOptions(FisherOptions):
    fisher_kind: FisherKind = "weighted"
    strength: Weight = 1.0
    """Weight of the Fisher-weighted squared distance to the old weights."""


@dataclass(frozen=True)
class LwFOptions:
    alpha: Weight = 1.0
    """Weight of the distillation."""
    temperature: Positive = 2.0
    """Of both networks' softmax in the distillation."""


@dataclass(frozen=True)
class CPROptions:
    beta: Weight = 0.1
    """Weight of the output's entropy."""


@dataclass(frozen=True)
class VCLOptions:
    kl_weight: Weight = 1.0
    """Weight of the KL from the last task's posterior. 1 is the evidence bound."""
    variance: Positive = 1e-4
    """Each weight's variance at the start."""
    variance_speed: Positive = 10.0
    """Multiplies the log-variances' parameters, so that they can learn in a few epochs."""


@dataclass(frozen=True)
class GEMOptions:
    margin: Weight = 0.5
    """The least weight of each past task's gradient in a step that is turned."""


@dataclass(frozen=True)
class GPMOptions:
    energy: Share = 0.97
    """The share of a layer's inputs' squared norm that its basis must hold."""
    samples: Count = 256
    """Samples of a task whose inputs extend the bases."""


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
    fisher_kind: FisherKind | None = None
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
class FrozenOptions:
    train_first: bool = True
    """Train on the first task before freezing. Turn it off for a pretrained model."""


@dataclass(frozen=True)
class RanPACOptions(FrozenOptions):
    train_first: bool = False
    width: Count = 10_000
    """Random features."""
    ridge: Positive | None = None
    """The ridge's strength. If not given: chosen on a fifth of each task's training samples."""


@dataclass(frozen=True)
class L2POptions:
    components: Count = 30
    """Prompts in the pool."""
    length: Even = 20
    """A prompt's length: half for the keys, half for the values."""
    chosen: Count = 5
    """Prompts that a sample takes."""
    key_weight: Weight = 1.0
    """Weight of the pull of the chosen keys toward the query."""


@dataclass(frozen=True)
class DualPromptOptions:
    shared_layers: Size = 2
    """The first blocks, which get the shared prompt."""
    shared_length: Even = 6
    """The shared prompt's length."""
    layers: Count = 3
    """The next blocks, which get a task's own prompt."""
    length: Even = 20
    """A prompt's length: half for the keys, half for the values."""
    key_weight: Weight = 1.0
    """Weight of the pull of the chosen keys toward the query."""


@dataclass(frozen=True)
class PoolOptions:
    components: Count = 100
    """Components in a layer's pool, split evenly over the tasks."""
    length: Even = 8
    """A prompt's length: half for the keys, half for the values."""
    layers: Count = 5
    """The first blocks, which get prompts."""


@dataclass(frozen=True)
class OVAOptions:
    router: Literal["ova", "ce", "prototypes", "none"] = "ova"
    """ova; ce for a softmax head in its place; prototypes to classify by their means; or none."""
    temperature: Positive = 0.05
    """Of the router's head."""
    positive: Share = 0.6
    """The share of the OVA loss that is on a sample's own class."""
    prototypes: Size = 100
    """Features that are kept of each task."""
    balanced: bool = True
    """Keep as many prototypes of each class."""
    refit: Size = 0
    """Steps that the router takes after each task, on all classes alike."""
    refit_on: Literal["statistics", "prototypes"] = "statistics"
    """statistics for features drawn from each class's Gaussian, or prototypes."""
    refit_lr: Positive = 0.01
    """Adam's first learning rate in those steps."""
    calibration: Literal["none", "softmax", "statistics"] = "none"
    """softmax normalises each task's logits. statistics replaces them by the Gaussians'."""
    shrinkage: Share = 0.5
    """How far the Gaussians' shared covariance is moved toward a round one."""


@dataclass(frozen=True)
class KOPPAOptions(OVAOptions, PoolOptions):
    projection: bool = True
    """Keep new keys orthogonal to past tasks' queries."""
    look_ahead: Share = 0.75
    """The share of a task's epochs in which its keys train."""
    energy: Share = 0.975
    """The share of a task's queries' squared norm that the basis must hold."""
    queries: Count = 200
    """Queries of a task that extend the basis."""
    basis_update: Literal["residual", "svd"] = "residual"
    """residual keeps the old basis. svd is the paper's SVD of it and the queries together."""


class Method(NamedTuple):
    strategy: str
    """module:class, within cltrain.strategies."""
    options: type
    summary: str
    plugins: tuple[str, ...] = ()
    """What --add may give it."""
    grows_head: bool = False
    """Whether the model starts with outputs for the first task alone."""
    own_head: bool = False
    """Whether it puts a head of its own on the model's features."""
    domains: bool = False
    """Whether it can learn the same classes again, as in a permuted or rotated scenario."""
    defaults: Mapping[str, Any] = {}
    """Options of the run whose usual defaults do not suit it."""
    ops: tuple[str, ...] = ()
    """The ops that it calls, beside those of batches and replay."""


_OF_ETF = "etf_loss", "etf_classify"
_OF_COSINES = "etf_logits", "etf_logits_backward"
_OF_ROUTER = "ova_loss", "ova_predict", *_OF_COSINES
_OF_PROMPTS = "prompt_mix", "prompt_mix_backward", "project_keys"
_OF_EWC = "quadratic_penalty_", "accumulate_squares_"


def _prompt_method(
    strategy: str, options: type, summary: str, plugins: tuple[str, ...] = ("ova",)
) -> Method:
    training = {"optimizer": "adam", "lr": 1e-3, "schedule": "cosine", "heads": "per-task"}
    ops: tuple[str, ...] = _OF_PROMPTS if issubclass(options, PoolOptions) else _OF_COSINES
    ops += () if plugins else _OF_ROUTER
    return Method(strategy, options, summary, plugins, own_head=True, defaults=training, ops=ops)


# For the methods that train the whole network on, and leave its way of classifying open.
_GENERAL = ("pronc", "cpr")


def _general(strategy: str, options: type, summary: str, *ops: str) -> Method:
    return Method(strategy, options, summary, _GENERAL, domains=True, ops=ops)


METHODS = {
    "finetune": _general("finetune:FineTuning", NoOptions, "fine-tuning, the lower bound"),
    "joint": Method(
        "joint:Joint", NoOptions, "training on all data so far, the upper bound", domains=True
    ),
    "er": _general("er:ExperienceReplay", NoOptions, "experience replay"),
    "der": _general("der:DER", DEROptions, "dark experience replay, of logits"),
    "derpp": _general("der:DERPlusPlus", DERPlusPlusOptions, "DER++: replay of logits and labels"),
    "ewc": _general("ewc:OnlineEWC", EWCOptions, "online elastic weight consolidation", *_OF_EWC),
    "lwf": _general("lwf:LwF", LwFOptions, "learning without forgetting"),
    "cpr": Method(
        "cpr:CPR", CPROptions, "classifier-projection regularisation", ("pronc",), domains=True
    ),
    "vcl": Method(
        "vcl:VCL",
        VCLOptions,
        "variational continual learning",
        ("cpr",),
        domains=True,
        defaults={"optimizer": "adam", "lr": 1e-3},
    ),
    "agem": _general(
        "gem:AGEM", NoOptions, "averaged gradient episodic memory", "multi_gram", "multi_add_"
    ),
    "gem": _general("gem:GEM", GEMOptions, "gradient episodic memory", "multi_gram", "multi_add_"),
    "gpm": Method(
        "gpm:GPM",
        GPMOptions,
        "gradient projection memory",
        ("cpr",),
        domains=True,
        defaults={"heads": "per-task"},
        ops=("project_keys", "accumulate_squares_"),
    ),
    "unified": _general("unified:Unified", NoOptions, "your own terms, from Python"),
    "icarl": Method(
        "icarl:ICaRL",
        NoOptions,
        "iCaRL: distillation and exemplar means",
        _GENERAL,
        ops=("etf_classify",),
    ),
    "ncm": Method(
        "ncm:NearestClassMean",
        FrozenOptions,
        "nearest class mean on frozen features",
        ops=("etf_classify", *_OF_COSINES),
    ),
    "ranpac": Method("ranpac:RanPAC", RanPACOptions, "ridge regression on random features"),
    "nct": Method("nct:NCT", ETFOptions, "neural collapse terminus: one fixed ETF", ops=_OF_ETF),
    "pronc": Method(
        "pronc:ProNC", ProNCOptions, "progressive neural collapse", grows_head=True, ops=_OF_ETF
    ),
    "l2p": _prompt_method("l2p:L2P", L2POptions, "learning to prompt"),
    "dualprompt": _prompt_method(
        "dualprompt:DualPrompt", DualPromptOptions, "a shared prompt, and one for each task"
    ),
    "coda": _prompt_method("coda:CODAPrompt", PoolOptions, "CODA-Prompt: a mix of all prompts"),
    "koppa": _prompt_method(
        "koppa:KOPPA", KOPPAOptions, "orthogonal keys and a one-versus-all router", plugins=()
    ),
}

PLUGINS = {
    "pronc": Method("pronc:ProNCPlugin", ProNCOptions, "ProNC's terms and classifier", ops=_OF_ETF),
    "cpr": Method("cpr:CPRPlugin", CPROptions, "CPR's term", domains=True),
    "ova": Method("ova:OVAPlugin", OVAOptions, "KOPPA's router", ops=_OF_ROUTER),
}
