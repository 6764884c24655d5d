"""A trained run as one torch module, from samples to probabilities, and as an exported file."""

import importlib.util
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain.data.convert.sample_format import SampleFormat
from cltrain.data.convert.tokens import PADDING
from cltrain.deploy.added_classes import AddedClasses
from cltrain.errors import InputError, StorageError
from cltrain.evaluation.calibration import Calibration
from cltrain.models.network import Outputs
from cltrain.store import checkpoint
from cltrain.store.folder import write_whole
from cltrain.strategy.base import outputs_of, scores_of
from cltrain.strategy.terms import Batch
from cltrain.training.learner import Learner

# One ONNX file holds at most 2 GiB. Larger weights go to FILE.data beside it.
_MOST_ONNX_BYTES = 2_000_000_000
_TRACED_TOKENS = 7


class Classifier(nn.Module):
    """`Trained.classifier`: the preprocessing, the network and the method's own classifier.

    It takes a batch of samples like those of the training data. Images may be [N, H, W, C] or
    [N, C, H, W], and grey ones also [N, H, W]. Texts are their token ids, [N, tokens], as the
    exported tokenizer pads them. It returns probabilities of shape [N, classes].
    """

    def __init__(
        self,
        learner: Learner,
        class_names: list[str],
        form: SampleFormat,
        calibration: Calibration | None,
    ) -> None:
        super().__init__()
        self.learner, self.class_names, self.form = learner, class_names, form
        self.model, self.owned = learner.model, learner.strategy.context.whole.strategy
        self.scale, self.familiarity, self.on_inputs = 1.0, None, False
        if calibration is not None:
            self.scale, self.on_inputs = calibration["scale"], calibration.get("on_inputs", False)
            if "familiarity" in calibration:
                self.familiarity = ck.nn.Familiarity(**calibration["familiarity"])
                self.familiarity.to(learner.strategy.device)
        self.near_texts = None if calibration is None else calibration.get("near_texts")
        self.by_names: AddedClasses | None = None
        self.eval()

    def forward(self, samples: Tensor) -> Tensor:
        return self.probabilities(self.outputs(samples))

    def outputs(self, samples: Tensor) -> Outputs:
        """What the network makes of the samples."""
        learner, strategy = self.learner, self.learner.strategy
        self.model.eval()
        strategy.context.whole.eval()
        inputs = self._as_stored(samples)
        if learner.encoder is not None:
            inputs = learner.encoder.network(learner.encoder.transform.traceable(inputs)).features
        return outputs_of(strategy, Batch.unlabelled(strategy.transform.traceable(inputs)))

    def probabilities(self, outputs: Outputs) -> Tensor:
        """[N, classes]."""
        scores = scores_of(self.learner.strategy, outputs)
        logits = self.scale * (scores - scores.amax(1, keepdim=True))
        if self.by_names is not None:
            logits = torch.cat([logits, self.by_names(outputs.features)], 1)
        return logits.softmax(1)

    def confidence(self, outputs: Outputs, vectors: Tensor | None = None) -> Tensor:
        """[N]: how near each sample lies to the known classes, or else its best probability.

        `vectors` are the samples themselves, which it needs if `on_inputs`.
        """
        features = vectors if self.on_inputs else outputs.features
        fit = self.familiarity
        # In a run that was stopped within a task, the features may have widened since the fit.
        if fit is None or features is None or features.shape[1] != fit.centres.shape[1]:
            return self.probabilities(outputs).amax(1)
        found = fit(features)
        return found if self.by_names is None else self.by_names.confidence(outputs.features, found)

    def input_description(self) -> dict[str, Any]:
        """What it takes, and for images, how `predict` would prepare a file."""
        example, stored = self.example(), self.learner.example
        shape, dtype = list(example.shape[1:]), str(example.dtype).removeprefix("torch.")
        if (tokenizer := self.form.tokenizer) is not None:
            most, prompt = tokenizer["most_tokens"], tokenizer["prompt"]
            return {"dtype": dtype, "most_tokens": most, "padding": PADDING, "prompt": prompt}
        if stored.dim() != 4 or not (stored.dtype == torch.uint8 or self.form.scaled):
            return {"dtype": dtype, "shape": shape}
        channels, height, width = stored.shape[1:]
        return {
            "dtype": dtype,
            "shape": shape,
            "layout": "NCHW" if self.form.scaled else "NHWC",
            "black_and_white": list(self.form.scaled or (0, 255)),
            "exif_orientation": "apply",
            "transparent": "white",
            "mode": "L" if channels == 1 else "RGB",
            "width": width,
            "height": height,
            "aspect": "stretch" if self.form.stretches else "crop",
            "interpolation": self.form.interpolation,
        }

    def example(self) -> Tensor:
        """Two blank samples. Images of bytes are [N, H, W, C], as PIL and NumPy hold them."""
        like = self.learner.example
        blank = like.new_zeros(2, *like.shape[1:])
        if self.form.tokenizer is not None:
            return blank[:, :_TRACED_TOKENS].long()
        is_image = like.dim() == 4 and like.dtype == torch.uint8
        return blank.permute(0, 2, 3, 1).contiguous() if is_image else blank

    def _as_stored(self, samples: Tensor) -> Tensor:
        like = self.learner.example
        if self.form.tokenizer is not None:
            if samples.dim() != 2 or samples.is_floating_point():
                raise InputError("the classifier takes token ids. For texts, use predict_proba")
            return samples.to(like)
        if like.dim() == 4 and samples.dim() == 3:
            samples = samples[:, None]
        elif like.dim() == samples.dim() == 4 and samples.shape[1:] != like.shape[1:]:
            samples = samples.permute(0, 3, 1, 2)
        if self.form.scaled is not None:
            black, white = (0, 255) if samples.dtype == torch.uint8 else self.form.scaled
            samples = ((samples.float() - black) / (white - black)).clamp(0, 1)
        fits = samples.dtype == like.dtype or (like.is_floating_point() and like.dim() != 4)
        fits |= samples.is_floating_point() and like.is_floating_point()
        if samples.shape[1:] != like.shape[1:] or not fits:
            wanted = self.example()
            raise InputError(
                f"the classifier takes {wanted.dtype} samples of {tuple(wanted.shape[1:])}. For "
                "files, or images of another size or type, use predict_proba"
            )
        return samples.to(like)


