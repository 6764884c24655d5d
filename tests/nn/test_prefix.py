import copy
import functools

import pytest
import timm
import torch

import clkernels as ck
from tests.helpers import flat, relative_error

TINY = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 3, "num_heads": 2}
VITS = {
    "plain": ("vit_tiny_patch16_224", {}),
    "registers": ("vit_small_patch14_reg4_dinov2", {"init_values": 1.0}),
    "normed keys": ("vit_tiny_patch16_224", {"qk_norm": True, "qkv_bias": False}),
    "mean pooled": ("vit_tiny_patch16_224", {"global_pool": "avg"}),
    "distilled": ("deit_tiny_distilled_patch16_224", {}),
    "rotary": ("eva02_tiny_patch14_224", {}),
    "position bias": ("beit_base_patch16_224", {"init_values": 1.0}),
}


def make(kind="plain"):
    name, options = VITS[kind]
    vit = timm.create_model(name, **TINY, **options).double()
    for param in vit.parameters():
        param.data += 0.2 * torch.randn_like(param)
    return vit


def by_hand(attn, prefix, tokens, **_):
    """Attention with a prefix, as CODA-Prompt describes it."""
    queries, keys, values = attn.qkv(tokens).unflatten(2, (3, 2, 8)).unbind(2)
    before = prefix.unflatten(2, (2, 8)).chunk(2, 1)
    keys, values = torch.cat([before[0], attn.k_norm(keys)], 1), torch.cat([before[1], values], 1)
    weights = (torch.einsum("bqhd,bkhd->bhqk", attn.q_norm(queries), keys) / 8**0.5).softmax(3)
    return attn.proj(torch.einsum("bhqk,bkhd->bqhd", weights, values).flatten(2))


@pytest.mark.parametrize("kind", VITS)
def test_without_prefixes_it_is_timms_own_features_and_prefixes_reach_every_kind(kind):
    vit, images = make(kind), torch.randn(2, 3, 32, 32).double()
    expected = vit.eval().forward_head(vit.forward_features(images), pre_logits=True)
    backbone, prefixes = ck.nn.PrefixViT(vit).train(), torch.randn(3, 2, 4, 16).requires_grad_()
    assert relative_error(backbone(images), expected) < 1e-6
    backbone(images, prefixes)[:, 0].sum().backward()
    assert prefixes.grad.abs().sum(3).min() > 0
    assert not any(param.requires_grad for param in vit.parameters())
    assert not any(module.training or module._forward_pre_hooks for module in vit.modules())


@pytest.mark.parametrize("blocks", [(0,), (1, 2)])
@pytest.mark.parametrize("kind", list(VITS)[:5])
def test_it_matches_attention_written_by_hand(kind, blocks):
    vit, images = make(kind).eval(), torch.randn(2, 3, 32, 32).double()
    prefixes = {block: torch.randn(2, 6, 16).double().requires_grad_() for block in blocks}
    twin = copy.deepcopy(vit)
    for block, prefix in prefixes.items():
        attn = twin.blocks[block].attn
        attn.forward = functools.partial(by_hand, attn, prefix)
    expected = twin.forward_head(twin.forward_features(images), pre_logits=True)
    found = ck.nn.PrefixViT(vit)(images, prefixes)
    grads = (
        torch.autograd.grad(out[:, 0].sum(), prefixes[blocks[0]])[0] for out in (found, expected)
    )
    assert relative_error(found, expected) < 1e-10
    assert relative_error(*grads) < 1e-10


def test_the_last_block_computes_the_class_token_alone():
    vit, tokens = make(), []
    for block in vit.blocks:
        block.mlp.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1]))
    ck.nn.PrefixViT(vit)(torch.randn(2, 3, 32, 32).double())
    assert tokens == [17, 17, 1]


@pytest.mark.parametrize("part", ["whole", "with a break", "each block", "forward_features"])
@pytest.mark.parametrize("prefixed", [False, True])
def test_compiled_it_gives_the_same_features_and_gradients(part, prefixed):
    torch.compiler.reset()
    vit = ck.nn.PrefixViT(timm.create_model("test_vit", img_size=32, depth=3))
    images = torch.randn(4, 3, 32, 32, requires_grad=True)
    prefixes, mix = torch.randn(2, 4, 6, vit.width, requires_grad=True), torch.randn(4, vit.width)

    def passes(network):
        features = network(images, prefixes if prefixed else None)
        return flat(
            [features, *torch.autograd.grad(features, [images, prefixes][: 1 + prefixed], mix)]
        )

    expected, compiled = passes(vit), vit
    if part == "with a break":
        vit.vit.blocks[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    if part == "each block":
        for block in vit.vit.blocks:
            block.compile(backend="aot_eager")
    elif part == "forward_features":
        vit.vit.forward_features = torch.compile(vit.vit.forward_features, backend="aot_eager")
    else:
        compiled = torch.compile(vit, backend="aot_eager", fullgraph=part == "whole")
    for _ in range(2):
        assert relative_error(passes(compiled), expected) < 1e-5


def test_misuse_is_named():
    with pytest.raises(ValueError, match="vision transformer, and ResNet is none"):
        ck.nn.PrefixViT(timm.create_model("test_resnet"))
    backbone, images = ck.nn.PrefixViT(make()), torch.randn(2, 3, 32, 32).double()
    with pytest.raises(ValueError, match="block 3, but only 3 blocks"):
        backbone(images, torch.ones(4, 2, 2, 16))
    with pytest.raises(ValueError, match=r"must be \[2, an even length, 16\]"):
        backbone(images, torch.ones(1, 2, 3, 16))
    backbone.vit.blocks[1].attn.fused_attn = False
    with pytest.raises(ValueError, match="2 calls in 3 blocks"):
        backbone(images, torch.ones(1, 2, 2, 16))
