"""Building a model, and checking that it suits the data."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cltrain.data.augment import PRECISIONS, ImageFormat, Transform
from cltrain.data.convert.sample_format import LARGE, ModelNeeds, SampleFormat
from cltrain.data.memory_limits import raise_if_exhausted
from cltrain.errors import InputError
from cltrain.models import adapters, pretrained, text, users, vision_language
from cltrain.models.built_in import alexnet, convnet, identity, mlp, resnet18, resnet32
from cltrain.models.network import Network, logits_in, trial_batch
from cltrain.models.pretrained import Description
from cltrain.options.run import BUILT_IN_MODELS, Config, ModelOptions

CONVOLUTIONAL: dict[str, Callable[[Sequence[int], int], nn.Module]] = {
    "convnet": convnet,
    "alexnet": alexnet,
    "resnet18": lambda shape, classes: resnet18(shape[0], classes, width=64),
    "slim-resnet18": lambda shape, classes: resnet18(shape[0], classes, width=20),
    "resnet32": resnet32,
}
BUILT_IN = list(BUILT_IN_MODELS)


def check_name(name: str) -> None:
    """Refuses an unknown --model before any data is read."""
    if users.is_factory(name):
        users.find_factory(name)
    elif name not in BUILT_IN:
        pretrained.check_name(name, BUILT_IN)


def describe(
    config: ModelOptions, given: nn.Module | None, *, may_guess: bool = False
) -> Description | None:
    """What a model from timm, the hub or a folder says of itself. Any other model gives None."""
    if given is not None or users.is_factory(config.model) or config.model in BUILT_IN:
        return None
    described = pretrained.describe(
        config.model, may_guess=may_guess, most_tokens=config.max_tokens
    )
    if vision_language.has_two_towers(described):
        return vision_language.completed(config.model, described)
    return described


def with_own_preprocessing(
    config: Config, described: Description | None, given: Collection[str]
) -> Config:
    """The options that pretrained weights come with, unless they were given or a preset rules."""
    if described is None or config.weights == "random" or config.preset:
        return config
    own = {name: value for name, value in described["preprocessing"].items() if name not in given}
    return dataclasses.replace(config, **own)


def needs(
    config: Config, given: nn.Module | None, described: Description | None = None
) -> ModelNeeds:
    """What the data's readers must know about the model, found without building it."""
    resizing = config.interpolation, config.aspect == "stretch"
    if (described := described or describe(config, given)) is None:
        is_users = given is not None or config.model not in BUILT_IN
        return ModelNeeds(is_users, None, *resizing, config.image_size)
    if "text" in described:
        return ModelNeeds(tokenizer=described["text"]["tokenizer"])
    size = config.image_size or ImageFormat(*described["images"]).size
    # With --aspect, images are stored so large that their central crop has the model's size.
    return ModelNeeds(False, round(size / config.crop_share) if config.aspect else size, *resizing)


def with_defaults_for(config: Config, format: SampleFormat, needs: ModelNeeds) -> Config:
    """The options of a new run, with the defaults that follow from its samples and its model."""
    example, defaults = format.example, dict[str, Any]()
    if format.tokenizer is None and config.max_tokens:
        raise InputError("--max-tokens needs texts")
    if format.tokenizer is not None and (config.standardize or config.mean):
        raise InputError("--standardize and --mean do not go with texts")
    if format.scaled:  # These are the defaults of images that are stored as bytes.
        colour = example.shape[1] == 3
        defaults["standardize"] = colour or needs.side is not None
        defaults["augment"] = colour and not config.changes_domain and not config.freeze
    elif needs.is_users:
        if example.dtype in (torch.int32, torch.int64):
            defaults["mask_padding"] = True
    elif format.largest and example.is_floating_point() and needs.side is None:
        # A permutation would give each column another one's statistics.
        are_vectors = example.dim() == 2 and not config.changes_domain
        if are_vectors or not 1 / LARGE <= format.largest <= LARGE:
            defaults["standardize"] = True
    unset = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return dataclasses.replace(config, **unset)


