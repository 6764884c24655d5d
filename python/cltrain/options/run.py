"""The options of a run, in groups. Each field is a flag, and the text below it is its help.

A part of a run is given the group that concerns it. `Config` is their sum, so the flags are flat.
A method has options of its own.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from cltrain.options.fields import Count, Fraction, Positive, Share, Size, Weight
from cltrain.options.scored_tasks import ScoredTasks

Curvature = Literal["diagonal", "kfac", "ekfac"]
FisherKind = Literal["sampled", "empirical", "weighted", "exact"]
Seed = Annotated[int, "between 0 and 2^63", lambda value: 0 <= value < 1 << 63]
Unit = Annotated[float, "between 0 and 1", lambda value: 0 <= value <= 1]
Policy = Literal[
    "crop-flip",
    "brightness",
    "resized-crop",
    "resized-crop-brightness",
    "contrastive",
    "autoaugment",
    "randaugment",
    "trivialaugment",
    "augmix",
]
Side = Annotated[int, "between 1 and 4096", lambda value: 1 <= value <= 4096]

BUILT_IN_MODELS = "mlp", "identity", "convnet", "alexnet", "resnet18", "slim-resnet18", "resnet32"


@dataclass(frozen=True)
class MethodChoice:
    """What learns, and from which seed."""

    method: str = "derpp"
    """The continual-learning method: a name, or your own class as my_file:MyClass. A pretrained
    model gets ncm, or ranpac for texts, unless an option such as --epochs asks for steps."""
    add: tuple[str, ...] = ()
    """Plug-ins for the method: pronc, cpr, ova for a prompt method, or my_file:MyPlugin."""
    refresh: Literal["none", "diagonal", "kfac", "ekfac"] = "none"
    """Refresh learning: none, diagonal, kfac or ekfac. With no method or preset: diagonal."""
    preset: str | None = None
    """Published settings. Any flag given beside it wins."""
    seed: Seed = 0
    """Seeds the weights, the order of the samples, replay and noise."""


@dataclass(frozen=True)
class SourceOptions:
    """Where the data lies, and how it is read."""

    dataset: str = "fashion-sample"
    """fashion-sample (built in), mnist, fashion-mnist, cifar10, cifar100, tiny-imagenet,
    mini-imagenet, imagenet-r, domainnet; or an npz file, an image folder or a CSV manifest; or
    texts, as a CSV or JSONL file, a folder of such files, or folders of .txt files."""
    text_column: str | None = None
    """The heading of a table's column of texts. If not given: text, sentence or the like."""
    label_column: str | None = None
    """The heading of a table's column of labels. If not given: label, class or the like."""
    data_dir: str = "~/.cache/clkernels"
    """Where a named data set lies or is downloaded to; or a folder of MNIST's four .gz files."""
    stream: bool | None = None
    """Read image files or a Dataset a batch at a time. If not given: where they are too large."""
    workers: Size | None = None
    """Processes that read streamed batches ahead. If not given: up to 8 for image files that feed
    a GPU, and otherwise none."""


@dataclass(frozen=True)
class TaskOptions:
    """Which samples are used, and how they are cut into tasks."""

    train_per_class: Count | None = None
    """Keep only the first so many training samples of each class."""
    test_per_class: Count | None = None
    """Keep only the first so many test samples of each class."""
    validation: Fraction = 0.0
    """Hold out this share of the training samples, and score on it in place of the test set."""
    tasks: tuple[Count, ...] = (5,)
    """The number of tasks, or each task's number of classes, as in 3,2,5. If not given: those of
    a manifest, or else up to five of at least two classes."""
    increment: Count | None = None
    """New classes in each task, with any remainder last. It takes the place of --tasks."""
    base_classes: Size = 0
    """With --increment, the first task's classes. 0 gives it as many as the others."""
    class_order: tuple[str, ...] = ()
    """All class names, in the order to learn them, as in cat,dog,bird. If not given: sorted."""
    class_seed: Seed | None = None
    """Shuffle the order of the classes with this seed."""
    scenario: Literal["classes", "permuted", "rotated", "blurry", "si-blurry"] = "classes"
    """classes gives each task new classes. permuted and rotated change the images instead. blurry
    spreads some classes over all tasks, and si-blurry does so in tasks of random sizes."""
    disjoint: Unit = 0.5
    """In a blurry scenario, the share of the classes that lie in one task."""
    blur: Unit = 0.1
    """In a blurry scenario, the share of the other classes' samples that go to all tasks."""
    imbalance: Share = 1.0
    """A long tail: the smallest class keeps this share of the largest one's training samples."""
    imbalance_order: Literal["ordered", "shuffled"] = "ordered"
    """ordered learns the largest class first. shuffled sizes the classes in sorted order, so that
    --class-seed mixes them."""
    shots: Count | None = None
    """After the first task, keep only so many training samples of each class."""

    @property
    def changes_domain(self) -> bool:
        """Whether each task has all classes, in images of its own kind."""
        return self.scenario in ("permuted", "rotated")

    @property
    def is_blurry(self) -> bool:
        """Whether some classes are spread over all tasks."""
        return self.scenario in ("blurry", "si-blurry")


