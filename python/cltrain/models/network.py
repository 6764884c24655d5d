"""Reading the features of any classifier beside its logits."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from clkernels import torch_private
from cltrain.errors import InputError

Weights = dict[str, Tensor]
Pair = tuple[Tensor, Tensor]
# In place of the features, where a step does not read them or the model has none.
_UNREAD = torch.empty(0)
_BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
_OF_PLAIN_VIT = frozenset(
    "VisionTransformer PatchEmbed Block Attention Mlp LayerScale DropPath Sequential Identity "  # noqa: SIM905
    "Conv2d Linear LayerNorm GELU Dropout".split()
)
_CHANGING_OUTPUTS = "_forward_hooks", "_forward_pre_hooks", "forward", "forward_head"
_NEEDS_HEAD = (
    "this method reads features, so the model must end in an nn.Linear from [batch, features] to "
    "the logits"
)


class _Pair(NamedTuple):
    logits: Tensor
    features: Tensor


class Outputs(_Pair):
    """What the model makes of a batch.

    Attributes:
        logits: [batch, outputs].
        features: [batch, width], the input of the model's last `nn.Linear`.
    """

    __slots__ = ()

    @property
    def features(self) -> Tensor:
        if self[1] is _UNREAD:
            raise InputError(_NEEDS_HEAD)
        return self[1]

    def split(self, sizes: int | list[int]) -> list["Outputs"]:
        """The outputs of consecutive parts of the batch."""
        logits, features = self[0].split(sizes), self[1]
        parts = [_UNREAD] * len(logits) if features is _UNREAD else features.split(sizes)
        return list(map(Outputs, logits, parts))

    def widened(self) -> "Outputs":
        """The outputs in at least fp32."""
        return Outputs(*map(_widened, self))

    @staticmethod
    def joined(parts: list["Outputs"]) -> "Outputs":
        """The outputs of several batches as one."""
        if not parts[1:]:
            return parts[0]
        logits, features = zip(*parts, strict=True)
        return Outputs(
            torch.cat(logits), _UNREAD if features[0] is _UNREAD else torch.cat(features)
        )


class _Switch:
    """Is on within a `with` block. Entering it costs a tenth of what a generator's context does."""

    on = False

    def __enter__(self) -> None:
        self.on = True

    def __exit__(self, *_: object) -> None:
        self.on = False


