"""Recognising how each torch call of a forward pass uses a parameter, and tapping it.

Calls are watched, not modules. So a subclass, a functional call or a padding mode needs no case of
its own, and there are no hooks to leave behind.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from clkernels import torch_private
from clkernels.curvature.per_sample.attention import attention_in_parts
from clkernels.curvature.per_sample.taps import Use, sources_of, tap

_AFFINE = ("weight", "bias")
_CONV = "conv", ("input", *_AFFINE, "stride", "padding", "dilation", "groups")
_STATISTICS = ("input", "running_mean", "running_var", *_AFFINE)
_SIGNATURES: dict[Any, tuple[str, tuple[str, ...]]] = {
    F.linear: ("linear", ("input", *_AFFINE)),
    F.conv1d: _CONV,
    F.conv2d: _CONV,
    F.conv3d: _CONV,
    F.embedding: (
        "embedding",
        ("input", "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"),
    ),
    F.batch_norm: ("batch_norm", (*_STATISTICS, "training", "momentum", "eps")),
    F.instance_norm: ("instance_norm", (*_STATISTICS, "use_input_stats", "momentum", "eps")),
    F.group_norm: ("group_norm", ("input", "num_groups", *_AFFINE, "eps")),
    F.layer_norm: ("layer_norm", ("input", "normalized_shape", *_AFFINE, "eps")),
    F.rms_norm: ("rms_norm", ("input", "normalized_shape", "weight", "eps")),
}
# With any of these options, a call does not treat each row alone.
_ACROSS_ROWS = ("training", "max_norm", "scale_grad_by_freq")


def _calls(names: str) -> set[Any]:
    owners = itertools.product((torch, Tensor), names.split())
    return {getattr(owner, name) for owner, name in owners if hasattr(owner, name)}


_ELEMENTWISE = _calls("add mul sub div where masked_fill __rmul__ __radd__")
_IN_PLACE = _calls("add_ mul_ sub_ div_")
_COPYING = _calls("expand expand_as repeat")
_RESHAPING = _calls("view reshape flatten")
_PRODUCTS = _calls("matmul mm __matmul__")
_ADDMM = _calls("addmm")
# After one of these, the data may decide which rows a layer gets.
_ROUTING = _calls("nonzero argwhere masked_select topk sort argsort bincount unique tolist")
_TRANSPOSES = ("TBackward0", "TransposeBackward0", "PermuteBackward0")
# A tensor whose graph is larger is not taken for one that all samples share.
_LARGEST_SHARED_GRAPH = 64


class Tapping(TorchFunctionMode):
    """Taps each known use of the watched parameters during one forward pass.

    Args:
        in_order: the parameters whose calls are known to have the samples in their first dimension.
        shared_lookups: embeddings whose indices do not depend on the batch, such as positions.
    """

    def __init__(
        self,
        watched: Mapping[str, Tensor],
        batch_size: int,
        in_order: Collection[str],
        shared_lookups: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.watched, self.batch_size = watched, batch_size
        self.names = {id(param): name for name, param in watched.items()}
        self.in_order, self.shared_lookups = in_order, shared_lookups
        self.lookups: dict[bool, set[str]] = {True: set(), False: set()}
        """The embeddings that were looked up, by whether the call was tapped."""
        self._routed = False
        self._folded: Tensor | None = None
        self._outer_hooks = torch_private.saved_tensor_hooks()

    def __exit__(self, *exception: Any) -> None:
        self._folded = None
        super().__exit__(*exception)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._routed = self._routed or _routes(func, args)
        if not torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        if torch_private.saved_tensor_hooks() == self._outer_hooks:
            return self._call(func, args, kwargs or {})
        # An activation checkpoint would compute its part again without the taps, so it is told of
        # no tensor, and never has to.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _SIGNATURES:
            kind, parameters = _SIGNATURES[func]
            return self._layer(func, kind, dict(zip(parameters, args, strict=False)) | kwargs)
        if func in _RESHAPING and args:
            return self._note_folding(args[0], func(*args, **kwargs))
        if func in _ELEMENTWISE or func in _IN_PLACE:
            args = self._operands(args, int(func in _IN_PLACE))
        elif func in _COPYING and args[0].requires_grad:
            return self._copies(args[0], func(*args, **kwargs), repeated=func is Tensor.repeat)
        elif func in _PRODUCTS and len(args) == 2 and not kwargs and self._is_weight(args[1]):
            return self._linear(args[0], args[1].T, None)
        elif func in _ADDMM and len(args) == 3 and not kwargs and self._is_weight(args[2]):
            if args[0].shape == args[2].shape[1:]:  # as in the Conv1D of transformers
                return self._linear(args[1], args[2].T, args[0])
        elif func is F.multi_head_attention_forward:
            return attention_in_parts(self._linear, *args, **kwargs)
        elif func is F.scaled_dot_product_attention and args:
            if len(args) > 3 and args[3] is not None:
                args = *args[:3], self._broadcast(args[3], args[0]), *args[4:]
            elif kwargs.get("attn_mask") is not None:
                kwargs = kwargs | {"attn_mask": self._broadcast(kwargs["attn_mask"], args[0])}
        return func(*args, **kwargs)

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._layer(F.linear, "linear", {"input": inputs, "weight": weight, "bias": bias})

    def _is_weight(self, tensor: Tensor) -> bool:
        return tensor.dim() == 2 and self._stored_as(tensor)[0] is not None

    def _stored_as(self, tensor: Tensor | None) -> tuple[str | None, bool]:
        """The watched parameter that a tensor is, and whether it is that one transposed."""
        if tensor is None or tensor.grad_fn is None or tensor.dim() != 2:
            return self.names.get(id(tensor)), False
        node: Any = tensor.grad_fn
        while node.name() in _TRANSPOSES:
            node = node.next_functions[0][0]
        if (name := self.names.get(id(getattr(node, "variable", None)))) is None:
            return None, False
        param = self.watched[name]
        return name, (tensor.shape, tensor.stride()) != (param.shape, param.stride())

    def _layer(self, func: Any, kind: str, arguments: dict[str, Any]) -> Tensor:
        source = arguments["input"]
        stored = {role: self._stored_as(arguments.get(role)) for role in _AFFINE}
        names = {role: name for role, (name, _) in stored.items() if name is not None}
        if names and not source.numel():  # an expert or a head that no sample reaches
            output = func(**arguments)
            return output if output.numel() else output.detach()
        if (
            not names
            or source.layout is not torch.strided
            or any(map(arguments.get, _ACROSS_ROWS))
            or (kind == "conv" and source.dim() != arguments["weight"].dim())
            or (kind == "linear" and arguments["weight"].dim() != 2)
            or (kind == "embedding" and not self._depends_on_batch(names["weight"], source))
            or (stored["weight"][1] and kind not in ("linear", "embedding"))
        ):
            return func(**arguments)
        arguments |= {role: arguments[role].detach() for role in names}
        output = func(**arguments)
        del arguments["input"]
        row_dims = _row_dims(kind, source, arguments)
        leading = self.batch_size if source is self._folded else source.shape[0] if row_dims else 0
        samples = self._samples(names.values(), leading)
        return tap(
            output, source, Use(kind, names, arguments, row_dims, samples, stored["weight"][1])
        )

    def _samples(self, names: Iterable[str], leading: int) -> int | None:
        known = not self._routed and all(name in self.in_order for name in names)
        regular = self.batch_size == 1 or (known and leading == self.batch_size)
        return self.batch_size if regular else None

    def _depends_on_batch(self, name: str, indices: Tensor) -> bool:
        """A wrong guess costs time only: a shared lookup is tapped where it meets the batch."""
        guess = self.batch_size == 1 or self.batch_size in indices.shape[:2]
        tapped = guess and name not in self.shared_lookups
        self.lookups[tapped].add(name)
        return tapped

    def _note_folding(self, before: Tensor, after: Tensor) -> Tensor:
        """Remembers [B, T, d] seen as [B·T, d], in which each sample has a run of rows."""
        folds = before.dim() > 2 and after.shape[1:] == before.shape[-1:]
        if folds and len(before) == self.batch_size:
            self._folded = after
        return after

    def _operands(self, args: Any, first: int) -> tuple[Any, ...]:
        """The operands of an elementwise call, with those from `first` on tapped if shared."""
        tensors = [part for part in args if isinstance(part, Tensor)]
        if len(tensors) < 2:
            return args
        largest = max(tensors, key=lambda tensor: (tensor.dim(), tensor.shape[:1]))
        return tuple(
            self._broadcast(part, largest) if place >= first and isinstance(part, Tensor) else part
            for place, part in enumerate(args)
        )

    def _copies(self, shared: Tensor, result: Tensor, *, repeated: bool) -> Tensor:
        if result.shape[:1] != (self.batch_size,) or not result.numel():
            return result
        if (copies := self._broadcast(shared, result)) is shared:
            return result
        if not repeated:
            return copies.expand(result.shape)
        return copies.repeat(*(n // m for n, m in zip(result.shape, copies.shape, strict=True)))

    def _broadcast(self, shared: Tensor, batched: Tensor) -> Tensor:
        """What all samples share, as one tapped copy for each, if parameters alone determine it."""
        padding = batched.dim() - shared.dim()
        if not shared.requires_grad or padding < 0 or not batched.dim() or not shared.numel():
            return shared
        shape = (1,) * padding + shared.shape
        if shape[0] != 1 or (shared.dtype != batched.dtype and not shared.dim()):
            return shared  # a scalar with dimensions would change the result's dtype
        name = self.names.get(id(shared))
        params = self._parameters_behind(shared)
        samples, leading = self._samples(params or (), len(batched)), batched.shape[:1]
        elsewhere = samples is None or len(batched) != self.batch_size
        if elsewhere and name and padding and self._parameters_behind(batched) is None:
            leading = batched.shape[:padding]  # any of these dimensions may hold the samples
        elif not params or len(batched) != self.batch_size:
            return shared
        copies = shared.detach().reshape(shape).expand(*leading, *shape[len(leading) :])
        if name is not None:
            return tap(
                copies, copies, Use("broadcast", {"weight": name}, {}, len(leading), samples)
            )
        options = {"shared": shared, "params": params}
        return tap(
            copies, copies, Use("broadcast", {n: n for n in params or ()}, options, 1, samples)
        )

    def _parameters_behind(self, tensor: Tensor) -> dict[str, Tensor] | None:
        """The watched parameters that a tensor is made from, or None if a tapped call made it."""
        found: list[Any] = [tensor]
        for source in sources_of(tensor):
            if isinstance(source, Use) or len(found) > _LARGEST_SHARED_GRAPH:
                return None
            found.append(source)
        return {self.names[id(leaf)]: leaf for leaf in found if id(leaf) in self.names}


def _row_dims(kind: str, source: Tensor, options: Mapping[str, Any]) -> int:
    if kind in ("layer_norm", "rms_norm"):
        return source.dim() - len(options["normalized_shape"])
    return {"linear": source.dim() - 1, "embedding": source.dim()}.get(kind, 1)


def _routes(func: Any, args: Any) -> bool:
    if func is Tensor.__getitem__:
        indices = args[1] if isinstance(args[1], tuple) else args[1:]
        return any(isinstance(part, Tensor) and part.dtype is torch.bool for part in indices)
    return func in _ROUTING or (func is torch.where and len(args) == 1)
