"""Tiny SigLIP and CLIP checkpoints with random weights, and data whose classes have names."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

NAMES = ["apple", "sea_lion", "Oak tree", "fox", "bus", "rose"]
_WORDS = "<unk> </s> this is a photo of . , drawing apple sea lion oak tree fox bus rose owl cup"
_SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}


def save(kind, folder):
    """Writes the files that the hub would have."""
    vocabulary = {word: number for number, word in enumerate([*_WORDS.split(), "<pad>"])}
    vocabulary["</s>"], vocabulary["<pad>"] = vocabulary["<pad>"], vocabulary["</s>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    end = vocabulary["</s>"]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", end)]
    )
    text = _SIZES | {"num_hidden_layers": 1, "vocab_size": len(vocabulary)}
    text |= {"max_position_embeddings": 12, "bos_token_id": 0, "eos_token_id": end}
    vision = _SIZES | {"num_hidden_layers": 2, "image_size": 16, "patch_size": 8}
    own = {"projection_dim": 24} if kind == "clip" else {}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **own)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config)
        for name, param in model.named_parameters():  # Otherwise biases are 0, and gains 1.
            param += 0.1 * torch.randn(param.shape) + 3 * (name == "logit_scale")
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "</s>"}))
    sizes = {"size": {"height": 16, "width": 16}}
    if kind == "clip":
        sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    return folder


def named(classes=range(6), names=NAMES):
    """8×8 colour images, each a noisy copy of its class's pattern."""
    random = np.random.default_rng(0)
    clean, data = random.integers(30, 226, (6, 8, 8, 3)), {}
    for part, count in (("train", 48), ("test", 30)):
        labels = np.arange(count) % 6
        images = (clean[labels] + random.integers(-30, 30, (count, 8, 8, 3))).astype(np.uint8)
        kept = np.isin(labels, classes)
        data |= {f"x_{part}": images[kept], f"y_{part}": np.array(names)[labels[kept]]}
    return data


@torch.no_grad()
def their_outputs(folder, images, sentences):
    """What transformers' own model and image processor make of them."""
    model = transformers.AutoModel.from_pretrained(folder)
    is_clip = model.config.model_type == "clip"
    processor = transformers.CLIPImageProcessor if is_clip else transformers.SiglipImageProcessor
    pixels = processor.from_pretrained(folder)([*map(Image.fromarray, images)], return_tensors="pt")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), pad_token="</s>"
    )
    padding = {"padding": True} if is_clip else {"padding": "max_length", "max_length": 12}
    tokens = tokenizer(sentences, return_tensors="pt", return_attention_mask=is_clip, **padding)
    return model(**tokens, **pixels)
