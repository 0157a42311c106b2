"""The records in results.json. These dataclasses define the stored format, so a new field needs a default."""

from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from bench.config.recipe import Recipe
from bench.config.specs import ModelSpec, Overrides, Phase
from bench.storage.checkpoints import Fingerprint
from bench.storage.data_info import DataInfo
from bench.storage.figures import Chart, Table
from bench.storage.serialization import Sparse, WithoutNulls
from bench.storage.status import OK, Outcome, Status


@dataclass(frozen=True)
class LayerStats:
    name: str
    type: str
    params: int


class ModelFamily(StrEnum):
    MLP = "mlp"
    CNN_WITH_BATCH_NORM = "cnn_with_batch_norm"
    CNN_WITHOUT_BATCH_NORM = "cnn_without_batch_norm"
    DEPTHWISE = "depthwise"
    TOKEN_BASED = "token_based"
    OTHER = "other"

    @property
    def is_convolutional(self) -> bool:
        return self in (ModelFamily.CNN_WITH_BATCH_NORM, ModelFamily.CNN_WITHOUT_BATCH_NORM, ModelFamily.DEPTHWISE)


@dataclass(frozen=True)
class ArchitectureInfo:
    """The properties of a model's architecture that determine its recipe."""

    family: ModelFamily = ModelFamily.OTHER
    # Width of the linear layer that is the only consumer of the flattened image, or 0 if there is none.
    whitened_units: int = 0
    can_shrink: bool = False  # Whether the model can also train on lower-resolution images.
    has_batch_norm: bool = False
    depth: int = 0  # Number of convolutional and linear layers.
    is_wide: bool = False  # Whether the FLOPs of the Muon update would far exceed those of the model.
    is_trained: bool = False  # Whether the initial weights are pretrained.
    # Weight shapes of the linear layers that support low-rank factorization.
    hidden_shapes: list[tuple[int, int]] = field(default_factory=list)


@dataclass(frozen=True)
class ModelStats:
    """The parameter count, FLOPs and architecture of a model instance."""

    name: str  # ID of the model instance.
    model: str
    status: Status
    spec: Sparse[ModelSpec] = None
    input_shape: list[int] = field(default_factory=list)
    # Digest of the model's source files at the start of the run. It identifies the model version in trial digests.
    code: str = ""
    syntax: str = ""  # Digest of the source files, ignoring comments, docstrings and formatting.
    params: int | None = None
    flops: int | None = None  # Forward FLOPs per sample; a multiply-add counts as 2.
    train_flops: int | None = None  # Forward and backward FLOPs per sample.
    layers: list[LayerStats] = field(default_factory=list)
    description: str = ""
    note: str = ""
    bands: dict[str, tuple[float, float]] = field(default_factory=dict)  # Expected accuracy range, by dataset.
    structure: ArchitectureInfo = field(default_factory=ArchitectureInfo)
    # The parameter count, excluding frozen parameters and those removed by whitening and low-rank factorization.
    trained_params: int | None = None
    uncounted: list[str] = field(default_factory=list)  # Operations that `flops` does not include.
    altered: str = ""  # Modifications relative to the model zoo's architecture of the same name.
    warnings: list[str] = field(default_factory=list)
    unsavable: str = ""  # Reason why the model cannot be saved to a checkpoint, if any.
    # Fingerprints of the untrained model. If the list is empty, only the `code` and `syntax` digests identify the
    # model.
    fingerprints: list[Fingerprint] = field(default_factory=list)

    @property
    def is_pretrained(self) -> bool:
        return self.structure.is_trained or bool(self.spec and self.spec.pretrained)

    @property
    def label(self) -> str:
        """The display name of the model."""
        tags = {"altered": self.altered, "pretrained": self.is_pretrained and "+pretrained" not in self.model}
        suffix = ", ".join(tag for tag, applies in tags.items() if applies)
        return f"{self.model} ({suffix})" if suffix else self.model

    @property
    def arguments(self) -> Overrides:
        return self.spec.arguments if self.spec else {}

    def matches_source(self, code: str, syntax: str) -> bool:
        return code == self.code or (bool(syntax) and syntax == self.syntax)