class WithConfidence(nn.Module):
    """A classifier that returns each sample's confidence beside its probabilities."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.classifier.outputs(samples)
        return self.classifier.probabilities(outputs), self.classifier.confidence(outputs, samples)


def check_export_target(file: Path, *, overwrite: bool) -> None:
    """Refuses a file that could not be written, before the run is loaded."""
    if file.suffix.lower() not in (".pt2", ".onnx"):
        raise InputError(f"{file} must end in .pt2, for torch.export, or in .onnx")
    if file.exists() and not overwrite:
        raise InputError(f"{file} already exists: choose another name, or --overwrite")
    if not file.parent.is_dir():
        raise InputError(f"the folder {file.parent} does not exist")
    if file.suffix.lower() == ".onnx" and importlib.util.find_spec("onnxscript") is None:
        raise InputError("an .onnx file needs its packages: pip install onnx onnxscript")


def tokenizer_beside(file: Path) -> Path:
    """Where the tokenizer of an exported classifier of texts lies."""
    return file.with_suffix(".tokenizer.json")


def export(
    classifier: Classifier, file: Path, *, confidence: bool = False, overwrite: bool = False
) -> None:
    """Writes a file that runs without clkernels, with the class names and what input it takes."""
    tokenizer, beside = classifier.form.tokenizer, tokenizer_beside(file)
    rules = tokenizer["rules"].encode() if tokenizer else b""
    if rules and beside.exists() and not overwrite and beside.read_bytes() != rules:
        raise InputError(f"{beside} already exists: choose another name, or --overwrite")
    module = WithConfidence(classifier) if confidence else classifier
    program = _traced(module, classifier.example(), free_sides=2 if rules else 1)
    if rules:
        write_whole(beside, lambda stream: stream.write(rules))
    notes = {"class_names": classifier.class_names, "input": classifier.input_description()}
    if file.suffix.lower() == ".pt2":
        extra = {f"{key}.json": json.dumps(value) for key, value in notes.items()}
        write_whole(file, lambda stream: torch.export.save(program, stream, extra_files=extra))
        return
    outputs = ["probabilities", "confidence"] if confidence else ["probabilities"]
    converted = torch.onnx.export(
        program, verbose=False, input_names=["samples"], output_names=outputs
    )
    assert converted is not None
    converted.model.metadata_props.update({key: json.dumps(value) for key, value in notes.items()})
    if checkpoint.size_of([program.state_dict, program.constants]) < _MOST_ONNX_BYTES:
        write_whole(file, lambda stream: stream.write(converted.model_proto.SerializeToString()))
        return
    try:
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            converted.save(Path(folder, file.name), external_data=True)
            for part in sorted(Path(folder).iterdir(), reverse=True):  # the weights first
                part.replace(file.with_name(part.name))
    except OSError as error:
        raise StorageError(f"cannot write {file}: {error.strerror}") from error


@torch.no_grad()
def _traced(
    module: torch.nn.Module, example: torch.Tensor, free_sides: int
) -> torch.export.ExportedProgram:
    sides = dict.fromkeys(range(free_sides), torch.export.Dim.DYNAMIC)
    try:
        program = torch.export.export(module, (example,), dynamic_shapes=(sides,))
        return program.run_decompositions(ck.export_decompositions())
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"torch.export cannot trace this model or method: {cause}") from error
