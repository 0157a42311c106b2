"""The entry point that runs one trial and returns its record. Local workers and Ray both call `run_trial`."""

import importlib
import time
from pathlib import Path

import torch

from bench.data.dataset import Dataset
from bench.device import make_failure_status, preserve_torch_settings
from bench.modeling.weights import read_pretraining_metadata
from bench.storage.data_info import DatasetType
from bench.storage.records import TrialOutcome
from bench.storage.run_directory import WriteError
from bench.storage.serialization import to_dict, to_json
from bench.storage.status import Outcome, Status
from bench.training.boosting import GradientBoosting
from bench.training.estimator import (
    Estimator,
    OptimizedModeMessage,
    ProgressMessage,
    TrialProgressCallback,
    TrialRequest,
    build_trial_samples,
)
from bench.training.network import NetworkEstimator
from bench.workers.worker import ProgressCallback

# The estimators that --models selects by name. Every other model is a neural network.
NAMED_ESTIMATORS = {GradientBoosting.name: GradientBoosting()}
_PROGRESS_INTERVAL_SECONDS = 0.2


def get_estimator(model_name: str) -> Estimator:
    return NAMED_ESTIMATORS.get(model_name) or NetworkEstimator()


def run_trial(request: TrialRequest, device: torch.device, progress_callback: TrialProgressCallback) -> TrialOutcome:
    dataset = Dataset(request.dataset_directory, request.folds, request.metric, request.exposure)
    split = dataset.get_split(request.trial.fold)
    weights = request.trial.model.weights
    pretraining = read_pretraining_metadata(Path(weights.path)) if weights and weights.is_checkpoint else None
    if dataset.info.kind is DatasetType.TABLE:
        _ = dataset.table  # Exclude table loading and imports from the training time.
        importlib.import_module("bench.data.tabular.features")
        importlib.import_module("sklearn.preprocessing")
    start_time = time.perf_counter()
    samples = build_trial_samples(dataset, split, request.trial.recipe, pretraining)
    encoding_seconds = time.perf_counter() - start_time
    record = get_estimator(request.trial.model.name).fit(request, samples, device, encoding_seconds, progress_callback)
    try:
        to_json(to_dict(record))
    except ValueError as error:
        status = Status(Outcome.DIVERGED, f"the best checkpoint's weights or outputs are not finite ({error})")
        return request.record.to_failure(status)
    return record


def train_trial(request: TrialRequest, device: torch.device, progress_callback: ProgressCallback) -> TrialOutcome:
    last_message_time = time.monotonic()

    def send_throttled_progress(message: OptimizedModeMessage | ProgressMessage) -> None:
        nonlocal last_message_time
        if (
            isinstance(message, OptimizedModeMessage)
            or time.monotonic() > last_message_time + _PROGRESS_INTERVAL_SECONDS
        ):
            last_message_time = time.monotonic()
            progress_callback(message)

    try:
        with preserve_torch_settings():
            return run_trial(request, device, send_throttled_progress)
    except WriteError:
        raise
    except Exception as error:
        return request.record.to_failure(make_failure_status(error))
