"""A trained run as one torch module, from samples as the user gave them to class probabilities."""

import torch
from torch import Tensor, nn

from cltrain.engine.learner import Learner
from cltrain.errors import InputError
from cltrain.strategy.base import outputs_of, scores_of
from cltrain.strategy.terms import Batch


class Classifier(nn.Module):
    """`Trained.classifier`: the preprocessing, the network and the method's own classifier.

    It takes a batch of samples like those of the training data. Images may be [N, H, W, C] or
    [N, C, H, W], and grey ones also [N, H, W]. It returns probabilities of shape [N, classes].
    """

    def __init__(
        self, learner: Learner, class_names: list[str], levels: tuple[float, float] | None = None
    ) -> None:
        """`levels` are black and white as given, for images that are stored as floats in [0, 1]."""
        super().__init__()
        self.learner, self.class_names = learner, class_names
        self.levels = levels
        self.model = learner.model
        self.eval()

    def forward(self, samples: Tensor) -> Tensor:
        learner, strategy = self.learner, self.learner.strategy
        self.model.eval()
        inputs = self._as_stored(samples)
        if learner.encoder is not None:
            inputs = learner.encoder.network(learner.encoder.transform.traceable(inputs)).features
        outputs = outputs_of(strategy, Batch.unlabelled(strategy.transform.traceable(inputs)))
        return scores_of(strategy, outputs).softmax(1)

    def example(self) -> Tensor:
        """Two blank samples. Images of bytes are [N, H, W, C], as PIL and NumPy hold them."""
        like = self.learner.example
        blank = like.new_zeros(2, *like.shape[1:])
        is_image = like.dim() == 4 and like.dtype == torch.uint8
        return blank.permute(0, 2, 3, 1).contiguous() if is_image else blank

    def _as_stored(self, samples: Tensor) -> Tensor:
        like = self.learner.example
        if like.dim() == 4 and samples.dim() == 3:
            samples = samples[:, None]
        elif like.dim() == samples.dim() == 4 and samples.shape[1:] != like.shape[1:]:
            samples = samples.permute(0, 3, 1, 2)
        if self.levels is not None:
            black, white = (0, 255) if samples.dtype == torch.uint8 else self.levels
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
