"""The text tower of SigLIP or CLIP, which turns the name of a class into its text vector.

A text vector is the unit vector that the features of the class's images point toward.
"""

import functools
import importlib.util
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from cltrain.errors import InputError

TEMPLATE = "This is a photo of {}."
FEATURE_LENGTH = 32.0
"""The length of the image tower's features. A step of SGD moves a logit by its square."""

# Such as 7, class_7, or WordNet's n01440764.
_NUMBERED = re.compile(r"[\W\d_]*|(class|label|category|[a-z])[\W_]*\d+", re.IGNORECASE)


class TextTower:
    """Gives class names their text vectors. A method finds it as `self.context.texts`.

    It is no module, so it stays as it was published, and no optimizer, teacher or Fisher sees it.

    Attributes:
        scale: the model's own factor from a cosine to a logit, which is about 100.
        width: of the vectors, and of the image tower's features.
    """

    def __init__(
        self,
        config: dict[str, Any],
        weights: dict[str, Tensor],
        tokenizer: str,
        padding: str | None,
        template: str,
        known: dict[str, Tensor],
    ) -> None:
        """Takes what `state_dict` returns, on the run's device.

        Args:
            config, weights: the whole model's for transformers, without the image tower's weights.
            tokenizer, padding: the text of its tokenizer.json, and the token that pads.
            template: sentences with `|` between them, each with `{}` for the name.
            known: the vectors so far, by name. They are served without transformers.
        """
        self._templates = [sentence.strip() for sentence in template.split("|")]
        if not all("{}" in sentence for sentence in self._templates):
            raise InputError(f"--method.template needs {{}} for the name, as in {TEMPLATE!r}")
        self._config, self._weights, self._known = config, weights, dict(known)
        self._tokenizer_file, self._padding = tokenizer, padding
        self.scale = float(weights["logit_scale"].exp())
        projection = weights.get("text_projection.weight", weights.get("text_model.head.weight"))
        assert projection is not None
        self.width, self._device = len(projection), projection.device

    def vectors(self, names: Sequence[str]) -> Tensor:
        """Unit vectors [names, width]: each the mean direction of its name in all templates."""
        for name in names:
            if name not in self._known:  # One name a pass, so that no other can change a bit of it.
                words = " ".join(name.replace("_", " ").split())
                sentences = [template.replace("{}", words) for template in self._templates]
                self._known[name] = F.normalize(self._embed(sentences).mean(0), dim=0)
        none = torch.empty(0, self.width, device=self._device)
        return torch.cat([none, *(self._known[name][None] for name in names)])

    @torch.no_grad()
    def start_rows(self, head: nn.Linear, first: int, names: Sequence[str]) -> None:
        """Has the head give the classes from `first` on the model's own zero-shot logits."""
        rows = slice(first, first + len(names))
        head.weight[rows] = self.scale / FEATURE_LENGTH * self.vectors(names)
        head.bias[rows] = self._weights.get("logit_bias", 0)

    def state_dict(self) -> dict[str, Any]:
        """All that it needs, so that a run outlasts the model's own files."""
        return {
            "config": self._config,
            "weights": self._weights,
            "tokenizer": self._tokenizer_file,
            "padding": self._padding,
            "template": "|".join(self._templates),
            "known": dict(self._known),
        }

    @torch.no_grad()
    def _embed(self, sentences: list[str]) -> Tensor:
        # Neither needs a mask: SigLIP was trained without one, and CLIP never looks ahead.
        model, encoded = self._model, self._tokenizer.encode_batch([s.lower() for s in sentences])
        ids = torch.tensor([sentence.ids for sentence in encoded], device=self._device)
        positions = torch.arange(ids.shape[1], device=self._device)[None]
        return F.normalize(model.get_text_features(ids, position_ids=positions).pooler_output)

    @functools.cached_property
    def _model(self) -> Any:
        model = without_weights(self._config)
        model.load_state_dict(self._weights, strict=False, assign=True)
        return ck.nn.accelerate(model.requires_grad_(False).eval())

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import tokenizers

        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._tokenizer_file)
        except Exception as error:  # The library raises no narrower kind.
            raise InputError(f"the model's tokenizer.json cannot be read: {error}") from error
        length = self._config["text_config"]["max_position_embeddings"]
        tokenizer.enable_truncation(length)
        # SigLIP's vector is that of the last position, even where this is padding.
        tokenizer.enable_padding(
            pad_id=tokenizer.token_to_id(self._padding or "") or 0,
            length=length if self._config["model_type"] == "siglip" else None,
        )
        return tokenizer


def parsed_config(config: dict[str, Any]) -> Any:
    """transformers' own reading of a config.json, which has defaults for all that it leaves out."""
    if importlib.util.find_spec("transformers") is None:
        raise InputError("SigLIP and CLIP need transformers: pip install 'clkernels[transformers]'")
    from transformers import AutoConfig  # It takes seconds to load.

    return AutoConfig.for_model(**config)


def without_weights(config: dict[str, Any]) -> Any:
    """transformers' whole model, on the meta device."""
    parsed = parsed_config(config)
    from transformers import AutoModel

    with torch.device("meta"):
        return AutoModel.from_config(parsed, dtype=torch.float32)


def are_words(names: Sequence[str]) -> bool:
    """Whether at least half of the names say something. Among such names, 747 may be one too."""
    return 2 * sum(bool(_NUMBERED.fullmatch(name)) for name in names) <= len(names)


def check_names(names: Sequence[str], needed_by: str) -> None:
    """Refuses names that would give meaningless text vectors."""
    if not are_words(names):
        numbered = [name for name in names if _NUMBERED.fullmatch(name)]
        raise InputError(
            f"{needed_by} needs class names that say in words what the images show, unlike "
            f"{', '.join(numbered[:3])}{', ...' if numbered[3:] else ''}. A class has the name of "
            "its folder or its label, or of its entry in the array class_names"
        )