@dataclass(frozen=True)
class ReplicateTiming:
    """The timings of one benchmark in one replicate (a run in new processes), in seconds."""

    step_seconds: float  # Step time, aggregated over `blocks`.
    blocks: list[float]  # Time per step in each block.
    calls_per_block: int
    latencies: list[float]  # Times of individual steps.
    began: float = 0.0  # Start as Unix time. Timings with equal values were measured interleaved.
    references: dict[str, float] = field(default_factory=dict)  # Step time of each reference workload.


class BatchLimit(StrEnum):
    """The limit that ended the search for a batch size that saturates the GPU."""

    THROUGHPUT = "throughput"
    MEMORY = "memory"
    INPUT_SIZE = "input size"
    ERROR = "error"


@dataclass(frozen=True)
class _BenchmarkRecordBase:
    name: str
    network: str  # ID of the model instance.
    model: str
    phase: Phase
    mode: str
    batch_size: int
    status: Status


@dataclass(frozen=True)
class BenchmarkResult(_BenchmarkRecordBase):
    hardware: str = ""
    dtype: str | None = None
    rounds: list[ReplicateTiming] = field(default_factory=list)  # One timing per replicate.
    peak_memory_bytes: int | None = None
    peak_flops_per_s: float | None = None  # Measured matrix multiplication throughput at `dtype`.
    compile_seconds: float | None = None
    compile_cache: str | None = None  # The state of the compile cache: "cold" or "warm".
    graph_breaks: int | None = None
    # Maximum difference from the fp32 output, relative to the largest output.
    output_error: float | None = None
    batch_limit: BatchLimit | None = None
    notes: list[str] = field(default_factory=list)
    setting: Overrides = field(default_factory=dict)  # Swept recipe fields that affect the step time.
    # Nominal confidence level that yields a 95% interval after correcting for the interim analyses.
    confidence: float = 0.95
    memory_format: str | None = None
    threads: int | None = None
    allocator: str | None = None  # The malloc configuration.
    optimizer: str | None = None  # The optimizer's name; None in the inference phase.


@dataclass(frozen=True)
class LayerCost:
    """The cost of one module, excluding the modules that it calls."""

    name: str
    type: str
    output_shape: list[int]
    params: int
    flops: int  # Forward FLOPs per sample.
    weight_bytes: int  # Size of the parameters and buffers.
    activation_bytes: int  # Total memory allocated by the forward pass.
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds

    @property
    def memory_bytes(self) -> int:
        return self.weight_bytes + self.activation_bytes


@dataclass(frozen=True)
class ProfileRecord(_BenchmarkRecordBase):
    """The step time of a benchmark, broken down by layer and by stage."""

    # Model arguments and the swept recipe fields of the benchmark.
    setting: Overrides = field(default_factory=dict)
    layers: list[LayerCost] = field(default_factory=list)
    # Seconds spent in the data, forward, backward and optimizer stages.
    stages: dict[str, float] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())


@dataclass(frozen=True)
class EpochRecord:
    train_loss: float
    val_loss: float
    val_score: float
    seconds: float  # Elapsed time since the start of the trial.


@dataclass(frozen=True)
class LayerSignal:
    """The RMS of a layer's output and of the loss gradient with respect to that output, before training."""

    activation: float
    gradient: float


class Perturbation(StrEnum):
    """A transformation of the test images under which robustness is measured."""

    NONE = "none"
    TRANSLATE_1 = "translate_1"
    TRANSLATE_2 = "translate_2"
    TRANSLATE_4 = "translate_4"
    HFLIP = "hflip"
    ROTATE_15 = "rotate_15"
    ROTATE_90 = "rotate_90"
    GAUSSIAN_NOISE = "gaussian_noise"
    HALF_CONTRAST = "half_contrast"


