"""`frozen_passes`."""

import pytest
import torch
from timm.models import VisionTransformer
from torch import nn

import clkernels as ck
from tests.helpers import relative_error


def vit(**options):
    model = VisionTransformer(16, 4, num_classes=5, embed_dim=32, depth=2, num_heads=2, **options)
    for param in model.parameters():
        nn.init.normal_(param, std=0.3)
    return ck.nn.accelerate(model.eval())


@pytest.mark.parametrize("pool", ["token", "avg"])
@pytest.mark.parametrize(
    ("dtype", "least", "most"),
    [(torch.float32, 0, 1e-5), (torch.bfloat16, 1e-4, 2e-2), (torch.float16, 1e-5, 3e-3)],
)
def test_it_gives_the_models_outputs_in_each_pass(slow_blas, pool, dtype, least, most):
    model, batches = vit(global_pool=pool), torch.randn(2, 3, 3, 16, 16)
    with ck.nn.frozen_passes(model, dtype):
        found = torch.cat([model(batch) for batch in batches])
        tokens = model.forward_features(batches[0]).shape[1]
    assert found.dtype is dtype
    assert not found.requires_grad
    assert tokens == (1 if pool == "token" else 17)
    assert model.forward_features(batches[0]).shape[1] == 17
    assert least <= relative_error(found.float(), model(batches.flatten(0, 1))) < most


def test_a_weight_that_changes_within_the_block_is_cast_again():
    layer, inputs = nn.Linear(20, 8, bias=False), torch.randn(3, 20)
    with ck.nn.frozen_passes(layer, torch.bfloat16):
        before = layer(inputs)
        layer.weight.mul_(2)
        assert torch.equal(layer(inputs), 2 * before)


def test_a_row_has_the_same_bits_in_a_batch_of_any_size(slow_blas):
    model, inputs = nn.Sequential(nn.Linear(200, 700), nn.GELU()), torch.randn(300, 200)
    with ck.nn.frozen_passes(model):
        assert torch.equal(model(inputs)[7:8], model(inputs[7:8]))


def test_gradients_can_be_switched_on_within_it():
    layer = nn.Linear(20, 8)
    with ck.nn.frozen_passes(layer, torch.bfloat16), torch.enable_grad():
        layer(torch.ones(3, 20)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full((8, 20), 3.0))


def test_prefixes_count_within_it():
    prefixed, images = ck.nn.PrefixViT(model := vit()), torch.randn(3, 3, 16, 16)
    prefixes = torch.randn(2, 3, 4, 32)
    with ck.nn.frozen_passes(model):
        found = prefixed(images, prefixes)
    assert relative_error(found, prefixed(images, prefixes)) < 1e-5


def test_another_dtype_is_refused():
    with pytest.raises(ValueError, match="dtype"), ck.nn.frozen_passes(nn.ReLU(), torch.float64):
        pass
