"""The noise is API: its generator, its counter layout and its distribution."""

import math

import pytest
import scipy.stats
import torch

import clkernels as ck
from clkernels.backends.reference import philox


def noise(device, sizes, rng):
    params = [torch.zeros(size, device=device) for size in sizes]
    zeros = [torch.zeros_like(param) for param in params]
    ck.fisher_ascent_(params, zeros, zeros, lr=0.5, damping=1.0, rng=rng)
    return [param.cpu() for param in params]


def words(counter, key):
    return [int(word) for word in philox.philox(list(torch.tensor(counter)), *torch.tensor(key))]


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, expected):
    assert words(counter, key) == expected


def test_noise_follows_the_documented_layout(device):
    seed, offset = (7 << 32) + 5, (3 << 32) + 9
    found = noise(device, [1, 0, 203], torch.tensor([seed, offset], device=device))[2]
    for index in (0, 1, 2, 3, 77, 202):
        x = words([index // 4, 2 << 8, 9, 3], [5, 7])
        first, second = x[:2] if index % 4 < 2 else x[2:]
        radius = math.sqrt(-2 * math.log(((first >> 8) + 1) / 2**24))
        turn = (math.sin if index % 2 else math.cos)(2 * math.pi * (second >> 8) / 2**24)
        assert float(found[index]) == pytest.approx(radius * turn, abs=3e-6)


def test_noise_is_standard_normal_and_fresh(device):
    rng = torch.tensor([-1, 0], device=device)
    draws = noise(device, [50_000] * 2, rng) + noise(device, [50_000] * 2, rng)
    assert rng.tolist() == [-1, 2]
    assert scipy.stats.kstest(torch.cat(draws), "norm").pvalue > 0.01
    shifted = [draws[0].roll(shift) for shift in (1, 2, 4)]
    assert (torch.stack(draws + shifted).corrcoef() - torch.eye(7)).abs().max() < 0.02


def test_without_rng_the_global_seed_governs(device):
    torch.manual_seed(3)
    first, second = noise(device, [64], None) + noise(device, [64], None)
    torch.manual_seed(3)
    assert torch.equal(noise(device, [64], None)[0], first)
    assert not torch.equal(first, second)
