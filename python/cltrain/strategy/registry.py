"""Finding a method or a plug-in: by its name, as `module:Class`, or by an entry point."""

import importlib.metadata
from typing import Any, NamedTuple

from cltrain.errors import InputError, check_known
from cltrain.options import importing

ENTRY_POINTS = "clkernels.methods"
METHOD, PLUGIN = "method", "plug-in"

# Each name has its class within `cltrain.methods`, and the first line of that class's docstring.
# With these tables, listing the methods needs no torch.
_METHODS = {
    "agem": ("gem:AGEM", "Averaged gradient episodic memory"),
    "aper": ("aper:APER", "Class means of a ViT and of its copy adapted to the first task"),
    "bic": ("bic:BiC", "Bias correction"),
    "clser": ("clser:CLSER", "CLS-ER: replay toward two moving averages of the network"),
    "co2l": ("co2l:Co2L", "Contrastive features, with a distillation of their relations"),
    "coda": ("coda:CODAPrompt", "CODA-Prompt: a mix of all prompts"),
    "cpr": ("cpr:CPR", "Classifier-projection regularisation"),
    "csrel": ("csrel:CSReL", "Replay of the samples with the most reducible loss"),
    "der": ("der:DER", "Dark experience replay, of logits"),
    "dernet": ("dernet:DERNet", "DER-net: one more backbone for each task"),
    "derpp": ("der:DERPlusPlus", "DER++: replay of logits and labels"),
    "dualprompt": ("dualprompt:DualPrompt", "A shared prompt, and one for each task"),
    "ease": ("ease:EASE", "Adapters for each task, with class means under each"),
    "er": ("er:ExperienceReplay", "Experience replay"),
    "erace": ("erace:ERACE", "Replay with an asymmetric cross-entropy"),
    "ewc": ("ewc:OnlineEWC", "Online elastic weight consolidation"),
    "fecam": ("fecam:FeCAM", "A Mahalanobis distance for each class, on frozen features"),
    "finetune": ("finetune:FineTuning", "Fine-tuning, the lower bound"),
    "foster": ("foster:FOSTER", "Boosting by a second backbone, then compression into one"),
    "gdumb": ("gdumb:GDumb", "A fresh network, trained on the memory alone"),
    "gem": ("gem:GEM", "Gradient episodic memory"),
    "gpm": ("gpm:GPM", "Gradient projection memory"),
    "hide": ("hide:HiDePrompt", "A prompt for each task, and a classifier that chooses it"),
    "icarl": ("icarl:ICaRL", "iCaRL: distillation and exemplar means"),
    "inflora": ("inflora:InfLoRA", "Low-rank adapters that old tasks' inputs do not reach"),
    "joint": ("joint:Joint", "Training on all data so far, the upper bound"),
    "klda": ("klda:KLDA", "Streaming LDA on random Fourier features"),
    "koppa": ("koppa:KOPPA", "Orthogonal keys and a one-versus-all router"),
    "l2p": ("l2p:L2P", "Learning to prompt"),
    "lwf": ("lwf:LwF", "Learning without forgetting"),
    "magmax": ("magmax:MagMax", "Fine-tuning, and a merge of all tasks' changes to the weights"),
    "mas": ("mas:MAS", "Memory-aware synapses"),
    "mir": ("mir:MIR", "Replay of the samples that the step would harm most"),
    "ncm": ("ncm:NearestClassMean", "The nearest class mean on frozen features"),
    "nct": ("nct:NCT", "Neural collapse terminus: one fixed ETF"),
    "pass": ("pass_:PASS", "Rotations as classes, and noisy class means in place of a memory"),
    "prd": ("prd:PRD", "Contrastive features with learned prototypes, and no memory"),
    "pronc": ("pronc:ProNC", "Progressive neural collapse"),
    "ranpac": ("ranpac:RanPAC", "Ridge regression on random features"),
    "scr": ("scr:SCR", "Supervised contrastive replay"),
    "si": ("si:SI", "Synaptic intelligence"),
    "slca": ("slca:SLCA", "A slow backbone, with an aligned head"),
    "slda": ("slda:StreamingLDA", "Streaming LDA on frozen features"),
    "textlda": (
        "zeroshot:TextLDA",
        "Zero-shot scores plus those of streaming LDA, with no training",
    ),
    "unified": ("unified:Unified", "Your own terms, from Python"),
    "vcl": ("vcl:VCL", "Variational continual learning"),
    "wa": ("wa:WeightAligning", "Weight aligning"),
    "zeroshot": (
        "zeroshot:ZeroShot",
        "The nearest text vector of a class's name, under SigLIP or CLIP",
    ),
}
_PLUGINS = {
    "cpr": (
        "cpr:CPRPlugin",
        "CPR's term, KL(output ‖ uniform), which rewards the output's entropy",
    ),
    "ova": ("ova:OVAPlugin", "KOPPA's router"),
    "pronc": ("pronc:ProNCPlugin", "ProNC's terms and classifier"),
}


class Entry(NamedTuple):
    """A class that can be named without its module."""

    path: str
    """As `module:Class`."""
    summary: str


def built_in(role: str) -> dict[str, Entry]:
    """The built-in methods or plug-ins, by name."""
    table = _METHODS if role == METHOD else _PLUGINS
    return {name: Entry(f"cltrain.methods.{path}", text) for name, (path, text) in table.items()}


def installed() -> dict[str, Entry]:
    """The methods and plug-ins that other packages offer, by name."""
    return {
        point.name.lower(): Entry(point.value, f"{point.value}, from another package")
        for point in importlib.metadata.entry_points(group=ENTRY_POINTS)
    }


def find(given: Any, role: str) -> tuple[str, Any]:
    """The name that a run stores for a method or plug-in, and its class, which is checked."""
    if isinstance(given, type):
        path, kind = f"{given.__module__}:{given.__qualname__}", given
        name = next((n for n, entry in built_in(role).items() if entry.path == path), path)
    elif not isinstance(given, str):
        raise InputError(
            f"a {role} is a name or a class, not an instance of {type(given).__name__}"
        )
    elif ":" in given:
        name, kind = importing.find(given.strip(), f"the {role}", how_to_pass(role, given))
    else:
        name, entries = given.strip().lower(), built_in(role)
        if name not in entries:
            entries = installed() | entries
            check_known("method" if role == METHOD else "value of --add", name, entries)
        kind = importing.find(entries[name].path, f"the {role}", "Reinstall its package")[1]
    from cltrain.strategy import validation  # loads torch

    validation.check_class(kind, name, is_plugin=role == PLUGIN)
    return name, kind


def class_name(name: str) -> str:
    """The last word of `module:Outer.Class`. A name without a module is left as it is."""
    return name.rpartition(":")[2].rpartition(".")[2]


def how_to_pass(role: str, name: str) -> str:
    """The advice for a class that cannot be imported by its name."""
    kind = class_name(name.strip())
    flag, keyword = ("--method", f"method={kind}") if role == METHOD else ("--add", f"add=[{kind}]")
    return (
        f"Give {flag} FILE.py:{kind} with the file's path, or from Python pass the class itself, "
        f"as {keyword}, to cltrain.run or cltrain.load"
    )
