"""Writing a classifier as a file that runs without clkernels."""

import importlib.util
import json
from pathlib import Path

import torch

import clkernels as ck
from cltrain.classifier import Classifier
from cltrain.errors import InputError
from cltrain.output import storage

_CLASS_NAMES = "class_names"


def check_target(file: Path, *, overwrite: bool) -> None:
    """Refuses a file that could not be written, before the run is loaded."""
    if file.suffix.lower() not in (".pt2", ".onnx"):
        raise InputError(f"{file} must end in .pt2, for torch.export, or in .onnx")
    if file.exists() and not overwrite:
        raise InputError(f"{file} already exists: choose another name, or --overwrite")
    if not file.parent.is_dir():
        raise InputError(f"the folder {file.parent} does not exist")
    if file.suffix.lower() == ".onnx" and importlib.util.find_spec("onnxscript") is None:
        raise InputError("an .onnx file needs its packages: pip install onnx onnxscript")


def write(classifier: Classifier, file: Path) -> None:
    """Writes it for any batch size, with the class names as a JSON list."""
    program, names = _traced(classifier), json.dumps(classifier.class_names)
    if file.suffix.lower() == ".pt2":
        extra = {f"{_CLASS_NAMES}.json": names}
        storage.write(file, lambda stream: torch.export.save(program, stream, extra_files=extra))
        return
    labels = {"input_names": ["samples"], "output_names": ["probabilities"]}
    converted = torch.onnx.export(program, verbose=False, **labels)  # type: ignore[arg-type]
    assert converted is not None
    converted.model.metadata_props[_CLASS_NAMES] = names
    storage.write(file, lambda stream: stream.write(converted.model_proto.SerializeToString()))


@torch.no_grad()
def _traced(classifier: Classifier) -> torch.export.ExportedProgram:
    batch = torch.export.Dim.DYNAMIC
    try:
        program = torch.export.export(
            classifier, (classifier.example(),), dynamic_shapes=({0: batch},)
        )
        return program.run_decompositions(ck.export_decompositions())
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"torch.export cannot trace this model or method: {cause}") from error
