"""The interface that every type of model implements, with the request, samples and progress messages of a trial."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from bench.config.modes import Mode
from bench.config.recipe import Recipe
from bench.config.specs import ModelInstanceSpec, TrialSpec
from bench.data.dataset import Dataset, SeenSampleMasks
from bench.data.splits import Split, assign_interval_groups
from bench.modeling.preprocessing import Preprocessor
from bench.modeling.weights import PretrainingMetadata, get_target_names
from bench.registry.entries import ModelEntry
from bench.storage.checkpoints import Fingerprint, SampleHashes, SeenSamples, TableEncoding
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.records import PlannedTrial, TrialOutcome
from bench.storage.status import OK, Status


@dataclass(frozen=True)
class TrialRequest:
    trial: TrialSpec
    record: PlannedTrial
    dataset_directory: Path  # The dataset's cache entry.
    folds: int | None
    train_flops: int  # Forward and backward FLOPs per sample, used to select the execution mode.
    syntax_digest: str  # The digest of the model's code at planning time.
    run_directory: Path
    metric: str | None = None  # The value of --metric, or None for the task's default metric.
    use_reference_mode: bool = False  # Whether to train with the eager fp32 reference implementation.
    exposure: SeenSampleMasks | None = None  # The samples used to train or validate the run's --weights.
    fingerprints: tuple[Fingerprint, ...] = ()  # The model's fingerprints at planning time.
    status: Status = OK  # OK, or the reason why the trial cannot run.


@dataclass(frozen=True)
class OptimizedModeMessage:
    """Reports that the trial has selected `mode`, so a later failure may be caused by its optimizations."""

    mode: str


@dataclass(frozen=True)
class ProgressMessage:
    fraction: float  # The completed fraction of training, from 0 to 1.


TrialProgressCallback = Callable[[OptimizedModeMessage | ProgressMessage], None]


@dataclass(frozen=True)
class TrialSamples:
    info: DataInfo
    inputs: np.ndarray
    targets: np.ndarray
    split: Split
    encoding: TableEncoding
    test_groups: np.ndarray  # The group index of each test sample, for confidence intervals.
    dataset: Dataset
    # The samples used to train or validate the initial checkpoint.
    pretraining_samples: SeenSamples | None = None

    def hash_seen_samples(self) -> SeenSamples:
        hashes = self.dataset.hash_rows(self.encoding.columns)
        training, validation = hashes[self.split.train], hashes[self.split.val]
        if self.pretraining_samples:
            return SeenSamples(
                self.pretraining_samples.training.union(training), self.pretraining_samples.validation.union(validation)
            )
        return SeenSamples(SampleHashes.encode(training), SampleHashes.encode(validation))

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample. For tabular data, it depends on the categories in the fold's training split."""
        return tuple(self.info.input_shape) if self.info.kind is DatasetType.IMAGES else self.inputs.shape[1:]

    def get_loss_targets(self, indices: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.encoding.scale_targets(self.targets[indices]))

    def compute_score(self, outputs: np.ndarray, indices: np.ndarray) -> float:
        """Return the metric value for the samples at `indices`. `outputs` must be in the target's units."""
        return self.info.metric.compute_score(outputs, self.targets[indices])


def build_trial_samples(
    dataset: Dataset, split: Split, recipe: Recipe, pretraining: PretrainingMetadata | None = None
) -> TrialSamples:
    """Fit the encodings on the training split, and return the encoded samples.

    `pretraining` is the metadata of the trial's --weights, if that file is a checkpoint from an earlier run.
    """
    info = dataset.info
    is_table = info.kind is DatasetType.TABLE
    should_transform = is_table and recipe.inputs != "unit"
    encoding = TableEncoding()
    if not info.task.has_classes:
        encoding = (
            _fit_target_scaling(dataset.targets[split.train]) if should_transform else TableEncoding(centre=0, spread=1)
        )
    test_groups = assign_interval_groups(info.split, dataset.groups[split.test], info.folds)
    create_samples = partial(
        TrialSamples, info, targets=dataset.targets, split=split, test_groups=test_groups, dataset=dataset
    )
    pretraining_samples = pretraining.seen_samples if pretraining else None
    if not is_table:
        return create_samples(inputs=dataset.inputs, encoding=encoding, pretraining_samples=pretraining_samples)

    # Import lazily: `tabular.features` requires pandas, which image datasets do not need.
    from bench.data.tabular.features import encode_features, fit_transform_features

    if pretraining:
        features = pretraining.encoding.features or []
        inputs = encode_features(dataset.table, info.columns, features)
        # The stored scaling applies to the target that the checkpoint was trained on.
        has_stored_scale = pretraining.encoding.centre is not None and not info.task.has_classes
        if has_stored_scale and (pretraining.target_names == get_target_names(info) or not recipe.epochs):
            encoding = pretraining.encoding
    else:
        features, inputs = fit_transform_features(
            dataset.table, info, dataset.targets, split.train, power_transform=should_transform
        )
    return create_samples(
        inputs=inputs, encoding=replace(encoding, features=features), pretraining_samples=pretraining_samples
    )


def _fit_target_scaling(targets: np.ndarray) -> TableEncoding:
    return TableEncoding(centre=float(targets.mean()), spread=float(targets.std()) or 1.0)


@dataclass(frozen=True)
class ModelSource:
    """The registry entry and instance spec from which a neural network is rebuilt before its weights are loaded."""

    entry: ModelEntry
    instance_spec: ModelInstanceSpec


class FittedEstimator(Protocol):
    """A trained model with its preprocessing. The test score and `predict` both come from this interface."""

    preprocessor: Preprocessor
    encoding: TableEncoding
    temperature: float

    def predict_outputs(self, inputs: np.ndarray) -> np.ndarray:
        """Return calibrated logits for each sample, or for regression one column in the target's units."""


class Estimator(Protocol):
    """A type of model, such as a neural network or gradient-boosted trees."""

    # A neural network has model stats, a recipe and benchmarks. Any other estimator has only its arguments.
    is_network: bool

    def fit(
        self,
        request: TrialRequest,
        samples: TrialSamples,
        device: torch.device,
        elapsed_seconds: float,
        progress_callback: TrialProgressCallback,
    ) -> TrialOutcome:
        """Train and validate a model. Unless the trial is part of a search, also save it and score the test split.

        `elapsed_seconds` is the time that encoding `samples` took, which counts as training time.
        """

    def load(self, path: Path, source: ModelSource | None, mode: Mode, device: torch.device) -> FittedEstimator:
        """Load the checkpoint that `fit` wrote to `path`. `source` is None unless the model is a neural network."""
