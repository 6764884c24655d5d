"""The forms that a batch and a model's output may take."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clkernels.curvature.packing import IGNORED, unpacked

Batches = Iterable[Any]
Forward = Callable[[nn.Module, Any], tuple[Tensor, Tensor | None]]
"""Gets the model and a batch, and returns the logits and the labels."""

_USE_FORWARD = "or pass forward=, a function of (model, batch) that returns (logits, labels)"


class Batch(NamedTuple):
    """One batch on the model's device."""

    content: Any
    """(inputs, labels), or with a `forward` function, the batch as it was given."""
    size: int | None
    """None where only the logits can tell."""

    def select(self, rows: Sequence[int] | Tensor) -> "Batch":
        """Those samples. A tensor whose first dimension is not the batch's is left whole."""

        def pick(part: Any) -> Any:
            if not isinstance(part, Tensor) or part.shape[:1] != (self.size,):
                return part
            if isinstance(rows, Tensor):
                return part[rows.to(part.device)]
            return torch.cat([part[row : row + 1] for row in rows])

        return Batch(map_parts(pick, self.content), len(rows))


def map_parts(function: Callable[[Any], Any], batch: Any) -> Any:
    """Nested mappings, lists and tuples, with the function applied to all else that they hold."""
    if isinstance(batch, Mapping):
        mapped = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, part in batch.items():
            mapped[key] = map_parts(function, part)
        return mapped
    if type(batch) in (list, tuple):
        return type(batch)(map_parts(function, part) for part in batch)
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(map_parts(function, part) for part in batch))
    return function(batch)


def tensors_of(batch: Any) -> list[Tensor]:
    parts: list[Any] = []
    map_parts(lambda part: parts.append(part) or part, batch)  # type: ignore[func-returns-value]
    return [part for part in parts if isinstance(part, Tensor)]


def cloned(batch: Any) -> Any:
    """A model may change its inputs in place."""
    return map_parts(lambda part: part.clone() if isinstance(part, Tensor) else part, batch)


def read_batches(
    batches: Batches, device: torch.device, forward: Forward | None = None
) -> Iterator[Batch]:
    """Those that are not empty, on the device."""
    if isinstance(batches, Mapping):
        raise TypeError("batches must yield batches: put a single one in a list")
    for given in batches:
        batch = as_batch(given, forward)
        if batch.size != 0:
            moved = map_parts(lambda p: p.to(device) if hasattr(p, "to") else p, batch.content)
            yield Batch(moved, batch.size)


def as_batch(batch: Any, forward: Forward | None) -> Batch:
    batch = unpacked(batch)
    if forward is not None:
        sizes = {len(part) for part in tensors_of(batch) if part.dim()}
        return Batch(batch, sizes.pop() if len(sizes) == 1 else None)
    if isinstance(batch, Mapping):
        if "labels" not in batch:
            raise ValueError(
                f"a batch that is a mapping needs the key 'labels', but has {', '.join(batch)}: "
                f"add it, {_USE_FORWARD}"
            )
        batch = {key: part for key, part in batch.items() if key != "labels"}, batch["labels"]
    if isinstance(batch, Sequence) and len(batch) >= 2:
        inputs, labels = batch[:2]
        leading = [inputs] if isinstance(inputs, Tensor) else tensors_of([labels, inputs])
        if (labels is None or isinstance(labels, Tensor)) and leading and leading[0].dim():
            return Batch((inputs, labels), len(leading[0]))
    raise TypeError(
        "batches must yield pairs (inputs, labels) of tensors, or mappings with the key 'labels'; "
        f"change them, {_USE_FORWARD}"
    )


class Outputs(NamedTuple):
    logits: Tensor
    labels: Tensor | None
    of_language_model: bool = False
    """Whether the output's class says that each position predicts the next token."""


def outputs_of(model: nn.Module, batch: Batch, forward: Forward | None) -> Outputs:
    """Runs the model, and checks that the logits have a row for each sample."""
    if forward is None:
        inputs, labels = batch.content
        output = call(model, cloned(inputs), labels)
        outputs = Outputs(_logits_in(output), labels, "CausalLM" in type(output).__name__)
    else:
        pair = forward(model, cloned(batch.content))
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and torch.is_tensor(pair[0])):
            raise TypeError("forward must return the pair (logits, labels)")
        outputs = Outputs(pair[0], None if pair[1] is None else pair[1].to(pair[0].device))
    shape = tuple(outputs.logits.shape)
    if not shape or batch.size not in (None, shape[0]):
        raise ValueError(
            f"the model must return logits [{batch.size}, ...] with a row for each sample, not "
            f"{shape}: change it, {_USE_FORWARD}"
        )
    return outputs._replace(labels=_after_virtual_tokens(model, outputs.logits, outputs.labels))


def _after_virtual_tokens(model: nn.Module, logits: Tensor, labels: Tensor | None) -> Tensor | None:
    """Under peft's prompt tuning and p-tuning the logits start with those of the prompt."""
    if labels is None or logits.dim() != 3 or labels.dim() != 2:
        return labels
    if (extra := logits.shape[1] - labels.shape[1]) > 0:
        configs = (getattr(module, "active_peft_config", None) for module in model.modules())
        if any(getattr(config, "num_virtual_tokens", 0) == extra for config in configs):
            return F.pad(labels, (extra, 0), value=IGNORED)
    return labels


def call(model: nn.Module, inputs: Any, labels: Tensor | None) -> Any:
    if isinstance(inputs, tuple | list):
        return model(*inputs)
    if not isinstance(inputs, Mapping):
        return model(inputs)
    if labels is not None and not {"decoder_input_ids", "decoder_inputs_embeds"} & inputs.keys():
        # An encoder-decoder model of transformers makes its decoder's inputs from the labels.
        inner = model
        while isinstance(getattr(inner, "module", None), nn.Module):
            inner = inner.module  # type: ignore[assignment]
        if getattr(getattr(inner, "config", None), "is_encoder_decoder", False):
            return model(**inputs, labels=labels)
    return model(**inputs)


def _logits_in(output: Any) -> Tensor:
    logits = getattr(output, "logits", output)
    if isinstance(logits, Mapping):
        logits = logits.get("logits")
    elif isinstance(logits, tuple | list) and logits:
        logits = logits[0]
    if not isinstance(logits, Tensor):
        raise ValueError(
            "the model must return logits, an object with .logits, or a tuple that starts with "
            f"them, not {type(output).__name__}: change it, {_USE_FORWARD}"
        )
    return logits