class Network:
    """A model whose features are the input of its last linear layer, the head."""

    def __init__(
        self, model: nn.Module, example: Tensor, dtype: torch.dtype = torch.float32
    ) -> None:
        self.model = ck.nn.accelerate(model)
        self.example = example
        self.dtype = dtype
        """The precision of the passes within a step."""
        self.in_step = _Switch()
        """Within `with network.in_step`, passes are those of training: autocast, maybe compiled."""
        self.keeps_eval_mode = False
        """Whether it trains in eval mode, so that a frozen backbone's statistics stay."""
        self.uses_compiled = False
        self._compiled: Callable[..., Pair] | None = None
        self._casts: ck.nn.FrozenCasts | None = None
        self.reads_features = False
        """Whether a step's passes read the features, which costs a hook."""
        called: list[tuple[nn.Module, Tensor]] = []
        kinds = (
            module
            for module in model.modules()
            if isinstance(module, nn.Linear | nn.ReLU | _BATCH_NORMS)
        )
        trial = trial_batch(model, example)
        with torch.no_grad(), _watching(kinds, called):
            logits = logits_in(model.eval()(trial))
        self._relu = next((m for m, _ in reversed(called) if isinstance(m, nn.ReLU)), None)
        # These get one value for each channel from a sample, so one sample gives no variance.
        self._pointwise_norms = [
            module
            for module, inputs in called
            if isinstance(module, _BATCH_NORMS) and inputs.shape[2:].numel() == 1
        ]
        self.head: nn.Linear | None = None
        for module, inputs in called:
            if isinstance(module, nn.Linear):
                fits = (*inputs.shape[:-1], module.out_features) == logits.shape
                self.head = module if fits else None
                last = inputs
        self._tapped: nn.Module | None = self.head
        with torch.no_grad():
            self.ends_in_head = (
                self.head is not None
                and last.dtype == self.head.weight.dtype == logits.dtype
                and torch.equal(F.linear(last, self.head.weight, self.head.bias), logits)
            )
            """Whether the logits are just the head's outputs."""

    def __call__(
        self, inputs: Tensor, *more: Tensor | None, weights: Weights | None = None
    ) -> Outputs:
        """The outputs, in fp32. `weights` stand in for the model's own.

        Outside a step the pass is in the caller's precision, and a model without a head has
        features of width 0.
        """
        if not self.in_step.on:
            outputs = Outputs(*self._with_features(inputs, more, weights))
            is_rounded = outputs.logits.element_size() == 2 and not torch.is_grad_enabled()
            if is_rounded and weights is None and self.logits_follow_features():
                # In 16 bits, the best classes would often tie.
                with torch.autocast(inputs.device.type, enabled=False):
                    features = outputs.features.to(self.linear_head().weight.dtype)
                    outputs = self.from_features(features)
            return outputs.widened()
        norms = self._pointwise_norms
        if norms and inputs.shape[0] == 1 and (training := [n.eval() for n in norms if n.training]):
            try:  # A lone sample is normalised by the running statistics.
                return self(inputs, *more, weights=weights)
            finally:
                for norm in training:
                    norm.train()
        reads = self.reads_features and self.head is not None
        run: Callable[..., Pair] = self._with_features if reads else self._bare
        if self.uses_compiled and self._compiled is not None:
            run = self._compiled
        if self.dtype is torch.float32:
            logits, features = run(inputs, more, weights)
            return Outputs(_widened(logits), _widened(features))
        with self.autocast():
            logits, features = run(inputs, more, weights)
        return Outputs(logits.float(), features.float() if reads else _UNREAD)

    def from_features(self, features: Tensor) -> Outputs:
        """The outputs of samples whose features are known."""
        assert self.head is not None
        return Outputs(self.head(features), features)

    def logits_follow_features(self) -> bool:
        """Whether `from_features` gives the model's own logits."""
        return self.ends_in_head and self._tapped is self.head

    def trains_head_only(self) -> bool:
        """Whether the logits follow from the features, and no parameter before those is trained."""
        if self.head is None or not self.logits_follow_features():
            return False
        in_head = set(self.head.parameters())
        return not any(p.requires_grad for p in self.model.parameters() if p not in in_head)

    def backbone_parameters(self) -> list[Tensor]:
        """All of the model's parameters but the head's."""
        in_head = set(self.linear_head().parameters())
        return [param for param in self.model.parameters() if param not in in_head]

    def linear_head(self) -> nn.Linear:
        """The head. A model that has none is refused."""
        if self.head is None:
            raise InputError(_NEEDS_HEAD)
        return self.head

    @torch.no_grad()
    def example_features(self) -> Tensor:
        """The features of the example, in eval mode."""
        self.model.eval()
        return self(self.example).features

    @torch.no_grad()
    def _trial_logits(self) -> Tensor:
        return logits_in(self.model.eval()(trial_batch(self.model, self.example)))

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """The precision of a step."""
        if self.dtype is torch.float32:
            yield
            return
        autocast = torch.autocast(self.example.device.type, self.dtype, cache_enabled=False)
        with autocast, self._casts or contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def casting_once(self, enabled: bool) -> Iterator[None]:
        """Within the block, steps in 16 bits share one cast of the frozen weights."""
        if enabled and self.dtype is not torch.float32:
            casts = ck.nn.FrozenCasts(self.model, self.dtype)
            self._casts = casts if casts.casts else None
        try:
            yield
        finally:
            self._casts = None

    @contextlib.contextmanager
    def compiling(self, enabled: bool) -> Iterator[None]:
        """Within the block, a step's passes are compiled whenever `uses_compiled` is set."""
        if not enabled:
            yield
            return
        # One hook stays for the whole block, because the compiler cannot trace adding one.
        called, reads = _Last(), self._tapped is not None

        def run(inputs: Tensor, more: tuple[Tensor, ...], weights: Weights | None) -> Pair:
            logits = self._bare(inputs, more, weights)[0]
            return logits, _pooled(called.take()) if reads else _UNREAD

        tapped = [] if self._tapped is None else [self._tapped]
        # Each shape gets kernels of its own, so that they do not depend on where a run resumed.
        self._compiled = torch.compile(run, dynamic=False)
        try:
            with _watching(tapped, called), torch_private.recompile_limit(256):
                yield
        finally:
            self._compiled, self.uses_compiled = None, False

    def _bare(self, inputs: Tensor, more: tuple[Any, ...], weights: Weights | None) -> Pair:
        if weights is None:
            return logits_in(self.model(inputs, *more)), _UNREAD
        return logits_in(torch.func.functional_call(self.model, weights, (inputs, *more))), _UNREAD

    def _with_features(
        self, inputs: Tensor, more: tuple[Any, ...], weights: Weights | None
    ) -> Pair:
        called: list[tuple[nn.Module, Tensor]] = []
        with _watching([] if self._tapped is None else [self._tapped], called):
            logits = self._bare(inputs, more, weights)[0]
        return logits, _pooled(called[-1][1]) if called else logits[:, :0]

    def feature_width(self) -> int:
        """The width of the features. A model that has none is refused."""
        return self.linear_head().in_features

    def read_features_before_relu(self) -> None:
        """From now on the features are what enters the last ReLU, and not the head."""
        self._tapped, width = self._relu, self.feature_width()
        if self.example_features().shape[1] != width:
            raise InputError(
                "features before the ReLU need a last nn.ReLU module whose channels are the "
                f"head's {width} inputs: use features head-input"
            )

    def check_can_grow(self, classes: int) -> None:
        """Refuses a model whose head could not get so many outputs. It tries on a copy."""
        if self.head is None or self.head.out_features >= classes:
            return
        twin = self.frozen_copy()
        try:
            ck.nn.grow_linear(cast(nn.Linear, twin.head), classes)
            twin._trial_logits()
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"the model's head cannot grow ({error}): give it all {classes} outputs"
            ) from error

    @torch.no_grad()
    def grow(self, classes: int, optimizer: torch.optim.Optimizer) -> int:
        """Gives the model at least so many outputs, and returns how many it has."""
        if (outputs := self._trial_logits().shape[1]) >= classes:
            return outputs
        if self.head is None:
            raise InputError(
                f"the model has {outputs} outputs for {classes} classes, and does not end in an "
                "nn.Linear that could grow"
            )
        self.check_can_grow(classes)
        ck.nn.grow_linear(self.head, classes, optimizer)
        return classes

    @torch.no_grad()
    def load(self, state: Weights, *, strict: bool = True) -> None:
        """Takes a state dict whose head has grown more than its own, or less.

        Unless `strict`, it takes only the tensors that the model has room for.
        """
        for name, param in self.model.named_parameters():
            in_head = self.head is not None and any(param is p for p in self.head.parameters())
            if in_head and (stored := state.get(name, param)).shape[:1] != param.shape[:1]:
                param.grad = None
                param.set_(param.new_empty(len(stored), *param.shape[1:]))  # type: ignore[call-overload]
                cast(nn.Linear, self.head).out_features = len(stored)
        try:
            self.model.load_state_dict(state)
        except RuntimeError:  # torch raises only after it has loaded all that fits.
            if strict:
                raise

    def frozen_copy(self, memo: dict[int, Any] | None = None) -> "Network":
        """A copy in eval mode, whose parameters get no gradient. `memo` is `copy.deepcopy`'s."""
        self._trial_logits()  # An activation that the model keeps has no graph after this.
        twin = copy.deepcopy(self, memo)
        ck.nn.accelerate(twin.model.requires_grad_(False))
        return twin


