import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import clkernels as ck
import cltrain
from cltrain import models
from cltrain.data.convert import tokens
from cltrain.options.run import Config
from tests.cltrain.tiny_texts import labelled, save_encoder

transformers = pytest.importorskip("transformers")

TEXTS = [text for text, _ in labelled(2)] + ["", "card " * 19, "[PAD] unheard-of words?"]


def built(folder, texts=TEXTS, **options):
    config = Config(model=str(folder), **options)
    tokenizer = models.needs(config, None).tokenizer
    stored = tokens.samples(texts, torch.arange(len(texts)), tokenizer, str).inputs
    return models.prepare(config, None, stored, 3, 0)[0], stored


@torch.no_grad()
def states_alone(folder, texts=TEXTS):
    """Each text's states, from transformers itself and without any padding."""
    model = transformers.AutoModel.from_pretrained(folder).eval()
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [model(torch.tensor([tokenizer(text)["input_ids"]]))[0][0] for text in texts]


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "mpnet", "t5", "gpt2"])
def test_features_are_those_of_each_text_alone(kind, tmp_path):
    small = {"distilbert": {"hidden_dim": 8}, "t5": {"d_ff": 8, "num_decoder_layers": 1}}
    save_encoder(tmp_path, kind, None, **small.get(kind, {}))
    network, stored = built(tmp_path)
    wanted = torch.stack([states.mean(0) for states in states_alone(tmp_path)])
    torch.testing.assert_close(network(stored).features, wanted, atol=2e-5, rtol=0)
    many = network(stored.repeat(12, 1)).features  # These take several passes.
    torch.testing.assert_close(many, wanted.repeat(12, 1), atol=2e-5, rtol=0)


POOLINGS = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "lasttoken": lambda states: states[-1],
    "weightedmean": lambda states: torch.arange(1.0, len(states) + 1) @ states,
}


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_model_has_its_own_pooling_and_normalisation(pooling, tmp_path):
    network, stored = built(save_encoder(tmp_path, pooling=pooling))
    wanted = F.normalize(torch.stack(list(map(POOLINGS[pooling], states_alone(tmp_path)))))
    torch.testing.assert_close(network(stored).features, wanted, atol=2e-5, rtol=0)


def test_a_dense_layer_and_a_prompt_are_followed(encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "model")
    modules = json.loads((folder / "modules.json").read_text())
    modules[2] = {"type": "sentence_transformers.models.Dense", "path": "2_Dense"}
    dense, prompts = torch.nn.Linear(32, 5), {"prompts": {"q": "help "}, "default_prompt_name": "q"}
    (folder / "2_Dense").mkdir()
    torch.save(dense.state_dict(prefix="linear."), folder / "2_Dense" / "pytorch_model.bin")
    for name, contents in {
        "modules.json": modules,
        "2_Dense/config.json": {"in_features": 32, "out_features": 5},
        "config_sentence_transformers.json": prompts,
    }.items():
        (folder / name).write_text(json.dumps(contents))
    network, stored = built(folder)
    means = [states.mean(0) for states in states_alone(folder, [f"help {t}" for t in TEXTS])]
    torch.testing.assert_close(network(stored).features, dense(torch.stack(means)).tanh())


def test_of_an_overlong_text_the_beginning_is_read(encoder):
    with pytest.warns(cltrain.Notice, match="1 of the 2 texts have more than 6 tokens"):
        _, stored = built(
            encoder, ["my card is a loan" + " fee" * 10**5, "my card is a"], max_tokens=6
        )
    assert torch.equal(stored[0], stored[1])


def test_the_fisher_and_the_gradient_are_those_of_each_text_alone(encoder):
    network, stored = built(encoder)
    model, labels = network.model.eval(), torch.arange(len(stored)) % 3
    params = dict(model.named_parameters())
    losses = (F.cross_entropy(model(x[None]), y[None]) for x, y in zip(stored, labels, strict=True))
    alone = [torch.autograd.grad(loss, list(params.values())) for loss in losses]
    together = torch.autograd.grad(F.cross_entropy(model(stored), labels), list(params.values()))
    fisher = ck.curvature.diagonal_fisher(model, [(stored, labels)], kind="empirical")
    for name, gradient, own in zip(params, together, zip(*alone, strict=True), strict=True):
        torch.testing.assert_close(gradient, torch.stack(own).mean(0), atol=1e-6, rtol=1e-3)
        torch.testing.assert_close(
            fisher[name], torch.stack(own).square().mean(0), atol=1e-9, rtol=1e-3
        )


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model.safetensors", "could not be loaded"),
        ("tokenizer.json", "could not be loaded"),
        ("1_Pooling/config.json", "1_Pooling/config.json is missing"),
    ],
)
def test_an_encoder_that_lacks_a_file_is_refused(encoder, tmp_path, file, message):
    (shutil.copytree(encoder, tmp_path / "model") / file).unlink()
    with pytest.raises(cltrain.InputError, match=message):
        built(tmp_path / "model")


@pytest.mark.parametrize(("most", "message"), [(41, "at most 40"), (2, "must be above 2")])
def test_a_length_that_the_model_cannot_read_is_refused(encoder, most, message):
    with pytest.raises(cltrain.InputError, match=message):
        built(encoder, max_tokens=most)
