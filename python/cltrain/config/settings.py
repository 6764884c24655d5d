"""A run's settings: the defaults, under the method's, under a preset, under what the user gave."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cltrain.config import fields, limits
from cltrain.config.fields import Count, Fraction, Positive, Size, Weight
from cltrain.config.options import METHODS, PLUGINS, NaturalOptions, RefreshOptions
from cltrain.config.presets import PRESETS
from cltrain.errors import InputError, check_known

Seed = Annotated[int, "between 0 and 2^63", lambda value: 0 <= value < 1 << 63]
Side = Annotated[int, "between 1 and 4096", lambda value: 1 <= value <= 4096]


@dataclass(frozen=True)
class Config:
    method: str = "derpp"
    """The continual-learning method."""
    add: tuple[Literal["pronc", "cpr", "ova"], ...] = ()
    """Plug-ins for the method: pronc, cpr, or ova for a prompt method."""
    refresh: Literal["none", "diagonal", "kfac", "ekfac"] = "none"
    """Refresh learning: none, diagonal, kfac or ekfac. With no method or preset: diagonal."""
    preset: str | None = None
    """Published settings. Any flag given beside it wins."""
    dataset: str = "fashion-sample"
    """fashion-sample (built in), mnist, fashion-mnist, cifar10, cifar100, tiny-imagenet,
    mini-imagenet, imagenet-r, domainnet; or an npz file, an image folder or a CSV manifest."""
    data_dir: str = "~/.cache/clkernels"
    """Where a named data set lies or is downloaded to; or a folder of MNIST's four .gz files."""
    stream: bool | None = None
    """Read image files or a Dataset a batch at a time. If not given: where they are too large."""
    workers: Size | None = None
    """Processes that read streamed batches ahead. If not given: up to 8 for image files that feed
    a GPU, and otherwise none."""
    train_per_class: Count | None = None
    """Keep only the first so many training samples of each class."""
    test_per_class: Count | None = None
    """Keep only the first so many test samples of each class."""
    validation: Fraction = 0.0
    """Hold out this share of the training samples, and score on it in place of the test set."""
    tasks: tuple[Count, ...] = (5,)
    """The number of tasks, or each task's number of classes, as in 3,2,5. If not given: those of
    a manifest, and never more than the classes."""
    class_order: tuple[str, ...] = ()
    """All class names, in the order to learn them, as in cat,dog,bird. If not given: sorted."""
    class_seed: Seed | None = None
    """Shuffle the order of the classes with this seed."""
    scenario: Literal["classes", "permuted", "rotated"] = "classes"
    """classes gives each task new classes. permuted and rotated change the images instead."""
    augment: bool | None = None
    """Random crops and flips. If not given: on for colour images."""
    standardize: bool | None = None
    """Zero mean and unit variance in each channel. If not given: on for colour images."""
    model: str = "mlp"
    """mlp, convnet, alexnet, resnet18, slim-resnet18, a timm name, a hub name, a folder, or
    package.module:factory."""
    weights: str = "pretrained"
    """For a model from timm, the hub or a folder: pretrained, random, or a file."""
    image_size: Side | None = None
    """Resize images to this many pixels a side. If not given: a pretrained model's own size."""
    epochs: Count = 5
    """Passes over each task."""
    steps: Count | None = None
    """Steps of each task, whatever its size, in place of --epochs."""
    heads: Literal["shared", "per-task"] = "shared"
    """shared trains one softmax over all classes. per-task trains each sample's own task's."""
    optimizer: Literal["sgd", "adam", "natural"] = "sgd"
    """sgd, adam, or natural for natural-gradient descent."""
    lr: Positive = 0.03
    """The learning rate."""
    schedule: Literal["constant", "intra-task", "continuous", "cosine"] = "constant"
    """constant, cosine, or lr / t: t counts a task's steps (intra-task) or all (continuous)."""
    milestones: tuple[Count, ...] = ()
    """After these epochs of each task the learning rate falls tenfold, as in 35,45."""
    momentum: Fraction = 0.0
    """SGD's momentum."""
    weight_decay: Weight = 0.0
    """The optimizer's weight decay."""
    batch_size: Count = 32
    """New samples in a step."""
    replay_size: Count | None = None
    """Samples in a replayed batch. If not given: the batch size."""
    eval_batch_size: Count = 256
    """Samples scored at a time. It does not change the predictions."""
    buffer_size: Size = 500
    """Samples that the replay memory holds."""
    analyze: bool = False
    """Decompose the forgetting, and measure the gradients' alignment. Training stays the same."""
    analyze_every: Count = 1
    """Measure the alignment at every so many steps."""
    seed: Seed = 0
    """Seeds the weights, the order of the samples, replay and noise."""
    device: str = "auto"
    """A torch device. auto takes a GPU where there is one."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Of a step's passes, by autocast. fp16 also scales the loss. Weights stay fp32."""
    compile: bool = False
    """Compile the model's training passes with torch.compile."""
    channels_last: bool | None = None
    """The memory format of images and weights. If not given: on for the built-in convnets."""
    fused: bool | None = None
    """torch's fused SGD or Adam. If not given: on for a GPU."""
    graph: bool = True
    """On a GPU, capture the steps as CUDA graphs."""
    tf32: bool = True
    """On a GPU, run the fp32 products and convolutions of a training step on tensor cores."""
    cudnn_benchmark: bool | None = None
    """Let cuDNN time its convolutions and take the quickest. If not given: on, but for a
    deterministic run."""
    deterministic: bool = False
    """On a GPU, use only algorithms that give the same bits in each run. It is slower."""
    checkpoint_every: Size | None = None
    """Epochs between checkpoints. With 0 they are written only after each task and on a signal.
    If not given: as often as costs little time."""
    tensorboard: bool = False
    """Log the loss and the accuracies to tensorboard/ in --out."""


