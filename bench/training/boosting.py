"""The estimator for gradient-boosted trees, which uses LightGBM."""

import math
import platform
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from bench.config.declaration import declare_field, get_field_specs
from bench.config.modes import FP32, Mode
from bench.config.specs import GRADIENT_BOOSTING_NAME, Overrides, TrialSpec
from bench.device import CPU, describe_hardware
from bench.errors import UnsupportedError, format_error
from bench.modeling.preprocessing import Preprocessor
from bench.modeling.weights import read_tensors, write_tensors
from bench.storage.checkpoints import TableEncoding
from bench.storage.data_info import DataInfo
from bench.storage.records import TrialLog, TrialOutcome
from bench.storage.run_directory import get_checkpoint_path
from bench.storage.serialization import from_json, to_dict, to_json
from bench.training.estimator import ModelSource, ProgressMessage, TrialProgressCallback, TrialRequest, TrialSamples
from bench.training.evaluation import calibrate_trial, evaluate_test_split

_MODEL_TENSOR_KEY = "model.txt.zlib"  # The key of the only tensor in the checkpoint.
# Training stops after `_EARLY_STOPPING_FACTOR / learning_rate` iterations without a lower validation loss.
_EARLY_STOPPING_FACTOR = 4

# The hyperparameter ranges that --tune samples on a logarithmic scale.
_SEARCH_SPACE = {
    "num_leaves": (4, 128),
    "min_data_in_leaf": (2, 100),
    "feature_fraction_bynode": (0.2, 1.0),
    "bagging_fraction": (0.5, 1.0),
    "lambda_l2": (1e-3, 30.0),
}


@dataclass(frozen=True)
class BoostingConfig:
    """The gradient boosting hyperparameters, under LightGBM's parameter names."""

    num_iterations: int = declare_field(2000, "Maximum iterations, before early stopping.", limits=(1, 100_000))
    learning_rate: float = declare_field(0.04, "Shrinkage applied to each tree.", limits=(1e-4, 1))
    num_leaves: int = declare_field(31, "Maximum leaves per tree.", limits=(2, 4096))
    min_data_in_leaf: int = declare_field(10, "Minimum rows per leaf.", limits=(1, 1_000_000))
    feature_fraction_bynode: float = declare_field(0.5, "Fraction of features sampled per split.", limits=(0.01, 1))
    bagging_fraction: float = declare_field(0.8, "Fraction of rows sampled per tree.", limits=(0.1, 1))
    lambda_l2: float = declare_field(1e-3, "L2 penalty on the leaf values.", limits=(0, 1e9))


def import_lightgbm() -> ModuleType:
    """Import and return `lightgbm`. Raise UnsupportedError if its native library cannot be loaded."""
    try:
        import lightgbm
    except OSError as error:
        raise UnsupportedError(
            f"the native library of lightgbm cannot be loaded ({format_error(error)}). "
            "LightGBM needs OpenMP: on macOS, run `brew install libomp`"
        ) from error
    if platform.system() == "Darwin":
        # On macOS, LightGBM and torch load different OpenMP runtimes, and LightGBM's threads crash
        # (pytorch/pytorch#191933). Only this C function limits the thread count of every LightGBM call.
        lightgbm.basic._LIB.LGBM_SetMaxThreads(1)
    return lightgbm


@dataclass
class BoostingPredictor:
    serialized_model: str  # The trees in LightGBM's text format.
    encoding: TableEncoding
    temperature: float = 1.0
    # The identity transform, because `encoding` already produces the final inputs.
    preprocessor: Preprocessor = field(default_factory=Preprocessor)

    @cached_property
    def _booster(self) -> Any:
        return import_lightgbm().Booster(model_str=self.serialized_model)

    def compute_raw_outputs(self, inputs: np.ndarray) -> np.ndarray:
        """Return uncalibrated logits, or one column of scaled values for regression."""
        raw_scores = self._booster.predict(inputs, raw_score=True, num_threads=torch.get_num_threads())
        raw_scores = raw_scores.reshape(len(inputs), -1)
        is_binary = self._booster.params["objective"] == "binary"
        return np.hstack([np.zeros_like(raw_scores), raw_scores]) if is_binary else raw_scores

    def predict_outputs(self, inputs: np.ndarray) -> np.ndarray:
        return self.encoding.unscale_outputs(self.compute_raw_outputs(inputs) / self.temperature)

    def save(self, path: Path) -> None:
        compressed = bytearray(zlib.compress(self.serialized_model.encode(), level=1))
        metadata = {"table": to_json(to_dict(self.encoding)), "temperature": str(self.temperature)}
        write_tensors(path, {_MODEL_TENSOR_KEY: torch.frombuffer(compressed, dtype=torch.uint8)}, metadata)


