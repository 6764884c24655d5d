from . import errors, methods
from .data.samples import Samples
from .data.tasks import Task
from .deploy.trained import Trained, load
from .errors import DivergedError, InputError, Notice, RunError
from .methods.unified import Term
from .models.network import Network, Outputs
from .models.text_tower import TextTower
from .runner import run
from .strategy.base import FEATURE_BATCH, Plugin, Stage, Strategy, StrategyContext
from .strategy.fisher import fisher_batches
from .strategy.step import Step, assembled
from .strategy.terms import (
    Batch,
    LossTerm,
    Pick,
    all_samples,
    from_targets,
    from_teacher,
    from_uniform,
    new_samples,
    two_views,
)

__all__ = [
    "FEATURE_BATCH",
    "Batch",
    "DivergedError",
    "InputError",
    "LossTerm",
    "Network",
    "Notice",
    "Outputs",
    "Pick",
    "Plugin",
    "RunError",
    "Samples",
    "Stage",
    "Step",
    "Strategy",
    "StrategyContext",
    "Task",
    "Term",
    "TextTower",
    "Trained",
    "all_samples",
    "assembled",
    "errors",
    "fisher_batches",
    "from_targets",
    "from_teacher",
    "from_uniform",
    "load",
    "methods",
    "new_samples",
    "run",
    "two_views",
]
