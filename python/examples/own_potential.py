"""A new method from a potential: DER++, with a distance that forgives an outlying logit."""

from torch import Tensor

import clkernels as ck
import cltrain


class SmoothNorm(ck.objective.Potential):
    """Φ = Σ √(c² + z²): like a square for small logits, and like an absolute value for large."""

    def value(self, points: Tensor) -> Tensor:
        return (25 + points.square()).sqrt().sum(-1)


def main() -> float:
    terms = [
        cltrain.Term(SmoothNorm(), "logits", weight=0.3),
        cltrain.Term(ck.objective.NegativeEntropy(), "labels", weight=0.5),
    ]
    return float(cltrain.run(terms=terms, epochs=3)["summary"]["task_il"])


if __name__ == "__main__":
    print(f"Task-IL accuracy: {main():.1f}%")
