"""The settings of the whole runs that are compared. Their default sizes suit one CPU thread."""

from typing import NamedTuple

VIT = "vit_base_patch16_224.augreg_in21k_ft_in1k"
# DER++'s weights.
ALPHA, BETA = 0.1, 0.5
# A task's components in each of the first blocks, and a prompt's length.
COMPONENTS, LAYERS, LENGTH = 10, 5, 8
# KOPPA's basis and router.
ENERGY, QUERIES, PROTOTYPES, TEMPERATURE, POSITIVE = 0.975, 200, 100, 0.05, 0.6
# The padding before a random crop, and the samples that are scored at a time.
PADDING, SCORING_BATCH = 4, 256


class Case(NamedTuple):
    """One run. It learns the data's first `classes` classes, and the first samples of each."""

    method: str
    model: str
    classes: int
    tasks: int
    train_per_class: int
    test_per_class: int
    batch_size: int = 32
    """New samples in a step, and samples in each replayed batch."""
    lr: float = 0.03
    epochs: int = 1
    buffer_size: int = 500
    augment: bool = True
    image_size: int = 224
    """For a ViT."""
    weights: str = "pretrained"
    """For a ViT: pretrained or random."""

    @property
    def has_prompts(self) -> bool:
        return self.method in ("coda", "koppa")

    def shortened(self) -> "Case":
        """About two steps of the first task, to warm a process up."""
        classes = self.classes // self.tasks
        samples = min(self.train_per_class, max(1, 2 * self.batch_size // classes))
        return self._replace(
            classes=classes, tasks=1, epochs=1, train_per_class=samples, test_per_class=1
        )


CASES = {
    "derpp": Case("derpp", "resnet18", 4, 2, 160, 50),
    "er": Case("er", "slim-resnet18", 10, 5, 120, 24, batch_size=10),
    "icarl": Case(
        "icarl", "resnet32", 4, 2, 192, 50, batch_size=128, lr=0.3, epochs=2, buffer_size=128
    ),
    "koppa": Case("koppa", VIT, 4, 2, 2, 1, batch_size=4, lr=1e-3),
    "coda": Case("coda", VIT, 4, 2, 2, 1, batch_size=4, lr=1e-3),
    # These two are meant for MNIST.
    "er-mlp": Case("er", "mlp", 10, 5, 1600, 1000, augment=False),
    "derpp-mlp": Case("derpp", "mlp", 10, 5, 1600, 1000, augment=False),
}
