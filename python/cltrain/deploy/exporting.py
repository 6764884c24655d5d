"""Writing a classifier as a file that runs without clkernels."""

import importlib.util
import json
import tempfile
from pathlib import Path

import torch

import clkernels as ck
from cltrain.deploy.classifier import Classifier, WithConfidence
from cltrain.errors import InputError, StorageError
from cltrain.store import checkpoint
from cltrain.store.folder import write_whole

# One ONNX file holds at most 2 GiB. Larger weights go to FILE.data beside it.
_MOST_ONNX_BYTES = 2_000_000_000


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


def write(classifier: Classifier, file: Path, *, confidence: bool = False) -> None:
    """Writes it for any batch size, with the class names and a description of its input."""
    program = _traced(
        WithConfidence(classifier) if confidence else classifier, classifier.example()
    )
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
def _traced(module: torch.nn.Module, example: torch.Tensor) -> torch.export.ExportedProgram:
    batch = torch.export.Dim.DYNAMIC
    try:
        program = torch.export.export(module, (example,), dynamic_shapes=({0: batch},))
        return program.run_decompositions(ck.export_decompositions())
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"torch.export cannot trace this model or method: {cause}") from error
