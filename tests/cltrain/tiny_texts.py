"""Made-up texts, and tiny encoders with random weights that are saved as the hub's are."""

import csv
import json
import random

import pytest
import torch

TOPICS = {
    "bill": "bill invoice charge fee",
    "card": "card pin chip plastic",
    "loan": "loan debt rate mortgage",
    "move": "transfer send wire payee",
    "naïve": "café crème déjà élan",
    "shop": "shop refund order basket",
}
FILLERS = "my", "the", "is", "where", "why", "a", "please", "help"
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def labelled(count=12, seed=0, topics=TOPICS):
    """So many distinct pairs (text, label) of each topic."""
    draws, pairs = random.Random(seed), {}
    for label in topics:
        wanted = len(pairs) + count
        while len(pairs) < wanted:
            words = draws.choices(TOPICS[label].split(), k=4) + draws.sample(
                FILLERS, draws.randint(0, 2)
            )
            pairs[" ".join(draws.sample(words, len(words)))] = label
    return list(pairs.items())


def save_table(file, rows, header=("text", "label"), encoding="utf-8", **dialect):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding=encoding) as stream:
        if file.suffix == ".jsonl":
            stream.writelines(
                json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows
            )
        else:
            csv.writer(stream, **dialect).writerows([header, *rows])
    return str(file)


def save_encoder(folder, kind="bert", pooling="mean", most_tokens=24, **config):
    """With `pooling` None, it is a plain transformers model. Its tokenizer keeps the case."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *"?.,", "My", *FILLERS]
    words += " ".join(TOPICS.values()).split()
    rules = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    rules.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = [("[CLS]", 0), ("[SEP]", 2)]
    rules.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=ends)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=rules, pad_token="[PAD]", model_max_length=most_tokens
    )
    tokenizer.save_pretrained(folder)
    sizes = SIZES | {"intermediate_size": 32, "max_position_embeddings": 40, "pad_token_id": 1}
    made = transformers.AutoConfig.for_model(kind, vocab_size=len(words), **sizes | config)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(made)
    with torch.no_grad():  # As in a trained model, the words of a topic lie near each other.
        vectors = model.get_input_embeddings().weight
        vectors.normal_(0, 0.3)[-4 * len(TOPICS) :] += torch.randn(
            len(TOPICS), 32
        ).repeat_interleave(4, 0)
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.normal_(0, 0.1)
    model.save_pretrained(folder)
    if pooling:
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [
            {"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": pooling}))
    return str(folder)