@dataclass(frozen=True)
class Settings:
    config: Config
    method: Any
    added: dict[str, Any]
    """Each plug-in's options."""
    refresh: RefreshOptions | None
    natural: NaturalOptions | None
    terms: Sequence[Any] = ()
    """Of the method unified."""

    def as_dict(self) -> dict[str, Any]:
        """As keywords of `cltrain.run`."""
        return dataclasses.asdict(self.config) | {
            "method_options": dataclasses.asdict(self.method),
            "add_options": {name: dataclasses.asdict(own) for name, own in self.added.items()},
            "refresh_options": dataclasses.asdict(self.refresh) if self.refresh else {},
            "natural_options": dataclasses.asdict(self.natural) if self.natural else {},
        }

    def flat(self) -> dict[str, Any]:
        """As `resolve` takes them."""
        parts = {"method": self.method, "refresh": self.refresh, "natural": self.natural}
        return vars(self.config) | {
            f"{part}.{name}": value
            for part, own in (parts | self.added).items()
            for name, value in (vars(own) if own else {}).items()
        }


def options_of(part: str, method: str) -> type:
    """The dataclass behind a dotted key's first word."""
    own = {"": Config, "method": METHODS[method].options}
    own |= {"refresh": RefreshOptions, "natural": NaturalOptions}
    return own[part] if part in own else PLUGINS[part].options


def with_preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's `method.*` options are those of its own method."""
    if (name := given.get("preset")) is None:
        return dict(given)
    check_known("preset", name, PRESETS)
    preset = PRESETS[name]
    other = str(given.get("method", preset["method"])).strip().lower() != preset["method"]
    return {k: v for k, v in preset.items() if not (other and k.startswith("method."))} | dict(
        given
    )


def resolve(given: Mapping[str, Any], terms: Sequence[Any] = ()) -> Settings:
    """Options of a part are dotted keys, such as "method.alpha"."""
    values = with_preset(given)
    if "method" not in values:
        values.setdefault("refresh", "diagonal")
    if method_entry := METHODS.get(str(values.get("method")).strip().lower()):
        values = dict(method_entry.defaults) | values
    names = ("", "method", "refresh", "natural", *PLUGINS)
    groups: dict[str, dict[str, Any]] = {name: {} for name in names}
    for key, value in values.items():
        group, _, name = key.rpartition(".")
        check_known("group of options", group, groups)
        groups[group][name] = value

    config = fields.build(Config, groups[""])
    config = dataclasses.replace(
        config,
        method=config.method.strip().lower(),
        replay_size=config.replay_size or config.batch_size,
    )
    check_known("method", config.method, METHODS)
    _check_together(config, bool(terms))
    method: Any = fields.build(METHODS[config.method].options, groups["method"], "method.")

    def part(name: str, options: type, used: bool, switch: str) -> Any:
        if groups[name] and not used:
            unused = fields.flag(f"{name}.{next(iter(groups[name]))}")
            raise InputError(f"{unused} has no effect without {switch}")
        return fields.build(options, groups[name], f"{name}.") if used else None

    plugins = {n: part(n, p.options, n in config.add, f"--add {n}") for n, p in PLUGINS.items()}
    refresh = part("refresh", RefreshOptions, config.refresh != "none", "--refresh diagonal")
    natural = part("natural", NaturalOptions, config.optimizer == "natural", "--optimizer natural")
    added: dict[str, Any] = {name: plugins[name] for name in config.add}
    return Settings(config, method, added, refresh, natural, terms)


def _check_together(config: Config, has_terms: bool) -> None:
    if not config.tasks:
        raise InputError("--tasks needs a number, or a list such as 3,2,5")
    limits.check("tasks", len(config.tasks) if config.tasks[1:] else config.tasks[0], limits.TASKS)
    if config.class_order and config.class_seed is not None:
        raise InputError("give --class-order or --class-seed, not both")
    if config.deterministic and config.cudnn_benchmark:
        raise InputError(
            "--cudnn-benchmark may choose other algorithms in each run, so it does not go with "
            "--deterministic"
        )
    if config.momentum and config.optimizer != "sgd":
        raise InputError("--momentum is an option of --optimizer sgd only")
    if config.heads == "per-task" and config.method in ("icarl", "nct"):
        raise InputError(f"{config.method} trains no softmax, so it cannot have one for each task")
    if config.analyze_every > 1 and not config.analyze:
        raise InputError("--analyze-every has no effect without --analyze")
    if has_terms != (config.method == "unified"):
        raise InputError("the method unified, and no other, takes cltrain.run(terms=[...])")
    if config.weight_decay and METHODS[config.method].own_head:
        raise InputError(f"--weight-decay would wear away {config.method}'s heads of past tasks")
    for name in config.add:
        if name not in METHODS[config.method].plugins:
            hosts = ", ".join(host for host, entry in METHODS.items() if name in entry.plugins)
            raise InputError(
                f"--add {name} does not go with {config.method}: choose a --method of {hosts}"
            )
    if config.scenario != "classes":
        if config.augment:
            raise InputError(f"--augment would mix up the tasks of --scenario {config.scenario}")
        if len(config.tasks) > 1:
            raise InputError(f"under --scenario {config.scenario}, --tasks is one number")
        parts = {config.method: METHODS[config.method]} | {n: PLUGINS[n] for n in config.add}
        if unfit := [name for name, entry in parts.items() if not entry.domains]:
            raise InputError(
                f"{unfit[0]} needs new classes in each task, which {config.scenario} tasks lack"
            )
