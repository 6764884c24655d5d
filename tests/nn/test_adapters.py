import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import clkernels as ck
from tests.helpers import flat, relative_error


def tiny_vit(**options):
    torch.manual_seed(0)
    sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 3}
    return timm.models.VisionTransformer(8, 4, **sizes | options).double()


def random_set(backbone):
    adapters = backbone.new_adapters(4).double().eval()
    for param in adapters.parameters():
        nn.init.normal_(param)
    return adapters


def by_formula(vit, adapters, images):
    """timm's own pass, with hooks that add each branch to its block's output."""
    attended, hooks = [], []
    for block, own in zip(vit.blocks, adapters, strict=True):

        def add(_block, _inputs, output, down=own.down, up=own.up):
            hidden = (attended.pop() @ down.weight.T + down.bias).relu()
            return output + 0.1 * (hidden @ up.weight.T + up.bias)

        hooks.append(block.norm2.register_forward_pre_hook(lambda _, x: attended.extend(x)))
        hooks.append(block.register_forward_hook(add))
    features = vit.forward_head(vit.forward_features(images), pre_logits=True)
    for hook in hooks:
        hook.remove()
    return features


@settings(derandomize=True, deadline=None, max_examples=12)
@given(
    st.fixed_dictionaries(
        {
            "depth": st.integers(1, 3),
            "global_pool": st.sampled_from(["token", "avg", "map"]),
            "init_values": st.sampled_from([None, 0.5]),
            "reg_tokens": st.integers(0, 2),
            "pre_norm": st.booleans(),
            "qk_norm": st.booleans(),
        }
    )
)
def test_each_set_gives_the_features_and_gradients_of_its_formula(options):
    vit = tiny_vit(**options, drop_path_rate=0.5, pos_drop_rate=0.5)
    backbone, images = ck.nn.AdapterViT(vit).train(), torch.randn(3, 3, 8, 8).double()
    sets = random_set(backbone), random_set(backbone)
    plain, *adapted = backbone(images, [None, *sets])
    assert relative_error(plain, vit.forward_head(vit.forward_features(images), True)) < 1e-12
    for adapters, found in zip(sets, adapted, strict=True):
        expected, params = by_formula(vit, adapters, images), list(adapters.parameters())
        assert relative_error(found, expected) < 1e-12
        grads = (flat(torch.autograd.grad(x[:, 0].sum(), params)) for x in (found, expected))
        assert relative_error(*grads) < 1e-10
    assert not any(param.requires_grad for param in backbone.parameters())


def test_a_new_or_reset_adapter_adds_nothing():
    main, tokens = nn.Linear(8, 8), torch.randn(2, 5, 8)
    adapter, expected = ck.nn.Adapter(8, 4, main=main), main(tokens)
    assert torch.equal(adapter(tokens), expected)
    nn.init.normal_(adapter.up.weight)
    assert not torch.equal(adapter(tokens), expected)
    adapter.reset_parameters()
    assert torch.equal(adapter(tokens), expected)


def test_bad_arguments_are_refused():
    other_blocks = tiny_vit(block_fn=timm.models.vision_transformer.ResPostBlock)
    for model in (nn.Linear(2, 2), other_blocks):
        with pytest.raises(ValueError, match="with plain blocks"):
            ck.nn.AdapterViT(model)
    backbone = ck.nn.AdapterViT(tiny_vit())
    with pytest.raises(ValueError, match="each of the 2 blocks"):
        backbone(torch.randn(1, 3, 8, 8), [backbone.new_adapters()[:1]])
    with pytest.raises(ValueError, match="at least 1"):
        ck.nn.Adapter(8, 0)