@dataclass(frozen=True)
class DataOptions(TaskOptions, SourceOptions):
    """All that decides the samples of a run's tasks."""


@dataclass(frozen=True)
class InputOptions:
    """How a stored sample becomes the model's input."""

    augment: bool | None = None
    """Random crops. If not given: on for colour images, unless --freeze."""
    flip: bool | None = None
    """Whether augmentation also mirrors images. If not given: only for a named data set, a preset
    or --augment-policy crop-flip."""
    augment_policy: Policy = "crop-flip"
    """crop-flip; brightness, which adds a change of brightness; resized-crop;
    resized-crop-brightness, which has both; contrastive, which adds colour jitter to a resized
    crop; or one of torchvision's four policies."""
    crop_padding: Size | None = None
    """Pixels added on each side before a random crop. If not given: an eighth of the side."""
    crop_area: Share = 0.08
    """The least share of the area that a resized crop keeps."""
    crop_share: Share = 1.0
    """Without augmentation, keep this central share of each side, and resize it. If not given: a
    pretrained model's own."""
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    """How images are resized. If not given: as a pretrained model's own preprocessing does."""
    aspect: Literal["crop", "stretch"] | None = None
    """How an oblong image is made square. If not given: as a pretrained model's own preprocessing
    does, or else files are cropped and arrays stretched."""
    standardize: bool | None = None
    """Zero mean and unit variance in each channel or column. If not given: on for colour images,
    and for a built-in model on feature vectors."""
    mean: tuple[float, ...] = ()
    """Each channel's mean, to standardize by. If not given: the model's, or the first task's."""
    std: tuple[Positive, ...] = ()
    """Each channel's standard deviation, to go with --mean."""


@dataclass(frozen=True)
class ModelOptions:
    """The model, and which of its weights train."""

    model: str = "mlp"
    """mlp, identity, convnet, alexnet, resnet18, slim-resnet18, resnet32, a timm name, a hub name,
    a folder, or package.module:factory. If not given, photos get facebook/dinov2-small, texts get
    sentence-transformers/all-MiniLM-L6-v2, and feature vectors get identity under a method on
    frozen features."""
    max_tokens: Count | None = None
    """Read only so many tokens of each text. If not given: as the encoder does, but at most 512."""
    mask_padding: bool | None = None
    """Hide the padding of token ids from a transformers model. If not given: on."""
    weights: str = "pretrained"
    """For a model from timm, the hub or a folder: pretrained, random, or a file."""
    image_size: Side | None = None
    """Resize images to this many pixels a side. If not given: a pretrained model's own size."""
    freeze: bool = False
    """Train only the model's head. Without augmentation, features are then computed only once."""
    lora: Count | None = None
    """Freeze the model, and train its head and LoRA adapters of this rank. It needs peft."""


