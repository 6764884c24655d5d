"""Tiny models of transformers and peft, with padded batches for them."""

import pytest
import torch

transformers = pytest.importorskip("transformers", reason="needs the transformers extra")

WORDS = 23


def gpt2(**options):
    sizes = {"vocab_size": WORDS, "n_positions": 12, "n_embd": 8, "n_layer": 2, "n_head": 2}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokens = {"bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.3}
    config = transformers.GPT2Config(**sizes, **no_dropout, **tokens, **options)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or `Trainer` counts each first token as a target
    return model


def bert(head):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=WORDS, intermediate_size=12, num_labels=3, initializer_range=0.3, **sizes
    )
    return getattr(transformers, f"BertFor{head}")(config)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def llama():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, intermediate_size=12, initializer_range=0.3, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, target_modules=["c_attn", "wte"], fan_in_fan_out=True, init_lora_weights=False
    )
    return peft.get_peft_model(gpt2(tie_word_embeddings=False), config)


# For each: how to make it, its likelihood, and what its labels are.
MODELS = {
    "gpt2": (gpt2, "next-token", "inputs"),
    "llama": (llama, "next-token", "inputs"),
    "lora": (lora, "next-token", "inputs"),
    "bert classifier": (lambda: bert("SequenceClassification"), "categorical", "classes"),
    "bert masked": (lambda: bert("MaskedLM"), "categorical", "inputs"),
    "t5": (t5, "categorical", "targets"),
}


def padded_batch(count, length, labels="inputs"):
    """The last samples are shorter. Tokens repeat within a sample."""
    mask = torch.arange(length) < (length - torch.arange(count) % (length - 1))[:, None]
    ids = torch.randint(1, 7, (count, length)) * mask
    choices = {
        "inputs": ids.masked_fill(~mask, -100),
        "classes": torch.arange(count) % 3,
        "targets": torch.randint(1, WORDS, (count, length)).masked_fill(~mask.flip(0), -100),
    }
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": choices[labels]}
