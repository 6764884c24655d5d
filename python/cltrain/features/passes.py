"""A run's passes without gradients: their precision, and a frozen network's stored features.

The last bits of a sample's features may depend on the batch that it passes in. A stored value must
not, or a run's result would depend on the runs before it. So all passes of a model have one size,
and the model is tried once. If a sample's place or its neighbours still matter, whole batches are
stored, and serve only a run that forms the same ones.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain.data.augment import Transform
from cltrain.data.samples import Samples
from cltrain.features import keys
from cltrain.features.store import Store
from cltrain.models.network import Network

# A pass on a CPU takes 8 images of 224 pixels a side, and more of smaller ones.
_SIDES_IN_PASS, _MOST_IMAGES, _MORE_ON_GPU, _OTHER_SAMPLES = 8 * 224, 64, 8, 256
# Samples are read and looked up in blocks of at most so many passes and bytes.
_BLOCK_PASSES, _BLOCK_BYTES = 64, 1 << 26
# What a trial can find that features depend on, besides the sample.
_NOTHING, _THREADS, _BATCH = b"nothing", b"threads", b"batch"


class Passes:
    """Makes the passes that score samples or give their features. It is `context.passes`."""

    def __init__(
        self,
        dtype: torch.dtype = torch.float32,
        tf32: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """`tf32` sets a GPU's products as the run wants them."""
        self.dtype, self._tf32 = dtype, tf32
        self.tuning: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
        """Sets the process up for a frozen network's passes."""
        self._fills, self._name = False, ""
        self._store: Store | None = None
        self._weights: dict[bytes, bytes] = {}
        """The key of a recipe, by the digest of its state."""
        self._findings: dict[bytes, bytes] = {}
        self._flops = weakref.WeakKeyDictionary[Network, int]()

    def use_store(self, store: Store | None, model_name: str) -> None:
        """For a run that learns. Without a store, its passes are still those that fill one."""
        self._fills, self._store = True, store
        self._name = f"{model_name}, {str(self.dtype).removeprefix('torch.')}"

    @contextlib.contextmanager
    def scoring(self, model: nn.Module, device: torch.device) -> Iterator[None]:
        """Surrounds a pass of a model that may still train. One with gradients stays in fp32."""
        if torch.is_grad_enabled():
            yield
        elif self.dtype is torch.float32:
            with self._tf32():
                yield
        else:
            with self._tf32(), ck.nn.frozen_passes(model, self.dtype, device):
                yield

    @torch.no_grad()
    def features(
        self, network: Network, transform: Transform, samples: Samples, batch_size: int
    ) -> Tensor:
        """The input of a frozen network's head for stored samples, from the store if it has them.

        `batch_size` serves a network that has no key in the store, and predictions.
        """
        network.model.eval()
        device, recipe = network.example.device, keys.Recipe(network, transform)

        def passed(inputs: Tensor) -> Tensor:
            return network(transform.plain(inputs)).features

        if not (recipe.has_key and len(samples) and network.logits_follow_features()):
            with self.scoring(nn.Identity(), device):
                return torch.cat([passed(batch[0]) for batch in samples.batches(batch_size)])
        size = _pass_size(network.example)
        with (
            self._tf32(),
            # A run's FLOPs must not depend on what the store held, nor on filled-up batches.
            ck.analysis.FlopCounter.paused(
                lambda: len(samples) * self.flops_of_a_sample(network, transform)
            ),
            contextlib.ExitStack() as stack,
        ):
            model = b"" if self._store is None else self._key(recipe, device, size)
            stack.enter_context(self.tuning())
            stack.enter_context(ck.nn.frozen_passes(network.model, self.dtype, device))
            if not self._fills:
                batches = samples.batches(min(size, batch_size))
                return torch.cat([passed(batch[0]) for batch in batches])
            even = _EvenPasses(passed, size, pads=network.example.dim() == 4)
            count = _BLOCK_BYTES * len(samples) // (size * max(1, samples.nbytes))
            blocks = (b[0] for b in samples.batches(size * max(1, min(_BLOCK_PASSES, count))))
            if self._store is None:
                return torch.cat([even(batch) for block in blocks for batch in block.split(size)])
            parts = [self._stored(self._store, model, even, block) for block in blocks]
        return torch.cat(parts).to(device)

    def flops_of_a_sample(self, network: Network, transform: Transform) -> int:
        """Those of the plain backbone. The store remembers them, so a later run makes none."""

        def counted(_keys: object = None) -> list[bytes]:
            with ck.analysis.FlopCounter() as counter:
                network.example_features()
            head = 2 * network.linear_head().weight.numel()  # Its size is the run's own.
            return [b"%d" % (counter.total // len(network.example) - head)]

        if network not in self._flops:
            recipe, example = keys.Recipe(network, transform), network.example
            if self._store is None or not recipe.has_key:
                (flops,) = counted()
            else:
                model, key = (
                    self._key(recipe, example.device, _pass_size(example)),
                    keys.digest(b"flops"),
                )
                flops = self._store.filled(model, [key], counted, 1)[key]
            self._flops[network] = int(flops)
        return self._flops[network]

    def _key(self, recipe: keys.Recipe, device: torch.device, size: int) -> bytes:
        if (state := keys.digest(recipe.state().encode())) not in self._weights:
            self._weights[state] = recipe.key()
        with self._tf32():
            machine = keys.of_machine(device, self.dtype)
        return keys.digest(self._weights[state], machine, b"%d" % size)

    def _stored(self, store: Store, model: bytes, even: "_EvenPasses", block: Tensor) -> Tensor:
        """The features of a block of samples, on the CPU."""
        store.note_use(model, self._name)
        own, threads = keys.of_samples(block), b"%d threads" % torch.get_num_threads()
        depends_on = self._finding(store, model, keys.digest(threads), even, block)
        together = even.size if depends_on == _BATCH else 1
        scope = depends_on if depends_on == _NOTHING else depends_on + threads
        starts = range(0, len(block), together)
        wanted = [keys.digest(scope, *own[start : start + together]) for start in starts]
        start_of = dict(zip(wanted, starts, strict=True))

        def compute(missing: list[bytes]) -> list[bytes]:
            inputs = torch.cat([block[start_of[key] : start_of[key] + together] for key in missing])
            return [_encoded(part) for part in even(inputs).cpu().split(together)]

        found = store.filled(model, wanted, compute, even.size // together)
        rows = np.concatenate(
            [np.frombuffer(found[k], found[k][:1].decode(), -1, 1) for k in wanted]
        )
        return torch.from_numpy(rows).view(len(block), -1)

    def _finding(
        self, store: Store, model: bytes, key: bytes, even: "_EvenPasses", block: Tensor
    ) -> bytes:
        """What the model's features depend on. The store remembers it, under `key`."""
        if block.is_cuda and not torch.are_deterministic_algorithms_enabled():
            return _NOTHING  # Any two such runs differ by rounding.
        if model + key not in self._findings:
            if len(block) == 1 and not store.get(model, [key]):
                return _BATCH  # One sample can show nothing.
            found = store.filled(model, [key], lambda _: [even.trial(block)], 1)
            self._findings[model + key] = found[key]
        return self._findings[model + key]


class _EvenPasses:
    """Passes of one size. Token ids are not filled up, since a model cuts them to their lengths."""

    def __init__(self, passed: Callable[[Tensor], Tensor], size: int, *, pads: bool) -> None:
        self.passed, self.size, self.pads = passed, size, pads

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = torch.arange(self.size if self.pads else len(inputs), device=inputs.device)
        return self.passed(inputs[rows % len(inputs)])[: len(inputs)].clone()

    def trial(self, block: Tensor) -> bytes:
        """Passes some samples in other places, without their neighbours, and on one thread."""
        some = block[: self.size]
        features, threads = self(some), torch.get_num_threads()
        rows = torch.arange(len(some), device=some.device)
        others = rows.roll(1), rows[len(rows) // 2 :], rows[:1]
        if not all(torch.equal(features[picked], self(some[picked])) for picked in others):
            return _BATCH
        if threads == 1 or some.is_cuda:
            return _NOTHING
        torch.set_num_threads(1)
        try:
            return _NOTHING if torch.equal(features, self(some)) else _THREADS
        finally:
            torch.set_num_threads(threads)


def _pass_size(inputs: Tensor) -> int:
    """It follows from the form of the model's inputs alone, so no option changes a stored bit."""
    if inputs.dim() != 4:
        return _OTHER_SAMPLES
    images = min(_MOST_IMAGES, math.ceil(_SIDES_IN_PASS / max(inputs.shape[2:])))
    return images * _MORE_ON_GPU if inputs.is_cuda else images


def _encoded(features: Tensor) -> bytes:
    """NumPy's letter for their type, and then the numbers."""
    array = features.numpy()
    return array.dtype.char.encode() + array.tobytes()
