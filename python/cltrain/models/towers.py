"""The two towers of SigLIP and CLIP, which embed images and sentences in one space.

The image tower is the run's model. The text tower lies beside it, and only turns the name of a
class into that class's text vector: the unit vector that the features of its images point toward.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from cltrain.errors import InputError

TEMPLATES = ("This is a photo of {}.",)

# A step of SGD on the head moves a logit by the square of the features' length. This length did
# best on validation data at the default learning rate.
_LENGTH = 4.0


class ImageTower(nn.Module):
    """The image tower under a linear head. Its features are its embeddings, all of one length."""

    def __init__(self, whole: Any, classes: int) -> None:
        """Takes the modules for images out of a transformers model."""
        super().__init__()
        vision = whole.config.vision_config
        self.vision_model = whole.vision_model
        self.visual_projection = getattr(whole, "visual_projection", nn.Identity())
        whole.vision_model = whole.visual_projection = None
        self.head = nn.Linear(getattr(whole, "projection_dim", vision.hidden_size), classes)
        self.side = vision.image_size
        self.texts = TextTower(whole, self.head)

    def embed(self, images: Tensor) -> Tensor:
        """Unit vectors [N, width]."""
        resamples = images.shape[2:] != (self.side, self.side)
        pooled = self.vision_model(images, interpolate_pos_encoding=resamples).pooler_output
        return F.normalize(self.visual_projection(pooled).float())

    def forward(self, images: Tensor) -> Tensor:
        return self.head(_LENGTH * self.embed(images))

    def is_frozen(self) -> bool:
        """Whether no weight before the head is trained."""
        parts = self.vision_model, self.visual_projection
        return not any(param.requires_grad for part in parts for param in part.parameters())


class TextTower:
    """Gives class names their text vectors. A method finds it as `self.context.texts`.

    It is no module, and a copy of the model shares it. So it stays as it was published, and no
    optimizer, teacher or Fisher sees it.

    Attributes:
        templates: the sentences that a name is put into, at their `{}`.
        head: the image tower's head, whose rows start at the text vectors.
    """

    def __init__(self, rest: Any, head: nn.Linear) -> None:
        """`rest` is a transformers model without its modules for images."""
        self._model, self.head = ck.nn.accelerate(rest.requires_grad_(False).eval()), head
        self.templates: Sequence[str] = TEMPLATES
        self.tokenizer: dict[str, Any] = {}
        """The text of tokenizer.json under "file", and tokenizer_config.json under "config"."""
        self._known: dict[str, Tensor] = {}
        self._encoder: Any = None

    def __deepcopy__(self, _memo: Any) -> "TextTower":
        return self

    @property
    def scale(self) -> float:
        """The model's own factor from a cosine to a logit, which is about 100."""
        return float(self._model.logit_scale.exp())

    def use_templates(self, given: Sequence[str]) -> None:
        """Takes the value of a method's option `template`."""
        self.templates, self._known = _templates_in(given), {}

    def vectors(self, names: Sequence[str]) -> Tensor:
        """Unit vectors [names, width]: each the mean direction of its name in all templates."""
        for name in names:
            if name not in self._known:  # One name a pass, so that no other can change a bit of it.
                words = " ".join(name.replace("_", " ").split())
                sentences = [template.replace("{}", words) for template in self.templates]
                self._known[name] = F.normalize(self._embed(sentences).mean(0), dim=0)
        none = self.head.weight.new_empty(0, self.head.in_features)
        return torch.cat([none, *(self._known[name][None] for name in names)])

    @torch.no_grad()
    def start_rows(self, classes: range, names: Sequence[str]) -> None:
        """Gives those classes their zero-shot logits. A number says nothing, and gets zeros."""
        for label, name in zip(classes, names, strict=True):
            row = 0.0 if is_number(name) else self.scale / _LENGTH * self.vectors([name])[0]
            self.head.weight[label] = row
            self.head.bias[label] = float(getattr(self._model, "logit_bias", 0))

    @torch.no_grad()
    def _embed(self, sentences: list[str]) -> Tensor:
        device, config = self.head.weight.device, self.tokenizer["config"]
        if config.get("do_lower_case"):
            sentences = [sentence.lower() for sentence in sentences]
        encoded = self._tokenizer().encode_batch(sentences)
        ids, mask = torch.tensor([[e.ids, e.attention_mask] for e in encoded]).to(device).unbind(1)
        masks = "attention_mask" in config.get("model_input_names", ["attention_mask"])
        outputs = self._model.to(device).get_text_features(ids, mask if masks else None)
        return F.normalize(outputs.pooler_output)

    def _tokenizer(self) -> Any:
        if self._encoder is None:
            import tokenizers

            config, pad = self._model.config, self.tokenizer["config"].get("pad_token")
            try:
                encoder = tokenizers.Tokenizer.from_str(self.tokenizer["file"])
            except Exception as error:  # The library raises no narrower kind.
                raise InputError(f"the model's tokenizer.json cannot be read: {error}") from error
            pad = pad["content"] if isinstance(pad, dict) else pad
            pad_id = encoder.token_to_id(pad) if pad else config.text_config.pad_token_id
            length = config.text_config.max_position_embeddings
            encoder.enable_truncation(length)
            # SigLIP's vector is that of the last position, even where this is padding.
            encoder.enable_padding(
                pad_id=pad_id or 0, length=length if config.model_type == "siglip" else None
            )
            self._encoder = encoder
        return self._encoder

    def state_dict(self) -> dict[str, Any]:
        """All that it needs, so that a run outlasts the model's own files."""
        weights = self._model.state_dict()
        return {"weights": weights, "tokenizer": self.tokenizer, "vectors": dict(self._known)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It takes the tensors themselves, and copies none."""
        self._model.load_state_dict(state["weights"], assign=True)
        self.tokenizer, self._known = state["tokenizer"], dict(state["vectors"])


def is_number(name: str) -> bool:
    """Whether a class's name has no letter."""
    return not any(map(str.isalpha, name))


def check_names(names: Sequence[str], advice: str = "") -> None:
    """Refuses names that would give meaningless text vectors."""
    if numbers := [name for name in names if is_number(name)]:
        raise InputError(
            f"a class's name must say in words what it shows, unlike {', '.join(numbers[:3])}"
            f"{', ...' if numbers[3:] else ''}{advice}"
        )


def _templates_in(given: Sequence[str]) -> list[str]:
    """A flag is cut at its commas, so a piece without `{}` goes back to the piece before it."""
    if all(template.count("{}") == 1 for template in given):
        templates = list(given)
    else:
        templates = []
        for piece in ",".join(given).split(","):
            if templates and not ("{}" in piece and "{}" in templates[-1]):
                templates[-1] += f", {piece.strip()}"
            else:
                templates.append(piece.strip())
    if not templates or "{}" not in templates[0]:
        raise InputError(f"--method.template needs {{}} for the name, as in {TEMPLATES[0]!r}")
    return templates


def texts_of(model: nn.Module) -> TextTower | None:
    """The text tower of a model that has one."""
    return model.texts if isinstance(model, ImageTower) else None