def prepare(
    config: Config,
    given: nn.Module | None,
    some: Tensor,
    classes: int,
    seed: int,
    loads_weights: bool = True,
    *,
    own_head: bool = False,
    described: Description | None = None,
) -> tuple[Network, Transform]:
    """The model on the device of `some` samples, and what turns such samples into its inputs."""
    model, expected = given, None
    if described := described or describe(config, given):
        chosen = config if loads_weights else dataclasses.replace(config, weights="random")
        if vision_language.has_two_towers(described):
            embeds = not own_head
            model, expected = vision_language.image_tower(chosen, classes, described, embeds=embeds)
        elif "text" in described:
            model = text.build(chosen, classes, described)
        else:
            model, expected = pretrained.build(chosen, classes, described)
    elif config.weights != ModelOptions.weights:
        raise InputError("--weights needs a --model from timm, the hub or a folder")
    # A crop or a flip would undo a task's own change, and frozen features are computed only once.
    if config.augment is None and (config.changes_domain or config.freeze):
        config = dataclasses.replace(config, augment=False)
    transform = Transform(
        some,
        config,
        seed,
        expected,
        size=config.image_size,
        dtype=PRECISIONS[config.precision],
        channels_last=bool(config.channels_last),
        keeps_distances=config.model == "identity",
        resizes_bytes=vision_language.has_two_towers(described),
    )
    example = transform.plain(some[:2])
    if model is None and config.model in BUILT_IN:
        model = build(config.model, example.shape[1:], classes)
    model = users.from_factory(config.model, classes) if model is None else model
    _check_whole(model)
    if config.mask_padding:
        users.mask_padding(model)
    if config.channels_last or (config.channels_last is False and config.model in CONVOLUTIONAL):
        layout = torch.channels_last if config.channels_last else torch.contiguous_format
        model.to(memory_format=layout)
    if transform.passes_integers and not _takes(model.to(example.device), example):
        transform.passes_integers = False
        example = transform.plain(some[:2])
    model.to(example.device)
    if loads_weights or not described:  # A stored description has passed the check already.
        _check_fit(model, example, 0 if own_head else classes)
    if loads_weights:  # A restored run has only blank samples here.
        transform.note_unusual_range(some)
    network = Network(model, example, PRECISIONS[config.precision])
    if not own_head:  # Such a method freezes the model by itself.
        adapters.restrict_training(network, config)
    return network, transform


def build(name: str, sample_shape: Sequence[int], classes: int) -> nn.Module:
    """A built-in model with random weights."""
    if name in ("mlp", "identity"):
        return (mlp if name == "mlp" else identity)(sample_shape, classes)
    if len(sample_shape) != 3:
        raise InputError(
            f"{name} needs images, not samples of {tuple(sample_shape)}: use --model mlp"
        )
    # oneDNN and cuDNN are both quicker in this format.
    return CONVOLUTIONAL[name](sample_shape, classes).to(memory_format=torch.channels_last)


def _check_whole(model: nn.Module) -> None:
    pieces = [*model.modules(), *model.parameters()]
    kinds = {kind.__name__ for piece in pieces for kind in type(piece).__mro__}
    if kinds & {"FullyShardedDataParallel", "FSDPModule", "DTensor"}:
        raise InputError(
            "the model's parameters are sharded (FSDP or DTensor), and a run needs whole ones: "
            "pass the plain model, which torchrun trains data-parallel"
        )


def _takes(model: nn.Module, example: Tensor) -> bool:
    """Whether the model runs on the example, as an embedding does on integers."""
    try:
        with torch.no_grad():
            model.eval()(example)
    except RuntimeError:
        return False
    return True


def _check_fit(model: nn.Module, example: Tensor, classes: int) -> None:
    try:
        with torch.no_grad():
            logits = logits_in(model.eval()(trial_batch(model, example)))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise_if_exhausted(error, "the model", "Lower --image-size")
        given = f"{example.dtype} {tuple(example.shape)}"
        raise InputError(f"the model cannot take a batch of {given}: {error}") from error
    if not isinstance(logits, Tensor) or logits.dim() != 2 or logits.shape[1] < classes:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"the model must return logits [batch, {classes} classes], not {found}")