def trial_batch(model: nn.Module, example: Tensor) -> Tensor:
    """The batch that shows a model's layers and shapes. A plain ViT shows them for no samples.

    A run whose features are all stored then computes nothing in it.
    """
    names = {
        kind.__name__ if kind.__module__.startswith(("timm.", "torch.")) else ""
        for kind in map(type, model.modules())
    }
    if type(model).__name__ != "VisionTransformer" or not names <= _OF_PLAIN_VIT:
        return example
    # Only real outputs show what such a change does to the logits.
    changes = (vars(m).get(name) for m in model.modules() for name in _CHANGING_OUTPUTS)
    is_plain = type(model.head) is nn.Linear and not (model.dynamic_img_size or any(changes))
    return example[:0] if is_plain else example


def logits_in(output: Any) -> Any:
    """The logits of a model that returns more, as Inception and transformers' models do."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    first = output[0] if isinstance(output, tuple | list) and output else output
    return getattr(output, "logits", first)


def _widened(values: Tensor) -> Tensor:
    """A model that runs under an autocast of its own returns 16-bit numbers."""
    return values.float() if values.element_size() == 2 else values


def _pooled(features: Tensor) -> Tensor:
    return features if features.dim() == 2 else features.flatten(2).mean(2)


class _Last:
    """Holds the last call's input. The compiler would guard on the length of a list of calls."""

    inputs: Any = None

    def append(self, call: tuple[nn.Module, Tensor]) -> None:
        self.inputs = call[1]

    def take(self) -> Tensor:
        inputs, self.inputs = self.inputs, None
        return inputs


@contextlib.contextmanager
def _watching(
    modules: Iterable[nn.Module], called: list[tuple[nn.Module, Tensor]] | _Last
) -> Iterator[None]:
    """Notes each call and its input. No hook stays, so the user's model can still be pickled."""

    def note(module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs = (*args, *kwargs.values())[0]
        called.append((module, inputs.clone() if getattr(module, "inplace", False) else inputs))

    hooks = [module.register_forward_pre_hook(note, with_kwargs=True) for module in modules]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
