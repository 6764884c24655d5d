"""`linear` and frozen transformers. On a GPU the products are cuBLAS's, so there is no row."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F

import clkernels as ck
from bench import timing

pytestmark = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(3152, 768, 3072), (197, 768, 2304)])
def test_linear(compare, device, rows, depth, columns):
    inputs, weight = torch.randn(rows, depth), torch.randn(columns, depth)
    contenders = {
        timing.OURS: lambda: ck.linear(inputs, weight),
        "eager, on MKL": lambda: F.linear(inputs, weight),
    }
    if torch.backends.mkldnn.is_available():
        ops, nothing = torch.ops.mkldnn, (None, "none", [], "")
        packed = ops._reorder_linear_weight(weight, rows)
        contenders["oneDNN"] = lambda: ops._linear_pointwise(inputs, weight, *nothing)
        contenders["oneDNN, packed weight"] = lambda: ops._linear_pointwise(
            inputs, packed, *nothing
        )
    compare(f"`linear`, {rows} × {depth} to {columns}", contenders)


def test_prefix_tuning(compare, device):
    samples, tokens, width, blocks = 16, 197, 768, 12
    backbone = ck.nn.PrefixViT(timm.create_model("vit_base_patch16_224", num_classes=0))
    images, upstream = torch.randn(samples, 3, 224, 224), torch.randn(samples, width)
    prefixes = torch.randn(5, samples, 8, width, requires_grad=True)

    def step():
        torch.autograd.grad(backbone(images, prefixes), prefixes, upstream)

    def on_torch():
        with ck.use_backend("reference"):
            step()

    # A block has 12 products of width² for each token, and as many backward. The last block makes
    # only its 2 for the keys and values, and the first needs no gradient before its attention.
    # Attention has 2 products forward and 4 backward. Computing its weights again is not counted.
    of_linear = (2 * (12 * (blocks - 1) + 2) - 3) * width
    flops = 2 * samples * tokens * width * (of_linear + 6 * (blocks - 1) * tokens)
    compare(
        "A prefix-tuning step through ViT-B/16, 16 images",
        {
            timing.OURS: step,
            "the same on torch's kernels": on_torch,
            "floor: its FLOPs at the best product rate": timing.at_best_product_rate(flops),
        },
        rounds=3,
    )


def test_lora(compare, device):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    # The architecture of SmolLM2-135M. The time does not depend on the weights.
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(r=8))
    tokens = torch.randint(config.vocab_size, (4, 128))

    def stepping(model):
        optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)

        def step():
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()

        return step

    compare(
        "`accelerate`, a LoRA step of SmolLM2-135M on 4 × 128 tokens",
        {timing.OURS: stepping(ck.nn.accelerate(copy.deepcopy(model))), "eager": stepping(model)},
        rounds=3,
    )