@dataclass(frozen=True)
class Score:
    value: float
    group_means: list[float]


@dataclass(frozen=True)
class ScoreDetails:
    """A detailed breakdown of the test score."""

    samples: int
    # Group means of the per-sample metric values, used for paired comparisons between models.
    group_means: list[float]
    train_samples: int  # Number of samples used to compute `train_score`.
    others: dict[str, Score] = field(default_factory=dict)  # Scores of the secondary metrics, by metric name.
    # Scores of the dummy baseline (the best constant prediction), by metric name.
    dummy_scores: dict[str, Score] = field(default_factory=dict)
    # `hits` through `calibration` are set only for classification.
    hits: str | None = None  # Base64-encoded bit mask of the correctly classified samples.
    top5: float | None = None
    class_samples: list[int] | None = None
    class_right: list[int] | None = None  # Number of correct predictions per class.
    confusions: list[tuple[int, int, int]] | None = None  # Tuples of (true class, predicted class, count).
    # Tuples of (sample count, mean confidence, accuracy), one per bin.
    calibration: list[tuple[int, float, float]] | None = None
    # `true` and `predicted` are set only for regression: the targets and predictions of a subsample of the test rows.
    true: list[float] | None = None
    predicted: list[float] | None = None
    # Accuracy by perturbation, and the number of images it was measured on. Both are set only for image datasets.
    perturbed_scores: dict[Perturbation, float] | None = None
    perturbed_samples: int | None = None


@dataclass(frozen=True, kw_only=True)
class PlannedTrial:
    """The fields of a trial's record that are known before training."""

    name: str
    model: str
    dataset: str
    metric: str
    # Digest of all inputs that determine the score: data, code, arguments, recipe, seed and fold.
    digest: str = ""
    network: str = ""  # ID of the model instance; empty if the model is not a neural network.
    seed: int = 0
    fold: int | None = None
    setting: Overrides = field(default_factory=dict)  # Values that identify the trial in a sweep or a study.
    recipe: Sparse[Recipe] = None  # A neural network's hyperparameters. Training stores the values that it used.
    recipe_source: str = ""
    arguments: Overrides = field(default_factory=dict)  # The hyperparameters of a non-neural estimator.
    params: int | None = None

    @property
    def is_network(self) -> bool:
        """Whether the model is a neural network. Other estimators have no recipe, model stats or learning curve."""
        return bool(self.network)

    def to_failure(self, status: Status) -> "TrialFailure":
        """Return the record of this trial's failure, which keeps the training log but no score."""
        names = {item.name for item in fields(TrialFailure)}
        values: dict[str, Any] = vars(self) | {"status": status}
        return TrialFailure(**{name: value for name, value in values.items() if name in names})


