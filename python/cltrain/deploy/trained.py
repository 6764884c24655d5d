"""Using what a run has learned."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cltrain.data.convert.sample_format import SampleFormat
from cltrain.data.memory_limits import needing_memory
from cltrain.data.read import unlabelled
from cltrain.data.samples import Samples
from cltrain.deploy.added_classes import AddedClasses, new_names
from cltrain.deploy.classifier import Classifier, check_export_target, export
from cltrain.distributed import Ranks
from cltrain.errors import InputError
from cltrain.models.network import Outputs
from cltrain.options import importing
from cltrain.store import checkpoint
from cltrain.strategy.base import predictions
from cltrain.training import devices, resuming
from cltrain.training.learner import Learner


class Trained:
    """What `cltrain.load` returns.

    Attributes:
        class_names: the classes of the tasks that have been learned, in that order, and then
            those of `add_classes`.
        model: the network. Many methods classify by more than its logits, so use `predict`.
        classifier: a module from a batch of samples as they were given, such as uint8 images, to
            the probabilities of `predict_proba`. It holds the preprocessing.
        results: the contents of `results.json`.
        text_column: the --text-column of its latest data set.
    """

    class_names: list[str]
    model: nn.Module
    classifier: Classifier
    results: dict[str, Any]

    def __init__(
        self, path: Path, model: nn.Module | None, device: str, classes: Mapping[str, Any] = {}
    ) -> None:
        self._classes = dict(classes)
        self._path, self._module, self._device = path, model, device
        self._added: list[str] = []
        self._restore()

    @importing.restoring_path()
    def _restore(self) -> None:
        stored, device = checkpoint.read(self._path), devices.pick(self._device)
        settings = resuming.settings_from(stored["options"], self._classes, None)
        settings = resuming.with_model(settings, stored, self._module)
        with devices.forked_random_state(device):
            state = checkpoint.on_device(stored["learner"], device)
            self._learner = Learner.restore(settings, state, self._module, Ranks())
        strategy = self._learner.strategy
        if not strategy.tasks_done:
            raise InputError(f"{self._path} has not finished a task yet: --resume it")
        self.class_names = stored["record"]["class_names"][: strategy.past_classes]
        self.model, self.results = self._learner.model.eval(), stored["results"]
        self._form = SampleFormat.restored(self._learner.example, stored["stages"][-1])
        self.text_column: str | None = stored["stages"][-1]["options"]["text_column"]
        calibration = stored["calibration"]
        if calibration is not None and self.results["status"] != "finished":
            calibration = calibration.get("interim")
        self.classifier = Classifier(self._learner, self.class_names, self._form, calibration)
        self.add_classes(self._added)

    def add_classes(self, names: Iterable[str] | str) -> None:
        """Lets a run on SigLIP or CLIP predict, and export, classes that have no photo yet.

        Such a class is the answer where its name fits an image better than every other name does.
        The run's folder stays as it is, and a name that it knows is skipped.
        """
        if not (new := new_names(names, self.class_names)):
            return
        every, classifier = [*self.class_names, *new], self.classifier
        classifier.by_names = AddedClasses(self._learner, every, classifier.near_texts)
        self.class_names = classifier.class_names = every
        self._added = every[self._learner.strategy.past_classes :]

    def predict(self, inputs: Any, *, batch_size: int | None = None) -> list[str]:
        """Each sample's class name, by the method's own classifier, among all classes.

        Args:
            inputs: image files or PIL images, or an array or tensor like the training samples.
                If the run has learned from texts, they are strings.
        """
        strategy, allowed = self._learner.strategy, [range(len(self.class_names))]

        def best(outputs: Outputs, _batch: Samples) -> Tensor:
            if self.classifier.by_names is None:
                return predictions(strategy, outputs, allowed)[0]
            return self.classifier.probabilities(outputs).argmax(1)

        found = self._by_batch(inputs, batch_size, best)
        return [self.class_names[number] for part in found for number in part.tolist()]

    def predict_proba(self, inputs: Any, *, batch_size: int | None = None) -> Tensor:
        """Probabilities [N, classes] on the CPU, for inputs as `predict` takes them.

        They are in the order of `class_names`, and rank the classes as `predict` does. The run
        has calibrated them on the samples that it was scored on.
        """
        return self.predict_with_confidence(inputs, batch_size=batch_size)[0]

    def predict_with_confidence(
        self, inputs: Any, *, batch_size: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The probabilities, and for each sample the confidence that its class is a known one.

        The confidence falls with the distance from the known classes. A threshold of 0.8 turns
        away about 7% of the right answers.
        """

        def both(outputs: Outputs, batch: Samples) -> Tensor:
            classifier = self.classifier
            vectors = batch.inputs if classifier.on_inputs else None
            parts = classifier.probabilities(outputs), classifier.confidence(outputs, vectors)
            return torch.column_stack(parts).cpu()

        none = torch.empty(0, len(self.class_names) + 1)
        found = torch.cat([none, *self._by_batch(inputs, batch_size, both)])
        return found[:, :-1].contiguous(), found[:, -1].contiguous()

    def export(
        self, file: str | os.PathLike[str], *, overwrite: bool = False, confidence: bool = False
    ) -> None:
        """Writes `classifier` as a .pt2 or .onnx file, as `clkernels export` does."""
        target = Path(file).expanduser()
        check_export_target(target, overwrite=overwrite)
        export(self.classifier, target, confidence=confidence, overwrite=overwrite)

    @torch.no_grad()
    def _by_batch(
        self, inputs: Any, batch_size: int | None, answer: Callable[[Outputs, Samples], Tensor]
    ) -> list[Tensor]:
        learner, strategy = self._learner, self._learner.strategy
        size = learner.settings.config.eval_batch_size if batch_size is None else batch_size
        if size < 1:
            raise InputError(f"batch_size must be at least 1, not {size}")
        if not len(samples := unlabelled.samples(inputs, self._form).to(strategy.device)):
            return []
        with (
            needing_memory("predicting", "Lower the batch size"),
            devices.tf32(strategy.device, False),
        ):
            samples = samples if learner.encoder is None else learner.encoder.encoded(samples)
            batches = (samples[start : start + size] for start in range(0, len(samples), size))
            return list(map(answer, strategy.outputs(samples, size), batches))

    def learn(self, dataset: Any, *, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
        """Learns more data, as `cltrain.run(continue_from=...)` does, and becomes that run."""
        from cltrain import runner  # Predicting needs none of it.

        if self._module is not None:
            options["model"] = self._module
        options.setdefault("device", self._device)
        outcome = runner.run(
            dataset=dataset, out=out, continue_from=self._path, **self._classes | options
        )
        self._path = Path(out).expanduser()
        self._restore()
        return outcome


def load(
    path: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    device: str = "auto",
    method: type | str | None = None,
    add: Any = None,
) -> Trained:
    """The latest checkpoint of a run's folder, or a checkpoint file. It needs none of the data.

    Args:
        model: a new instance, if the run was given a module from Python. It gets the weights.
        method, add: the run's own method or plug-ins, if they cannot be imported by their names.
    """
    classes = {key: given for key, given in (("method", method), ("add", add)) if given is not None}
    return Trained(Path(path).expanduser(), model, device, classes)