class GradientBoosting:
    name = GRADIENT_BOOSTING_NAME
    description = "Gradient-boosted trees by LightGBM, for tables"
    is_network = False
    hyperparameters = get_field_specs(BoostingConfig)  # The hyperparameters that --set accepts.
    search_space = _SEARCH_SPACE

    @property
    def defaults(self) -> Overrides:
        return asdict(BoostingConfig())

    def scale_budget(self, arguments: Overrides, fraction: float) -> Overrides:
        """Return `arguments` with `fraction` of the iterations, and a higher learning rate to compensate."""
        config = BoostingConfig(**arguments)  # type: ignore[arg-type]
        iterations = math.ceil(config.num_iterations * fraction)
        return arguments | {"num_iterations": iterations, "learning_rate": min(config.learning_rate / fraction, 1.0)}

    def fit(
        self,
        request: TrialRequest,
        samples: TrialSamples,
        device: torch.device,
        elapsed_seconds: float,
        progress_callback: TrialProgressCallback,
    ) -> TrialOutcome:
        import_lightgbm()  # Import before `start_time`, so that the import is excluded from `train_seconds`.
        start_time = time.perf_counter() - elapsed_seconds
        trees = _train_trees(request.trial, samples, lambda fraction: progress_callback(ProgressMessage(fraction)))
        predictor = BoostingPredictor(trees, samples.encoding)
        log = TrialLog(**vars(request.record), hardware=describe_hardware(CPU, torch.get_num_threads()))
        record = calibrate_trial(log, samples, predictor.compute_raw_outputs(samples.inputs[samples.split.val]))
        record = replace(record, train_seconds=time.perf_counter() - start_time)
        if request.trial.is_search:
            return record

        predictor.temperature = record.temperature or 1.0
        path = get_checkpoint_path(request.run_directory, request.trial.name)
        predictor.save(path)
        reloaded = self.load(path, None, FP32, CPU)
        return evaluate_test_split(
            request, record, samples, lambda indices: reloaded.predict_outputs(samples.inputs[indices])
        )

    def load(self, path: Path, source: ModelSource | None, mode: Mode, device: torch.device) -> BoostingPredictor:
        tensors, metadata = read_tensors(path)
        trees = zlib.decompress(tensors[_MODEL_TENSOR_KEY].numpy().tobytes()).decode()
        return BoostingPredictor(trees, from_json(TableEncoding, metadata["table"]), float(metadata["temperature"]))


def _train_trees(trial: TrialSpec, samples: TrialSamples, progress_callback: Callable[[float], None]) -> str:
    """Return the serialized trees up to the iteration with the lowest validation loss."""
    lightgbm = import_lightgbm()
    config = BoostingConfig(**trial.model.arguments)  # type: ignore[arg-type]
    parameters = asdict(config) | _get_objective_parameters(samples.info)
    parameters |= {
        "early_stopping_round": math.ceil(_EARLY_STOPPING_FACTOR / config.learning_rate),
        "bagging_freq": 1,
        "seed": trial.seed % 2**31,
        "num_threads": torch.get_num_threads(),
        "deterministic": True,
        # Otherwise LightGBM times row-wise and column-wise histograms and selects one, which is nondeterministic.
        "force_col_wise": True,
        "verbosity": -1,
    }
    train_set, val_set = (
        lightgbm.Dataset(samples.inputs[indices], samples.get_loss_targets(indices).numpy())
        for indices in (samples.split.train, samples.split.val)
    )
    booster = lightgbm.train(
        parameters,
        train_set,
        valid_sets=[val_set],
        callbacks=[lambda state: progress_callback(state.iteration / state.end_iteration)],
    )
    return booster.model_to_string()


def _get_objective_parameters(info: DataInfo) -> dict[str, object]:
    if not info.task.has_classes:
        return {"objective": "regression"}
    return {"objective": "multiclass", "num_class": info.outputs} if info.outputs > 2 else {"objective": "binary"}
