"""Modules to drop into a network."""

from clkernels.nn.acceleration import accelerate, is_accelerated
from clkernels.nn.adapters import Adapter, AdapterViT
from clkernels.nn.batch_norm import batch_norm_act, batch_segments
from clkernels.nn.casting import FrozenCasts
from clkernels.nn.confidence import (
    Familiarity,
    calibrating_scale,
    left_out_nearness,
    varying_directions,
)
from clkernels.nn.etf import ProgressiveETF
from clkernels.nn.folding import conv_norm_act
from clkernels.nn.gaussians import ClassGaussians
from clkernels.nn.growth import grow_linear
from clkernels.nn.herding import herd
from clkernels.nn.inference import frozen_passes
from clkernels.nn.kernel_lda import KernelLDA
from clkernels.nn.lda import StreamingLDA
from clkernels.nn.merging import merge_models
from clkernels.nn.ova import OVAHead
from clkernels.nn.prefix import PrefixViT
from clkernels.nn.prompts import PromptPool
from clkernels.nn.replay import ReplayBuffer
from clkernels.nn.ridge import RidgeRegression

__all__ = [
    "Adapter",
    "AdapterViT",
    "ClassGaussians",
    "Familiarity",
    "FrozenCasts",
    "KernelLDA",
    "OVAHead",
    "PrefixViT",
    "ProgressiveETF",
    "PromptPool",
    "ReplayBuffer",
    "RidgeRegression",
    "StreamingLDA",
    "accelerate",
    "batch_norm_act",
    "batch_segments",
    "calibrating_scale",
    "conv_norm_act",
    "frozen_passes",
    "grow_linear",
    "herd",
    "is_accelerated",
    "left_out_nearness",
    "merge_models",
    "varying_directions",
]
