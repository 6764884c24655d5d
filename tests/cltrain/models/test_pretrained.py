import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import cltrain
from cltrain import models
from cltrain.options.run import Config
from tests.cltrain.experiments import of_classes, save_image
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


def as_timm_saves_it(folder, classes=1000):
    source = timm.create_model("test_resnet", num_classes=classes)
    save_file(source.state_dict(), folder / "model.safetensors")
    settings = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3, "crop_pct": 0.8}
    settings |= {"classifier": "fc", "first_conv": "conv1.0"}
    config = {"architecture": "test_resnet", "num_classes": classes, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return source


@pytest.mark.parametrize("save", [as_timm_saves_it, lambda f: as_transformers_saves_it(f, "vit")])
def test_a_run_needs_nothing_of_its_models_folder(tmp_path, arrays, save):
    (folder := tmp_path / "model").mkdir()
    save(folder)
    first = of_classes(arrays, [0, 1])
    cltrain.run(dataset=first, model=str(folder), out=tmp_path / "a", device="cpu")
    expected = cltrain.load(tmp_path / "a").predict_proba(first["x_test"])
    (folder / "config.json").write_text("{}")
    assert torch.equal(cltrain.load(tmp_path / "a").predict_proba(first["x_test"]), expected)
    shutil.rmtree(folder)
    trained = cltrain.load(tmp_path / "a")
    assert torch.equal(trained.predict_proba(first["x_test"]), expected)
    assert trained.learn(arrays, out=tmp_path / "b")["class_names"] == list("012345")


def test_the_head_is_new_also_where_the_old_one_would_fit(tmp_path):
    source = as_timm_saves_it(tmp_path, classes=4)
    model = prepare(model=str(tmp_path))[0].model
    assert torch.equal(model.conv1[0].weight, source.conv1[0].weight)
    assert not torch.equal(model.fc.weight, source.fc.weight)


PROCESSORS = {
    "BitImageProcessor": {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}},
    "ViTImageProcessor": {"size": {"height": 32, "width": 32}, "do_normalize": False},
}


@pytest.mark.parametrize("as_files", [True, False])
@pytest.mark.parametrize("kind", PROCESSORS)
def test_images_reach_a_model_as_its_own_processor_makes_them(tmp_path, kind, as_files):
    processor = getattr(pytest.importorskip("transformers"), kind)(**PROCESSORS[kind])
    as_transformers_saves_it(tmp_path, "vit")
    processor.save_pretrained(tmp_path)
    coarse = np.random.default_rng(0).integers(60, 200, (8, 8, 12, 3), dtype=np.uint8)
    photos = [Image.fromarray(own).resize((120, 80), Image.Resampling.BICUBIC) for own in coarse]
    for number, photo in enumerate(photos):
        save_image(tmp_path / "photos" / "ab"[number % 2] / f"{number}.png", photo)
    dataset = tmp_path / "photos" if as_files else (np.stack(photos), np.arange(8) % 2)
    cltrain.run(dataset=dataset, model=str(tmp_path), out=tmp_path / "run", device="cpu")
    trained, seen = cltrain.load(tmp_path / "run"), []
    trained.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    trained.predict(photos if as_files else dataset[0])
    if not as_files:
        trained.classifier(torch.tensor(dataset[0]))
    expected = processor(photos, return_tensors="pt")["pixel_values"]
    assert max(relative_error(inputs, expected) for inputs in seen) < 0.02


def test_sharded_weights_are_read(tmp_path):
    as_transformers_saves_it(tmp_path, "vit")
    expected, state = features(model=str(tmp_path)), load_file(tmp_path / "model.safetensors")
    shards = {key: f"part{number % 2}.safetensors" for number, key in enumerate(state)}
    for name in set(shards.values()):
        save_file({key: state[key] for key in state if shards[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert torch.equal(features(model=str(tmp_path)), expected)


def test_offline_a_preprocessor_that_was_never_fetched_is_not_guessed(
    tmp_path, monkeypatch, arrays
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--someone--dino", "1" * 40
    for folder in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    as_transformers_saves_it(snapshot := repository / "snapshots" / commit, "dinov2")
    (snapshot / "preprocessor_config.json").unlink()
    with pytest.raises(cltrain.InputError, match=r"preprocessor_config\.json is not in the cache"):
        cltrain.run(dataset=arrays, model="someone/dino")
    (repository / ".no_exist" / commit / "preprocessor_config.json").touch()
    results = cltrain.run(dataset=arrays, model="someone/dino")
    assert results["environment"]["model_revision"] == commit


def test_at_its_processors_size_dinov2_has_the_features_that_transformers_computes(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(image_size=72, initializer_range=0.3, **CONFIG)
    source = transformers.Dinov2Model(config).eval()
    source.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"crop_size": 32}')
    network, transform = prepare(model=str(tmp_path))
    inputs = transform.plain(IMAGES)
    assert relative_error(network(inputs).features, source(inputs).pooler_output) < 1e-5