@dataclass(frozen=True, kw_only=True)
class TrialLog(PlannedTrial):
    """A planned trial with the details that training logs, whether or not it succeeds."""

    status: Status = OK
    hardware: str = ""
    mode: str | None = None
    dtype: str | None = None
    trained_params: int | None = None
    peak_memory_bytes: int | None = None
    curve: list[EpochRecord] = field(default_factory=list)
    layer_probe: list[LayerSignal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        """Whether the trial succeeded or diverged. Any other outcome is retried when the run resumes."""
        return self.status.outcome in (Outcome.OK, Outcome.DIVERGED)


@dataclass(frozen=True, kw_only=True)
class TrialFailure(TrialLog):
    """A trial that has no score. `status` gives the reason."""

    train_seconds: float | None = None  # The training time up to the divergence, if the trial diverged.


@dataclass(frozen=True, kw_only=True)
class ValidatedTrial(TrialLog):
    """A trained model with its validation results. A trial of a hyperparameter search ends here."""

    train_seconds: float
    val_score: float | None  # None only for the gradient boosting of format 1, which used no validation split.
    val_loss: float | None = None  # Loss of the selected checkpoint after temperature scaling.
    best_epoch: int | None = None
    temperature: float | None = None  # Calibration temperature that the logits are divided by.
    # Failure of the optimized mode, if the trial was retried with the eager reference implementation.
    fallback: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrialResult(ValidatedTrial):
    """A trained model with its test results."""

    test_score: float
    train_score: float  # Score of the selected checkpoint on unaugmented training samples.
    test: WithoutNulls[ScoreDetails]
    weight_norm: float | None = None


def _get_record_tag(record: Any) -> str:
    """Return the tag that selects the type of a trial `record`, which is a dataclass or its JSON form."""
    outcome = record["status"]["outcome"] if isinstance(record, dict) else record.status.outcome
    return "success" if outcome == Outcome.OK else "failure"


_TaggedFailure = Annotated[TrialFailure, Tag("failure")]
TrialRecord = Annotated[Annotated[TrialResult, Tag("success")] | _TaggedFailure, Discriminator(_get_record_tag)]
SearchTrialRecord = Annotated[
    Annotated[ValidatedTrial, Tag("success")] | _TaggedFailure, Discriminator(_get_record_tag)
]
TrialOutcome = ValidatedTrial | TrialFailure  # The record of either type of trial.


@dataclass(frozen=True)
class SearchRecord:
    """The result of the recipe search for one model on one fold. Its trials are in `Results.search_trials`."""

    name: str
    model: str
    fold: int | None
    winner: int | None  # Index of the best candidate, which is then trained in full.
    importances: dict[str, float]  # Importance by hyperparameter; the values sum to 1.


@dataclass(frozen=True)
class Environment:
    hardware: str
    device: str
    threads: int
    memory_gb: int
    amp_dtype: str | None
    tf32: bool
    system: str
    versions: dict[str, str]


@dataclass(frozen=True)
class StudyRecord:
    """The content of a study's report, stored so that it can be rendered without the study's code."""

    name: str
    title: str  # The research question.
    method: str  # The experimental setup.
    findings: list[str]  # The first finding is the conclusion.
    charts: list[Chart]  # The first chart is rendered next to the conclusion.
    tables: list[Table]
    claim: str = ""
    source: str = ""  # Citation of the original experiment.
    notes: list[str] = field(default_factory=list)  # Details of the experimental setup.


@dataclass
class Results:
    command: str
    created: str
    environment: Environment
    # Option values that a command must match to resume this run. They are used only for that comparison.
    identity: dict[str, object]
    datasets: dict[str, DataInfo] = field(default_factory=dict)
    sizes: dict[str, ModelStats] = field(default_factory=dict)  # Stats by model instance ID.
    cases: dict[str, BenchmarkResult] = field(default_factory=dict)  # Benchmark results by name.
    trials: dict[str, TrialRecord] = field(default_factory=dict)
    profiles: dict[str, ProfileRecord] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # Reasons why requested results are missing.
    study: StudyRecord | None = None
    searches: dict[str, SearchRecord] = field(default_factory=dict)
    search_trials: dict[str, SearchTrialRecord] = field(default_factory=dict)

    @property
    def failures(self) -> list[str]:
        messages = [f"{record.model}: {record.status}" for record in self._list_failed_records()]
        return list(dict.fromkeys([*self.problems, *messages]))

    @property
    def tracebacks(self) -> dict[str, str]:
        """The first traceback of each failed model."""
        traceback_by_model: dict[str, str] = {}
        for record in self._list_failed_records():
            if record.status.traceback:
                traceback_by_model.setdefault(record.model, record.status.traceback)
        return traceback_by_model

    def _list_failed_records(self) -> list[ModelStats | BenchmarkResult | ProfileRecord | TrialRecord]:
        records: list[ModelStats | BenchmarkResult | ProfileRecord | TrialRecord] = [
            *self.sizes.values(),
            *self.cases.values(),
            *self.profiles.values(),
            *self.trials.values(),
        ]
        return [record for record in records if record.status.is_failure]
