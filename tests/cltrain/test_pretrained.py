import json

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file

import cltrain
from cltrain import models
from cltrain.config.options import Config
from tests.helpers import relative_error

IMAGES = torch.randint(256, (2, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
CONFIG = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}


def prepare(images=IMAGES, **options):
    return models.prepare(Config(**options), None, images, 4, 0)


def features(**options):
    network, transform = prepare(**options)
    return network(transform.plain(IMAGES)).features


def as_transformers_saves_it(folder, kind):
    """Writes a random ViT key by key, and returns it."""
    dino = kind == "dinov2"
    vit = timm.models.VisionTransformer(
        32, 8, embed_dim=12, depth=2, num_heads=2, init_values=1.0 if dino else None
    )
    for param in vit.parameters():
        param.data += 0.3 * torch.randn_like(param)
    state = {"embeddings.cls_token": vit.cls_token, "embeddings.position_embeddings": vit.pos_embed}
    layers = {"embeddings.patch_embeddings.projection": vit.patch_embed.proj, "layernorm": vit.norm}
    for number, block in enumerate(vit.blocks):
        stem = f"encoder.layer.{number}"
        names = "layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"
        names = ("norm1", "norm2", "mlp.fc1", "mlp.fc2") if dino else names
        own = block.norm1, block.norm2, block.mlp.fc1, block.mlp.fc2
        layers |= {f"{stem}.{name}": layer for name, layer in zip(names, own, strict=True)}
        layers[f"{stem}.attention.output.dense"] = block.attn.proj
        for role, joined in block.attn.qkv.named_parameters():
            for part, value in zip(("query", "key", "value"), joined.chunk(3), strict=True):
                state[f"{stem}.attention.attention.{part}.{role}"] = value
        if dino:
            state[f"{stem}.layer_scale1.lambda1"] = block.ls1.gamma
            state[f"{stem}.layer_scale2.lambda1"] = block.ls2.gamma
    state |= {
        f"{n}.{role}": p for n, layer in layers.items() for role, p in layer.named_parameters()
    }
    state = {key if dino else f"vit.{key}": value.detach().clone() for key, value in state.items()}
    save_file(state | {"classifier.bias": torch.ones(9)}, folder / "model.safetensors")
    config = CONFIG | {"model_type": kind, "image_size": 32, "intermediate_size": 48}
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 1e-6}))
    preprocessor = {"image_mean": [0.25] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return vit


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_a_folder_in_the_transformers_layout_at_any_size(tmp_path, kind):
    vit = as_transformers_saves_it(tmp_path, kind)
    expected = vit.forward_features((IMAGES / 255 - 0.25) / 0.5)[:, 0]
    assert relative_error(features(model=str(tmp_path)), expected) < 1e-5
    network, transform = prepare(IMAGES[:, :1], model=str(tmp_path), image_size=50)
    assert (transform.size, network.example.shape) == (48, (2, 3, 48, 48))


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
@pytest.mark.parametrize("file", ["weights.safetensors", "weights.pth"])
def test_a_timm_name_with_a_local_file(tmp_path, name, file):
    source, path = timm.create_model(name).eval(), tmp_path / file
    (torch.save if file.endswith("pth") else save_file)(source.state_dict(), path)
    network, transform = prepare(model=name, weights=str(path))
    inputs = transform.plain(IMAGES)
    expected = source.forward_head(source.forward_features(inputs), pre_logits=True)
    assert relative_error(network(inputs).features, expected) < 1e-5
    assert network(inputs).logits.shape == (2, 4)


def test_weights_from_another_image_size_load_exactly_at_that_size(tmp_path):
    source = timm.create_model("test_vit", img_size=64)
    torch.save(source.state_dict(), path := tmp_path / "own.pt")
    network, _ = prepare(model="test_vit", weights=str(path), image_size=64)
    assert torch.equal(network.model.pos_embed, source.pos_embed)
    torch.save(timm.create_model("test_vit", patch_size=8).state_dict(), path)
    with pytest.raises(cltrain.InputError, match=r"patch_embed.proj.weight is \(64, 3, 8, 8\)"):
        prepare(model="test_vit", weights=str(path))


def test_weights_that_do_not_fit_name_their_keys(tmp_path):
    state = timm.create_model("test_vit", embed_dim=32).state_dict()
    state["extra"] = state.pop("norm.bias")
    torch.save(state, tmp_path / "other.pt")
    message = (
        r"1 missing \(norm.bias\), 1 unexpected \(extra\), \d+ of another shape \(cls_token is"
    )
    with pytest.raises(cltrain.InputError, match=message):
        prepare(model="test_vit", weights=str(tmp_path / "other.pt"))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("config.json", '{"model_type": "resnet"}', "'resnet', which is no ViT"),
        ("config.json", "{", "could not be loaded"),
        ("config.json", "[1]", "could not be loaded"),
        ("config.json", None, "config.json is missing"),
        ("model.safetensors", "cut short", "model.safetensors could not be loaded"),
        ("model.safetensors", None, "is missing"),
    ],
)
def test_a_damaged_folder_is_named(tmp_path, name, contents, message):
    as_transformers_saves_it(tmp_path, "vit")
    (tmp_path / name).unlink()
    if contents:
        (tmp_path / name).write_text(contents)
    with pytest.raises(cltrain.InputError, match=message):
        prepare(model=str(tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "test_vit", "weights": "absent.pt"}, "absent.pt is no file"),
        ({"model": "test_vit", "weights": __file__}, "could not be loaded"),
        ({"model": __file__}, "give it as --weights"),
        ({"model": "./absent"}, "does not exist"),
        ({"model": "mlp", "weights": "random"}, "--weights needs"),
        ({"model": "test_vit", "weights": "random", "images": IMAGES[:, :2]}, "3 channels, not 2"),
        ({"model": "test_vit", "weights": "random", "images": IMAGES[:, 0, 0]}, "needs images"),
    ],
)
def test_other_misuse_is_named(options, message):
    with pytest.raises(cltrain.InputError, match=message):
        prepare(**options)


def test_the_real_dinov2_tells_unseen_clothes_apart():
    try:
        huggingface_hub.hf_hub_download("facebook/dinov2-small", "model.safetensors")
    except Exception as error:  # each HTTP client has errors of its own
        pytest.skip(f"the hub cannot be reached: {error}")
    options = {"model": "facebook/dinov2-small", "image_size": 56, "tasks": 2, "method": "ncm"}
    options |= {
        "train_per_class": 10,
        "test_per_class": 10,
        "method_options": {"train_first": False},
    }
    assert cltrain.run(**options)["summary"]["class_il"] > 60
