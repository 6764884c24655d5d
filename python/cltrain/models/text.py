"""Text encoders from the hub or a folder: what a run stores of one, and building it from that.

A model in the layout of sentence-transformers lists its pooling and its further layers in
modules.json. Any other gets the mean over its tokens, or the last token if it is a decoder.
"""

import contextlib
import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from cltrain.data.convert.tokens import PADDING, Tokenizer
from cltrain.errors import InputError
from cltrain.models import sentence_encoder
from cltrain.models.sentence_encoder import PACKABLE, PACKED, POOLINGS, Normalize, SentenceEncoder
from cltrain.options.run import ModelOptions

# A stored text takes four bytes for each token that it may have.
_USUAL_MOST_TOKENS = 512
_OLDER_KEYS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"} | {
    "weightedmean": "weightedmean_tokens"
}
_ACTIVATIONS = "Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"
_UNREADABLE = OSError, ValueError, RuntimeError, LookupError, TypeError, pickle.UnpicklingError


class TextModel(TypedDict):
    """What a text encoder has beside its config.json and its weights."""

    tokenizer: Tokenizer
    poolings: list[str]
    skipped: int
    """The tokens of the prompt, if the pooling leaves those out."""
    layers: list[dict[str, Any]]
    """What follows the pooling: each layer's `kind`, its `path`, and a dense one's settings."""


