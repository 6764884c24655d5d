"""A model with its method and optimizer: all of a run that needs no data set."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cltrain import models
from cltrain.data.memory_limits import needing_memory, raise_if_exhausted
from cltrain.distributed import Ranks
from cltrain.errors import InputError
from cltrain.methods.shared.frozen import FrozenFeatures
from cltrain.models import text_tower, vision_language
from cltrain.models.network import Network
from cltrain.models.text_tower import TextTower
from cltrain.options.settings import Settings
from cltrain.strategy.base import StrategyContext
from cltrain.strategy.memory import Memory
from cltrain.training import devices, lifecycle, optimizers
from cltrain.training.frozen import Encoder
from cltrain.training.stepper import RefreshStepper, Stepper


class Plan(NamedTuple):
    """The tasks that a learner is built for."""

    sizes: tuple[int, ...]
    """The new classes of each task that has any."""
    tasks: int


class Seeds(NamedTuple):
    """A seed for each purpose, so that an option such as refresh changes no other draw."""

    order: int
    crops: int
    replay: int
    noise: int
    method: int
    analysis: int

    @classmethod
    def of(cls, seed: int) -> "Seeds":
        return cls(*np.random.SeedSequence(seed).generate_state(len(cls._fields)).tolist())


class Learner:
    """Holds the model and the method. `load` restores it without any data."""

    def __init__(
        self,
        settings: Settings,
        some: Tensor,
        plan: Plan,
        model: nn.Module | None,
        ranks: Ranks,
        *,
        pretrained: bool = True,
        texts: TextTower | None = None,
        names: Sequence[str] = (),
    ) -> None:
        """`some` are stored samples of the first task, and `names` are those of its classes."""
        config, seeds = settings.config, Seeds.of(settings.config.seed)
        self.plans, self.example = [plan], some[:0].clone()
        if config.channels_last is None:
            last = model is None and config.model in models.CONVOLUTIONAL and some.dim() == 4
            config = dataclasses.replace(config, channels_last=last)
        from_texts = texts is not None and settings.strategy.starts_from_texts
        outputs = plan.sizes[0] if settings.strategy.grows_head or from_texts else sum(plan.sizes)
        with needing_memory("the model", "Lower --image-size, or the sizes among its options"):
            network, transform = models.prepare(
                config,
                model,
                some,
                outputs,
                seeds.crops,
                pretrained,
                own_head=settings.strategy.own_head,
                described=settings.described,
            )
            self.passes = devices.passes_for(config, some.device)
            if texts is not None and from_texts:
                texts.start_rows(network.linear_head(), 0, names)
            self.encoder, seen_by_method = None, (network, transform)
            if config.freeze and not transform.augments and network.trains_head_only():
                encoder = Encoder(network, transform, self.passes)
                self.encoder = None if settings.strategy.own_head else encoder
            if self.encoder is not None:
                seen_by_method = self.encoder.head_alone(config, seeds.crops)
            context = StrategyContext(
                *seen_by_method,
                Memory(
                    config.buffer_size,
                    config.replay_size or config.batch_size,
                    seeds.replay,
                    ranks,
                    config.buffer_per_class,
                ),
                torch.Generator().manual_seed(seeds.method),
                *plan,
                config.heads == "per-task",
                ranks,
                settings.terms,
                passes=self.passes,
                texts=texts,
                text_head=network.head if from_texts else None,
            )
            backbone = _backbone(context.network, config.backbone_lr)
            objective = lifecycle.build(settings, context)
        self.strategy = objective.strategy
        fusable = optimizers.can_fuse(self.strategy, settings)
        if config.fused and not fusable:
            raise InputError("--fused needs --optimizer sgd or adam, and dense, real gradients")
        config = dataclasses.replace(
            config,
            device=str(some.device),
            image_size=transform.size,
            augment=transform.augments,
            flip=config.flip if transform.augments else None,
            standardize=transform.standardizes,
            fused=fusable and some.is_cuda if config.fused is None else config.fused,
        )
        self.settings = dataclasses.replace(settings, config=config)
        """The settings, with the options that the data and the device decide filled in."""
        if settings.refresh is None:
            self.stepper = Stepper(objective, self.settings, backbone, seeds.noise)
        else:
            self.stepper = RefreshStepper(objective, self.settings, backbone, seeds.noise)
            self.settings = dataclasses.replace(self.settings, refresh=self.stepper.options)

    @property
    def model(self) -> nn.Module:
        """The whole network, also where the method sees only its head."""
        return self.strategy.model if self.encoder is None else self.encoder.network.model

    def extend(self, plan: Plan) -> None:
        """Makes room for tasks past those that it was built for. `plan` has them all."""
        self.plans.append(plan)
        lifecycle.extend_tasks(self.strategy, *plan, self.stepper.optimizer)

    def start_over(self, plan: Plan) -> None:
        """Has a method on frozen features forget its classes, and makes room for `plan`."""
        assert isinstance(self.strategy, FrozenFeatures)
        self.strategy.forget()
        self.strategy.context.past_classes = 0
        self.extend(plan)

    def state_dict(self) -> dict[str, Any]:
        built_from: dict[str, Any] = {
            "plans": list(map(tuple, self.plans)),
            "example": self.example,
        }
        if self.encoder is not None:
            built_from["encoder"] = self.encoder.state_dict()
        if (texts := self.strategy.context.texts) is not None:
            built_from["texts"] = texts.state_dict()
        return built_from | {"descent": self.stepper.state_dict()}

    @classmethod
    def restore(
        cls, settings: Settings, state: dict[str, Any], model: nn.Module | None, ranks: Ranks
    ) -> "Learner":
        """Builds the learner of a checkpoint, on the device of the state's tensors."""
        first, *later = (Plan(*plan) for plan in state["plans"])
        blank = state["example"].new_zeros(2, *state["example"].shape[1:])
        texts = TextTower(**state["texts"]) if "texts" in state else None
        learner = cls(settings, blank, first, model, ranks, pretrained=False, texts=texts)
        for plan in later:
            learner.extend(plan)
        if texts is not None:
            _, classes = state["descent"]["strategy"]["classes"]
            lifecycle.grow_from_texts(learner.strategy, classes, [], learner.stepper.optimizer)
        try:
            if learner.encoder is not None:
                learner.encoder.load_state_dict(state["encoder"])
            learner.stepper.load_state_dict(state["descent"])
        except (RuntimeError, ValueError) as error:
            raise_if_exhausted(error, "the checkpoint", "Load it on another --device")
            cause = " ".join(str(error).split())[:400]
            raise InputError(f"the checkpoint does not fit this model: {cause}") from error
        return learner


def texts_for(settings: Settings, names: Sequence[str], device: torch.device) -> TextTower | None:
    """The text tower for a new run with these classes, if it can use one."""
    config, described, method = settings.config, settings.described, settings.strategy
    has_one = vision_language.has_two_towers(described) and config.weights != "random"
    if method.needs_text_tower and not has_one:
        raise InputError(
            f"{config.method} needs a pretrained SigLIP or CLIP in transformers' layout as its "
            "--model, such as google/siglip-base-patch16-224"
        )
    if method.needs_text_tower:
        text_tower.check_names(names, config.method)
    if described is None or not has_one or method.own_head or not text_tower.are_words(names):
        return None
    template = getattr(settings.method, "template", text_tower.TEMPLATE)
    return vision_language.read_text_tower(config, described, template, device)


def _backbone(network: Network, backbone_lr: float | None) -> list[Tensor]:
    """The weights that take --backbone-lr."""
    if backbone_lr is None:
        return []
    if network.head is None:
        raise InputError(
            "--backbone-lr needs a model that ends in an nn.Linear: give it the value of --lr"
        )
    return network.backbone_parameters()
