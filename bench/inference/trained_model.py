"""Restoring a run's trained model from its checkpoints, and predicting new samples with it."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from bench.analysis.frames import Run
from bench.analysis.scores import TrialGroup, group_trials, select_best_groups
from bench.config.modes import FP32, REFERENCE_MODE
from bench.config.options import PREDICT_OPTION_NAMES, ModelReference
from bench.config.parsing import parse_options
from bench.config.specs import ModelInstanceSpec, ModelSpec, SplitStrategy
from bench.data.images.decoding import decode_images
from bench.data.tabular.features import encode_features
from bench.data.tabular.table import get_conventions
from bench.device import CPU, use_worker_settings
from bench.errors import (
    BadInputError,
    DataWarning,
    ModelChangedError,
    UnsupportedError,
    format_error,
    make_unknown_name_error,
)
from bench.inference.sources import ImageInputs, load_image_inputs, load_table_inputs
from bench.modeling.fingerprinting import find_model_change
from bench.modeling.state import use_seed
from bench.registry.entries import ModelEntry
from bench.registry.importing import compute_code_digest, compute_syntax_digest
from bench.registry.lookup import get_model_file, is_python_object, is_user_model, load_model_entry, resolve_model_spec
from bench.storage.checkpoints import is_valid_checkpoint, read_metadata
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.records import ModelStats, TrialResult
from bench.storage.run_directory import get_checkpoint_path
from bench.tasks import PredictionColumns
from bench.training.estimator import FittedEstimator, ModelSource
from bench.training.predictor import Predictor
from bench.training.trial import get_estimator

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_CHUNK_ROWS = 50_000


@dataclass(frozen=True)
class StoredModel:
    run_directory: Path
    data_info: DataInfo
    folds: list[TrialResult]
    source: ModelSource | None = None  # The entry and spec that build a neural network; None for other models.

    def load_predictor(self, record: TrialResult, device: torch.device) -> FittedEstimator:
        # Use FP32, an optimized mode, only if `record` was trained without a fallback to REFERENCE_MODE.
        mode = FP32 if record.curve and not record.fallback else REFERENCE_MODE
        path = self._require_checkpoint(record)
        with _convert_load_errors(path, record.model):
            return get_estimator(record.model).load(path, self.source, mode, device)

    def load_module(self, record: TrialResult) -> nn.Module:
        """Load the checkpoint of `record` into the model as its builder returns it, without adapters."""
        if not self.source:
            raise BadInputError(f"{record.model} is not a neural network, so it has no module. Use `predict`.")
        path = self._require_checkpoint(record)
        with _convert_load_errors(path, record.model):
            entry, instance_spec = self.source.entry, self.source.instance_spec
            return Predictor.load(path, entry, instance_spec, REFERENCE_MODE, CPU, adapt=False).model

    def _require_checkpoint(self, record: TrialResult) -> Path:
        path = get_checkpoint_path(self.run_directory, record.name)
        if not is_valid_checkpoint(path):
            problem = "is corrupt: its header, length or checksum is invalid" if path.exists() else "does not exist"
            raise BadInputError(
                f"The checkpoint {path} {problem}. "
                f"Repeat the run's command with --out {self.run_directory} to retrain the model."
            )
        return path


@contextmanager
def _convert_load_errors(path: Path, model_name: str) -> Iterator[None]:
    """Re-raise a failure to load the checkpoint `path` as an error that says how to correct the input."""
    try:
        yield
    except ModelChangedError as error:
        raise _create_change_error(model_name, str(error)) from error
    except UnsupportedError:
        raise
    except Exception as error:
        raise BadInputError(
            f"The checkpoint {path} does not match {model_name} ({format_error(error)}). "
            "Pass the model that the run trained: --model FILE.py:NAME."
        ) from error


def restore_model(run: Run, model: ModelReference | None, code: ModelReference | None = None) -> StoredModel:
    """Return the configuration and seed of `model` with the best validation metric."""
    group, user_spec = _find_trial_group(run, model)
    return _restore_trial_group(run, group, user_spec if code is None else resolve_model_spec(code))


def _restore_trial_group(run: Run, group: TrialGroup, user_spec: ModelSpec | None) -> StoredModel:
    if not group.trials:
        raise BadInputError(
            f"{group.model} has no weights in the run {run.folder}: expected a completed trial; "
            f"got the status {group.status}."
        )
    if not (group.trials[0].recipe or group.trials[0].arguments):
        raise BadInputError(
            f"The run {run.folder} is from a release that did not save {group.model}; predicting requires its "
            "checkpoint. Train the model in a new run."
        )
    val_scores = group.compute_seed_means(lambda record: record.val_score)
    folds = group.records_by_seed[np.argmax(group.sign * np.array(val_scores))]
    # Use only the last fold, because the earlier folds were trained on older data only.
    if group.data.split.kind is SplitStrategy.TIME:
        folds = folds[-1:]
    if not group.model_stats:
        return StoredModel(run.folder, group.data, folds)
    assert group.model_stats.spec
    spec = group.model_stats.spec
    spec = (
        replace(spec, reference=user_spec.reference, factory=user_spec.factory)
        if user_spec
        else _get_stored_spec(group.model_stats)
    )
    instance_spec = ModelInstanceSpec(spec, tuple(group.model_stats.input_shape), group.data.outputs)
    entry = load_model_entry(spec)
    if not all(_has_reference_outputs(run, record) for record in folds):
        _verify_legacy_model(entry, instance_spec, group.model_stats, is_user_specified=user_spec is not None)
    return StoredModel(run.folder, group.data, folds, ModelSource(entry, instance_spec))


def _has_reference_outputs(run: Run, record: TrialResult) -> bool:
    metadata = read_metadata(get_checkpoint_path(run.folder, record.name))
    # A corrupt checkpoint has no metadata, and is reported when it is loaded.
    return not metadata or "outputs" in metadata


def _verify_legacy_model(
    entry: ModelEntry, instance_spec: ModelInstanceSpec, stats: ModelStats, is_user_specified: bool
) -> None:
    """Verify that the model is unchanged, for a checkpoint older than format 3, which has no reference outputs."""
    for fingerprint in stats.fingerprints:
        if change := find_model_change(entry, instance_spec, fingerprint, training=False):
            raise _create_change_error(stats.model, change)
    if (
        stats.fingerprints
        or not entry.files
        or stats.matches_source(compute_code_digest(entry), compute_syntax_digest(entry))
    ):
        return
    message = f"{entry.files[0]} has changed since the run, whose checkpoints store no reference outputs to verify it."
    if is_user_model(instance_spec.model) and not is_user_specified:
        raise BadInputError(f"{message} If the model is the same, specify its file: --model FILE.py:FUNCTION.")
    warnings.warn(message, DataWarning, stacklevel=2)


def _create_change_error(model: str, change: str) -> ModelChangedError:
    return ModelChangedError(
        f"{model} has changed since the run: {change}. "
        "Restore its code, or specify the model that the run trained: --model FILE.py:NAME."
    )


def _find_trial_group(run: Run, model: ModelReference | None) -> tuple[TrialGroup, ModelSpec | None]:
    """Return the trial group of `model`, and the spec of its code if the user passed one."""
    results = run.results
    groups = {group.model: group for group in select_best_groups(group_trials(results))}
    if not groups or results.study:
        contents = f"the study {results.study.name}" if results.study else "0 trials"
        raise BadInputError(
            f"The run {run.folder} has no models to predict with: it contains {contents}. "
            "Pass the output of a `run` command with accuracy in --measure."
        )
    # Gradient boosting is added to a run automatically, so it is the default only if there is no other model.
    default_names = [name for name, group in groups.items() if group.is_network] or list(groups)
    if model is None and len(default_names) > 1:
        raise BadInputError(
            f"The run {run.folder} has several models, and none was specified. "
            f"Choose one with --model: {', '.join(groups)}."
        )
    model = default_names[0] if model is None else model
    is_code_reference = callable(model) or (model not in groups and (".py" in model or ":" in model))
    user_spec = resolve_model_spec(model) if is_code_reference else None
    name = user_spec.name if user_spec else str(model)
    if (
        name not in groups
        and user_spec
        and (renamed := _find_renamed_trial_group(run, list(groups.values()), user_spec))
    ):
        return renamed, user_spec
    if name not in groups:
        raise make_unknown_name_error("model", name, groups)
    if user_spec and f"{name}-2" in groups:
        raise BadInputError(
            f"The run {run.folder} has several models named {name}; expected 1. "
            f"Select one with model(NAME, code=...), where NAME is one of {', '.join(groups)}."
        )
    return groups[name], user_spec or run.python_specs.get(name)


def _find_renamed_trial_group(run: Run, groups: list[TrialGroup], user_spec: ModelSpec) -> TrialGroup | None:
    """Return the trial group of the user-defined model whose reference outputs `user_spec` reproduces, or None."""
    matches = []
    for group in groups:
        if group.trials and group.model_stats and group.model_stats.spec and is_user_model(group.model_stats.spec):
            with suppress(BadInputError), use_seed(0, CPU):
                if _has_reference_outputs(run, group.trials[0]):
                    _restore_trial_group(run, group, user_spec).load_predictor(group.trials[0], CPU)
                    matches.append(group)
    if len(matches) > 1:
        names = ", ".join(group.model for group in matches)
        raise BadInputError(
            f"{user_spec.name} matches several models of the run {run.folder}: {names}; expected 1. "
            "Select one with model(NAME, code=...)."
        )
    return next(iter(matches), None)


def _get_stored_spec(stats: ModelStats) -> ModelSpec:
    spec = stats.spec
    assert spec is not None
    if is_python_object(spec):
        raise BadInputError(
            f"{spec.name} was defined in Python, and a run stores no code. "
            f"Pass it again as a function, class or nn.Module instead of the name {spec.name!r}."
        )
    file = get_model_file(spec)
    if file and not file.is_file():
        raise BadInputError(
            f"{file}, which defined {spec.name} in the run, does not exist. "
            "Specify the model file: --model FILE.py:FUNCTION."
        )
    return spec


class TrainedModel:
    """A model's configuration and seed with the best validation score.

    With folds, predictions are averaged over the models of all folds. With a split by time, the last fold is used.

    Attributes:
        name: The model's name in the run.
        device: The device on which `predict` runs.
    """

    def __init__(self, stored_model: StoredModel, device: torch.device) -> None:
        self._stored_model = stored_model
        self._data_info = self._stored_model.data_info
        self.device = device
        self.name = self._stored_model.folds[0].model
        with use_worker_settings(device), use_seed(0, device):
            self._predictors = [
                self._stored_model.load_predictor(record, device) for record in self._stored_model.folds
            ]

    def __repr__(self) -> str:
        return f"TrainedModel({self.name!r}, trained on {self._data_info.name!r})"

    @property
    def classes(self) -> list[object]:
        """The class labels, in the order of the outputs of `module`."""
        return list(self._data_info.class_values or self._data_info.classes)

    @cached_property
    def modules(self) -> list[nn.Module]:
        """The unwrapped model of each fold, with its trained weights, on the CPU and in evaluation mode."""
        with use_seed(0, CPU):
            return [self._stored_model.load_module(record) for record in self._stored_model.folds]

    @property
    def module(self) -> nn.Module:
        """The first entry of `modules`. Its input is the tensor that `preprocess` returns."""
        return self.modules[0]

    @property
    def temperature(self) -> float:
        """The calibration temperature. Divide the logits of `module` by this value to calibrate them."""
        return self._predictors[0].temperature

    def preprocess(self, source: object, **read_options: str | None) -> torch.Tensor:
        """Preprocess samples as in training.

        Args:
            source: The samples, as for `predict`.
            **read_options: The options of `bench.predict` that specify how a table is parsed.

        Returns:
            The input tensor for `module`, on the CPU.

        Raises:
            BadInputError: If `source` cannot be read or does not match the training data, or an option is invalid.
        """
        preprocessor = self._predictors[0].preprocessor
        _, chunks = self._load_inputs(source, read_options)
        batches = (torch.from_numpy(fold_inputs[0]).to(self.device) for fold_inputs in chunks)
        return torch.cat([preprocessor(batch).cpu() for batch in batches]).contiguous()

    def predict(self, source: object, **read_options: str | None) -> pd.DataFrame:
        """Predict new samples.

        Args:
            source: The samples: a file, a directory, a DataFrame, an array, a tensor, images or a torch Dataset.
            **read_options: The options of `bench.predict` that specify how a table is parsed.

        Returns:
            One row per sample, with its id, the prediction and, for classification, the class probabilities. The
            index of a DataFrame is preserved.

        Raises:
            BadInputError: If `source` cannot be read or does not match the training data, or an option is invalid.

        Warns:
            DataWarning: If the samples may differ from those used in training, as with a new category.
        """
        data_info = self._data_info
        id_frame, chunks = self._load_inputs(source, read_options)
        decoded = []
        # Set the seed, because some models are stochastic in evaluation mode.
        with use_worker_settings(self.device), use_seed(0, self.device):
            for fold_inputs in chunks:
                outputs = [
                    predictor.predict_outputs(inputs)
                    for predictor, inputs in zip(self._predictors, fold_inputs, strict=True)
                ]
                decoded.append(
                    data_info.task.decode_outputs(outputs, data_info.target, self.classes, data_info.log_target)
                )
        return _build_prediction_frame(id_frame, decoded)

    def _load_inputs(
        self, source: object, read_options: dict[str, str | None]
    ) -> tuple[pd.DataFrame, Iterator[list[np.ndarray]]]:
        """Return the id columns of the samples, and an iterator of chunks with one input array per fold."""
        if unknown_options := read_options.keys() - set(PREDICT_OPTION_NAMES):
            raise make_unknown_name_error("option", min(unknown_options), PREDICT_OPTION_NAMES)
        conventions = get_conventions(parse_options(None, **read_options))
        if self._data_info.kind is DatasetType.IMAGES:
            images = load_image_inputs(source, self._data_info, conventions)
            return images.id_frame, self._iter_image_chunks(images)
        features = [feature for predictor in self._predictors for feature in predictor.encoding.features or []]
        id_frame, rows = load_table_inputs(source, self._data_info, features, conventions)
        return id_frame, self._iter_feature_chunks(rows)

    def _iter_image_chunks(self, images: ImageInputs) -> Iterator[list[np.ndarray]]:
        channels, height, width = self._data_info.input_shape
        chunks = decode_images(
            images.items, len(images.id_frame), (height, width), images.source_name, self._data_info.white
        )
        with closing(chunks):
            for rgb_pixels in chunks:
                pixels = rgb_pixels if channels == 3 else (rgb_pixels @ _LUMA_WEIGHTS).round()[..., None]
                yield [pixels] * len(self._predictors)

    def _iter_feature_chunks(self, rows: pd.DataFrame) -> Iterator[list[np.ndarray]]:
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows[start : start + _CHUNK_ROWS]
            yield [
                encode_features(chunk, self._data_info.columns, predictor.encoding.features or [])
                for predictor in self._predictors
            ]


def _build_prediction_frame(id_frame: pd.DataFrame, chunks: list[PredictionColumns]) -> pd.DataFrame:
    columns = {name: values.array for name, values in id_frame.items()}
    for parts in zip(*chunks, strict=True):
        name = parts[0][0]
        while name in columns:  # A class name can collide with another column name.
            name += "_class"
        columns[name] = np.concatenate([values for _, values in parts])
    return pd.DataFrame(columns, index=id_frame.index)