def is_encoder(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of a model which reads texts, and nothing else."""
    return "vocab_size" in config and "vision_config" not in config


def describe(
    name: str, revision: str | None, config: dict[str, Any], most_tokens: int | None
) -> TextModel:
    """Reads the files of a model. `revision` is None for a folder."""

    def settings(file: str) -> Any:
        path = _find(name, revision, file)
        return {} if path is None else json.loads(path.read_bytes())

    with _loading(name) as transformers:
        is_decoder = any(
            kind.endswith(("ForCausalLM", "LMHeadModel"))
            for kind in config.get("architectures") or ()
        )
        pooling: dict[str, Any] = {"pooling_mode": "lasttoken" if is_decoder else "mean"}
        layers, own, prompts = [], {}, {}
        for module in settings("modules.json"):
            kind, path = module["type"].rpartition(".")[2], module["path"]
            if kind == "Transformer":
                own = settings("sentence_bert_config.json")
                prompts = settings("config_sentence_transformers.json")
            elif kind == "Pooling":
                pooling = settings(f"{path}/config.json")
                if not pooling:
                    raise FileNotFoundError(f"its {path}/config.json is missing")
            elif kind in ("Dense", "Normalize"):
                dense = settings(f"{path}/config.json") if kind == "Dense" else {}
                layers.append(dense | {"kind": kind, "path": path})
            else:
                raise ValueError(f"it has a module {kind}, and only Dense and Normalize are known")
        prompt = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or ""
        loaded = transformers.AutoTokenizer.from_pretrained(
            _source(name, revision), revision=revision, trust_remote_code=False
        )
        if len(loaded) <= len(loaded.all_special_ids):  # transformers makes an empty one up.
            raise FileNotFoundError("its tokenizer's files are missing")
        skipped = 0
        if prompt and not pooling.get("include_prompt", True):
            ids = loaded(prompt)["input_ids"]
            skipped = len(ids) - (ids[-1] in loaded.all_special_ids)
        most = _most_tokens(loaded, transformers.AutoConfig.for_model(**config), own, most_tokens)
        rules = _rules(loaded.backend_tokenizer, most, own.get("do_lower_case", False))
        tokenizer = Tokenizer(rules=rules, most_tokens=most, prompt=prompt)
        return TextModel(
            tokenizer=tokenizer, poolings=_poolings(pooling), skipped=skipped, layers=layers
        )


def _most_tokens(tokenizer: Any, config: Any, own: dict[str, Any], asked: int | None) -> int:
    usual = own.get("max_seq_length") or tokenizer.model_max_length
    most = asked or min(usual, _USUAL_MOST_TOKENS)
    if (positions := getattr(config, "max_position_embeddings", None) or 0) > 0:
        most = min(most, positions - sentence_encoder.first_position(config))
    if asked and asked > most:
        raise InputError(f"--max-tokens is {asked}, but the model reads at most {most}")
    if most <= (added := tokenizer.num_special_tokens_to_add()):
        raise InputError(f"--max-tokens must be above {added}, the tokens that the model adds")
    return most


def _rules(tokenizer: Any, most_tokens: int, lowers: bool) -> str:
    from tokenizers import normalizers

    if lowers:
        others = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    tokenizer.enable_truncation(most_tokens)
    tokenizer.enable_padding(pad_id=PADDING)
    return tokenizer.to_str()


def _poolings(settings: dict[str, Any]) -> list[str]:
    """Older files have a switch for each kind of pooling."""
    switched = [p for p in POOLINGS if settings.get(f"pooling_mode_{_OLDER_KEYS.get(p, p)}")]
    named = settings.get("pooling_mode") or switched or "mean"
    poolings = [named] if isinstance(named, str) else list(named)
    if unknown := set(poolings) - set(POOLINGS):
        raise ValueError(f"its pooling {min(unknown)} is not known")
    return poolings


def build(options: ModelOptions, classes: int, described: Any) -> SentenceEncoder:
    """The encoder with a new head. With random weights, it needs neither its folder nor the hub."""
    name, revision, own = options.model, described["revision"], described["text"]
    if options.weights not in ("pretrained", "random"):
        raise InputError("a text encoder takes no --weights FILE: give --model its folder")
    with _loading(name) as transformers:
        config = transformers.AutoConfig.for_model(**described["config"])
        config.use_cache = False
        how: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        if config.model_type in PACKABLE and not getattr(config, "is_decoder", False):
            transformers.AttentionInterface.register(PACKED, sentence_encoder.packed_attention)
            transformers.AttentionMaskInterface.register(PACKED, sentence_encoder.padding_mask)
            how["attn_implementation"] = PACKED
        missing: list[str] = []
        if options.weights == "random":
            whole = transformers.AutoModel.from_config(config, **how)
        else:
            how |= {"config": config, "revision": revision, "output_loading_info": True}
            whole, found = transformers.AutoModel.from_pretrained(_source(name, revision), **how)
            missing = sorted(found["missing_keys"])
        transformer = _encoder_of(whole, missing)
        layers, width = [], config.hidden_size * len(own["poolings"])
        for settings in own["layers"]:
            layer = Normalize() if settings["kind"] == "Normalize" else _Dense(settings)
            if isinstance(layer, _Dense) and options.weights != "random":
                layer.load_state_dict(_weights_in(name, revision, settings["path"]))
            layers.append(layer)
            width = settings.get("out_features", width)
    head = nn.Linear(width, classes)
    return SentenceEncoder(transformer, own["poolings"], own["skipped"], layers, head)


def _encoder_of(whole: Any, missing: list[str]) -> Any:
    """The model without its decoder and its pooler. It is refused if other weights are missing."""
    weights = whole.state_dict(keep_vars=True)
    encoder = whole.get_encoder() if hasattr(whole, "decoder") else whole
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None
    used = set(encoder.parameters())
    if lacking := [key for key in missing if weights.get(key) in used]:
        raise ValueError(f"{len(lacking)} of its weights are missing, such as {lacking[0]}")
    return encoder


class _Dense(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in _ACTIVATIONS or settings.get("use_residual"):
            raise ValueError(f"its layer {settings['path']} is no plain dense one")
        sizes = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        self.activation = getattr(nn, activation)()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.linear(features))


def _weights_in(name: str, revision: str | None, folder: str) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    if file := _find(name, revision, f"{folder}/model.safetensors"):
        return load_file(file)
    if file := _find(name, revision, f"{folder}/pytorch_model.bin"):
        return torch.load(file, "cpu", weights_only=True)
    raise FileNotFoundError(f"its {folder}/model.safetensors is missing")


def _source(name: str, revision: str | None) -> str:
    return name if revision else str(Path(name).expanduser())


def _find(name: str, revision: str | None, file: str) -> Path | None:
    """None if the model has no such file. Where only the hub could tell, the hub must answer."""
    import huggingface_hub as hub

    if revision is None:
        return path if (path := Path(name).expanduser() / file).is_file() else None
    if (cached := hub.try_to_load_from_cache(name, file, revision=revision)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except hub.errors.EntryNotFoundError as error:
        # A mirror's plain 404 is raised as if the hub had not answered.
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if answer is None or answer.status_code != 404:
            raise
        return None


@contextlib.contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Gives transformers, which within the block shows no progress and lists no unused weights."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            f"the text encoder {name} needs its package: pip install transformers"
        ) from error
    from safetensors import SafetensorError

    logging = transformers.utils.logging
    with contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        logging.set_verbosity_error()
        try:
            yield transformers
        except InputError:
            raise
        except (*_UNREADABLE, AttributeError, SafetensorError) as error:
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            raise InputError(f"the text encoder {name} could not be loaded: {cause}") from error
