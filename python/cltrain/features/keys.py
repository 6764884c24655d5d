"""The keys of the store: digests of all that decides the bits of a sample's features.

A model's code cannot be read from the model. So only a model that is made of known packages has a
key, which holds the versions of those packages.
"""

import enum
import functools
import hashlib
import platform
import re
import sys
import types
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from clkernels import torch_private
from cltrain.data.augment import Transform
from cltrain.models.network import Network

_PUBLISHERS = {"timm", "torchvision", "transformers"}
_OURS = {"clkernels", "cltrain"}
_KNOWN = _PUBLISHERS | _OURS | {"torch", "peft", "builtins", "collections", "_operator"}
# Besides the model's own classes, these make a pass. They may change without a new version.
_PASSING = "clkernels.nn.inference", "clkernels.nn.prefix", "cltrain.data.augment"
_PLAIN = str, bytes, int, float, enum.Enum, torch.dtype, torch.memory_format
_CODE = type, types.FunctionType, types.BuiltinFunctionType, types.MethodType
# The attributes of a module or a transform that no features depend on.
_OF_MODULE = {"training", "num_classes", "default_cfg", "pretrained_cfg", "_compiled_call_impl"}
_OF_TRANSFORM = {"augments", "generator", "_rng", "_policy", "_flips", "_margin", "_dtype"}
_OF_TRANSFORM |= {"_chose_scaling"}


def digest(*parts: Any) -> bytes:
    """Of bytes and contiguous arrays."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.digest()[:16]


def of_samples(inputs: Tensor) -> list[bytes]:
    """A key for each stored sample, of whatever kind."""
    form = f"{inputs.dtype}{tuple(inputs.shape[1:])}".encode()
    return [digest(form, row) for row in _as_bytes(inputs).reshape(len(inputs), -1)]


class Recipe:
    """A network up to its head, with its transform, as they are at this moment."""

    def __init__(self, network: Network, transform: Transform) -> None:
        self.tensors: list[Tensor] = []
        self._head, self._modules = network.head, set(_PASSING)
        self._seen: dict[int, int] = {}
        plain = {name: part for name, part in vars(transform).items() if name not in _OF_TRANSFORM}
        self.text = repr(self._described([network.model, plain]))
        packages = {name.partition(".")[0] for name in self._modules}
        self.has_key = packages <= _KNOWN and bool(packages & _PUBLISHERS)
        """A built-in model has none either, since its weights come from one run's training."""
        self._packages = sorted(packages)

    def state(self) -> str:
        """Changes with the key, and is much quicker to find.

        A write through `.data` or by a CUDA graph leaves no version, and shows in the sums.
        """
        sums = [
            t.sum().float().to(self.tensors[0].device) for t in map(Tensor.detach, self.tensors)
        ]
        versions = [torch_private.version_of(t) for t in self.tensors if not t.is_inference()]
        return repr((self.text, versions, torch.stack(sums).tolist()))

    def key(self) -> bytes:
        """The digest of its structure, its settings, its code and its weights."""
        versions = [getattr(sys.modules[name], "__version__", "") for name in self._packages]
        ours = sorted(name for name in self._modules if name.partition(".")[0] in _OURS)
        weights = (digest(_as_bytes(tensor)) for tensor in self.tensors)
        return digest(repr((self.text, versions)).encode(), *map(_source, ours), *weights)

    def _described(self, value: Any) -> Any:
        """The value as plain ones. Its tensors and the modules of its code are noted on the way."""
        if value is None or isinstance(value, _PLAIN):
            return value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            if type(value) not in (Tensor, nn.Parameter):  # Its bytes may not be all that it holds.
                self._modules.add("a subclass of Tensor")
            return value.dtype, tuple(value.shape), value.stride()
        if isinstance(value, dict):
            return [(self._described(key), self._described(part)) for key, part in value.items()]
        if isinstance(value, list | tuple):
            return list(map(self._described, value))
        if isinstance(value, set | frozenset):
            return sorted(map(repr, map(self._described, value)))
        if isinstance(value, functools.partial):
            return self._described([value.func, value.args, value.keywords])
        return self._of_object(value)

    def _of_object(self, value: Any) -> Any:
        if id(value) in self._seen:
            return "as before", self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        named = value if isinstance(value, _CODE) else type(value)
        self._modules.add(module := getattr(named, "__module__", None) or "builtins")
        parts = [module, getattr(named, "__qualname__", "")]
        if named is value or module.partition(".")[0] not in _KNOWN:
            return parts
        if isinstance(value, nn.Module) or hasattr(value, "to_dict"):  # or a model's config
            for name, part in vars(value).items():
                if isinstance(part, dict) and (not part or "_hooks" in name):
                    # Hooks are filed under numbers that count up in the process.
                    parts += [(name, self._described(hook)) for hook in part.values()]
                # The head's weights come from the seed, and its size from the classes.
                elif name not in _OF_MODULE and value is not self._head:
                    parts.append((name, self._described(part)))
        return parts


def of_machine(device: torch.device, dtype: torch.dtype) -> bytes:
    """The digest of the hardware, and of the precision and the kernels that are in force."""
    facts: list[Any] = [torch.__version__, ck.__version__, dtype, sys.byteorder]
    if device.type == "cuda":
        cudnn: Any = torch.backends.cudnn
        facts += [torch.cuda.get_device_properties(device).name, cudnn.version(), cudnn.benchmark]
        facts += [torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision]
        facts.append(torch.are_deterministic_algorithms_enabled())
        return digest(repr(facts).encode())
    facts += [device.type, _processor(), torch.backends.cpu.get_cpu_capability()]
    # Many switches choose a CPU's kernels, of torch, oneDNN, MKL and ours. Their results show all.
    values = torch.arange(1 << 17, dtype=torch.float32, device=device).mul(0.37).frac() - 0.5
    weight, images = values.view(128, 1024), values[: 1 << 15].view(2, 16, 32, 32)
    with ck.nn.frozen_passes(nn.Identity(), dtype, device):
        product = F.gelu(F.linear(weight[:16], weight))
        convolved = F.conv2d(images, values[:2304].view(16, 16, 3, 3), padding=1)
    return digest(repr(facts).encode(), _as_bytes(product), _as_bytes(convolved))


@functools.cache
def _processor() -> str:
    file = Path("/proc/cpuinfo")
    text = file.read_text().partition("\n\n")[0] if file.exists() else ""
    names = re.findall(r"^(?:model name|model|cpu family|CPU part)\s*: (.*)", text, re.MULTILINE)
    return repr(names or platform.processor())


@functools.cache
def _source(module: str) -> bytes:
    return digest(Path(sys.modules[module].__file__ or "").read_bytes())


def _as_bytes(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