@dataclass(frozen=True)
class TrainingOptions:
    """A task's steps, and the optimizer that takes them."""

    epochs: Count = 5
    """Passes over each task."""
    steps: Count | None = None
    """Steps of each task, whatever its size, in place of --epochs."""
    heads: Literal["shared", "per-task"] = "shared"
    """shared trains one softmax over all classes. per-task trains each sample's own task's."""
    optimizer: Literal["sgd", "adam", "adamw", "natural"] = "sgd"
    """sgd, adam, adamw, or natural for natural-gradient descent."""
    lr: Positive = 0.03
    """The learning rate."""
    backbone_lr: Positive | None = None
    """The learning rate of all the model's weights but the head's. If not given: --lr, but at
    most 1e-5 for a pretrained model."""
    schedule: Literal[
        "constant", "intra-task", "continuous", "cosine", "quarter-cosine", "restarts"
    ] = "constant"
    """constant, cosine, or lr / t: t counts a task's steps (intra-task) or all (continuous).
    quarter-cosine is CODA-Prompt's. restarts is seven cosine cycles of doubling length."""
    warmup: Weight = 0.0
    """Epochs of each task over which the learning rate rises linearly."""
    milestones: tuple[Count, ...] = ()
    """After these epochs of each task the learning rate falls, as in 35,45."""
    milestone_factor: Share = 0.1
    """The factor on the learning rate at each milestone."""
    first_epochs: Count | None = None
    """The first task's epochs. If not given: --epochs."""
    first_lr: Positive | None = None
    """The first task's learning rate. If not given: --lr."""
    first_milestones: tuple[Count, ...] = ()
    """The first task's milestones. If not given: --milestones."""
    first_weight_decay: Weight | None = None
    """The first task's weight decay. If not given: --weight-decay."""
    momentum: Fraction = 0.0
    """SGD's momentum."""
    nesterov: bool = False
    """Use Nesterov's form of the momentum."""
    weight_decay: Weight = 0.0
    """The optimizer's weight decay."""
    batch_size: Count = 32
    """New samples in a step."""
    accumulate: Count = 1
    """Average the gradients of so many batches, each with its own replay, in one step."""
    steps_per_batch: Count = 1
    """Learn each batch so many times in a row, each time with fresh replay and augmentation. It is
    stored once, and counts as one step for --steps, the schedule and --refresh.interval."""
    clip_norm: Positive | None = None
    """Scale the whole gradient down to at most this norm."""


@dataclass(frozen=True)
class ReplayOptions:
    """The replay memory."""

    replay_size: Count | None = None
    """Samples in a replayed batch. If not given: the batch size."""
    buffer_size: Size = 500
    """Samples that the replay memory holds."""
    buffer_per_class: Count | None = None
    """For a method with a class-balanced memory: so many of each class, in place of a total."""
    replay_old_only: bool = False
    """Replay only the reservoir's samples of earlier tasks, and nothing in the first task."""


@dataclass(frozen=True)
class ScoringOptions:
    """What is measured, and when."""

    score_after: tuple[str, ...] = ("all",)
    """The tasks after which all tasks so far are scored: all, last, every N, or numbers, as in
    1,5,10. The last task is always among them. Forgetting and the averages over tasks need all."""
    forward_transfer: bool | None = None
    """Score each task before any training, and again before its own, which takes two more passes.
    If not given: on under --score-after all, for a method that can score unseen classes."""
    eval_batch_size: Count = 256
    """Samples scored at a time. It does not change the predictions."""
    eval_every: Count | None = None
    """Also score the classes seen so far after every so many training samples. That also gives
    each task's curve, the stability gap and the worst-case accuracy."""
    prequential: bool = False
    """Also score each batch of a task's first epoch before it is learned."""
    count_flops: bool = True
    """Count the FLOPs of training. Training stays the same."""
    analyze: bool = False
    """Decompose the forgetting, and measure the gradients' alignment. Training stays the same."""
    analyze_every: Count = 1
    """Measure the alignment at every so many steps."""

    @property
    def scored_tasks(self) -> ScoredTasks:
        """What --score-after says."""
        return ScoredTasks.parse(self.score_after)


@dataclass(frozen=True)
class DeviceOptions:
    """Where and in which precision a run computes."""

    device: str = "auto"
    """A torch device. auto takes a GPU where there is one."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Of the model's passes, by autocast: in steps, for features, in scoring and for predictions.
    fp16 also scales the loss. Weights, statistics and curvature stay fp32."""
    fp32_scoring: bool = False
    """Keep --precision and --tf32 to the steps, so that features and scoring are in plain fp32."""
    compile: bool = False
    """Compile the model's training passes with torch.compile."""
    channels_last: bool | None = None
    """The memory format of images and weights. If not given: on for the built-in convnets."""
    fused: bool | None = None
    """torch's fused SGD or Adam. If not given: on for a GPU."""
    graph: bool = True
    """On a GPU, capture the steps as CUDA graphs."""
    tf32: bool = True
    """On a GPU, run the fp32 products and convolutions of the model's passes on tensor cores."""
    cudnn_benchmark: bool | None = None
    """Let cuDNN time its convolutions and take the quickest. If not given: on, but for a
    deterministic run."""
    deterministic: bool = False
    """On a GPU, use only algorithms that give the same bits in each run. It is slower."""


@dataclass(frozen=True)
class CacheOptions:
    """The store of frozen features, which runs share."""

    cache: bool = True
    """Keep a pretrained model's frozen features and prompt queries for other runs."""
    cache_dir: str | None = None
    """Where the store lies. If not given: clkernels in $XDG_CACHE_HOME, or else in ~/.cache."""
    cache_size: Positive = 10.0
    """The store's limit in GiB. Past it, the models that were used longest ago make room."""


@dataclass(frozen=True)
class OutputOptions:
    """Checkpoints and logs."""

    checkpoint_every: Size | None = None
    """Epochs between checkpoints. With 0 they are written only after each task and on a signal.
    If not given: as often as costs little time."""
    tensorboard: bool = False
    """Log the loss and the accuracies to tensorboard/ in --out."""
    wandb: str | None = None
    """Log them and the options to this project of Weights & Biases."""
    mlflow: str | None = None
    """Log them and the options to this experiment of MLflow."""


@dataclass(frozen=True)
class Config(
    OutputOptions,
    CacheOptions,
    DeviceOptions,
    ScoringOptions,
    ReplayOptions,
    TrainingOptions,
    ModelOptions,
    InputOptions,
    DataOptions,
    MethodChoice,
):
    """All options of a run itself. Only what puts a run together is given them all."""


INCIDENTAL = frozenset(
    "device data_dir dataset preset stream workers eval_batch_size graph checkpoint_every "  # noqa: SIM905
    "cache cache_dir cache_size fp32_scoring "
    "tensorboard wandb mlflow tf32 cudnn_benchmark deterministic".split()
)
"""The options that change what a run learns at most by rounding. Its data goes by checksums."""

ORDER = "class_seed", "class_order"
"""The options that order the classes. Tables average over them, as they do over seeds."""

GROUPS = Config.__bases__[::-1]
"""The groups, in the order of their sections in the help."""


@dataclass(frozen=True)
class FisherOptions:
    """The options of whatever measures a Fisher after each task."""

    curvature: Curvature = "diagonal"
    """diagonal, kfac or ekfac."""
    fisher_kind: FisherKind = "sampled"
    """sampled, empirical, weighted or exact."""
    fisher_decay: Weight = 1.0
    """Factor on the old Fisher when a task's is added."""
    fisher_samples: Count | None = None
    """Samples of a task that estimate its Fisher; all of them if not given."""
    rank: Count | None = None
    """For kfac: keep only so many eigenpairs of each factor, which is quicker and smaller."""
    bf16_products: bool = False
    """For kfac and ekfac: multiply in bf16, with sums in fp32."""


@dataclass(frozen=True)
class NaturalOptions(FisherOptions):
    """The --natural.* flags."""

    alpha: Positive = 100.0
    """The step is lr times the gradient over (alpha * F + 1), with the past tasks' Fisher."""


@dataclass(frozen=True)
class RefreshOptions:
    """The --refresh.* flags. An option that is not given takes the preset's value."""

    preset: Literal["paper", "official"] = "paper"
    """paper, or official for what the authors' code does."""
    ascent_loss: Literal["whole", "current"] | None = None
    """whole: ascend on the method's loss. current: on the new samples' cross-entropy."""
    first_task: Count = 1
    """The first task that refreshes."""
    fisher_samples: Count | None = None
    """Samples of a task that estimate its Fisher; all of them if not given."""
    lr: Weight | None = None
    """Size of the ascent step."""
    damping: Positive | None = None
    """Added to the Fisher."""
    temperature: Weight | None = None
    """Strength of the noise."""
    normalize: bool | None = None
    """Rescale each tensor's gradient to the norm of its weights."""
    relative_fisher: bool | None = None
    """Divide the Fisher by its mean."""
    restore: bool | None = None
    """Descend from the original weights."""
    interval: Count | None = None
    """Refresh at every so many steps."""
    ascent_steps: Count | None = None
    """Ascents before each descent."""
    fisher_kind: FisherKind | None = None
    """sampled, empirical, weighted or exact."""
    fisher_decay: Weight | None = None
    """Factor on the old Fisher when a task's is added."""
    rank: Count | None = None
    """For kfac: keep only so many eigenpairs of each factor, which is quicker and smaller."""
    bf16_products: bool = False
    """For kfac and ekfac: multiply in bf16, with sums in fp32."""
