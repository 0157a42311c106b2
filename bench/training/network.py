"""Training a neural network: setup, training, calibration, and scoring from the saved checkpoint."""

import importlib
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from bench.config.modes import FP32, REFERENCE_MODE, Mode
from bench.config.recipe import Recipe
from bench.config.specs import ModelInstanceSpec, TrialSpec, get_model_input_shape
from bench.device import describe_hardware, force_eager, format_dtype, get_synchronize_fn
from bench.errors import BenchError, ModelChangedError, UnsupportedError, format_truncated_list
from bench.modeling import winograd
from bench.modeling.building import build_model, count_parameters, count_trainable_parameters, list_weight_layers
from bench.modeling.fingerprinting import find_model_change
from bench.modeling.layers import initialize_weights
from bench.modeling.optimization import move_to_device
from bench.modeling.preprocessing import WhiteningPreprocessor, find_input_layer, fit_preprocessor, merge_preprocessor
from bench.modeling.probing import WeightAccessError, WeightUsage, inspect_weight_usage
from bench.modeling.reparameterization import factorize_layers, list_hidden_linear_layers, merge_factors
from bench.modeling.state import seed_everything, use_seed
from bench.modeling.weights import load_weights
from bench.recipes.resolution import scale_recipe, select_training_mode
from bench.registry.entries import ModelEntry
from bench.registry.importing import compute_syntax_digest
from bench.registry.lookup import load_model_entry
from bench.storage.records import LayerSignal, TrialLog, TrialOutcome, TrialRecord, TrialResult, ValidatedTrial
from bench.storage.run_directory import get_checkpoint_path, get_resume_path
from bench.storage.status import Outcome, Status
from bench.training.estimator import (
    ModelSource,
    OptimizedModeMessage,
    ProgressMessage,
    TrialProgressCallback,
    TrialRequest,
    TrialSamples,
)
from bench.training.evaluation import calibrate_trial, evaluate_test_split, measure_layer_signals
from bench.training.loop import TrainingHistory, ValidationResult, train_model
from bench.training.predictor import Predictor
from bench.training.step import BatchLoader, TrainStep

# The maximum sample and element counts for fitting normalization and whitening (3072 is 32 x 32 x 3), and the maximum
# element count of the batch that is passed to an initializer.
_MAX_FIT_SAMPLES = 10_000
_MAX_FIT_VALUES = _MAX_FIT_SAMPLES * 3072
_MAX_INITIALIZER_VALUES = _MAX_FIT_VALUES // 20

_RELOAD_CHECK_SAMPLES = 32
# The maximum error of a reloaded checkpoint's outputs, relative to their norm. It allows for the rounding error of
# merging the whitening into the first layer.
_RELOAD_TOLERANCE = 2e-3
_UNSAVED_STATE_MESSAGE = (
    "its checkpoint, loaded into a fresh model, returns different outputs than the trained model ({difference}). "
    "Store all state that training modifies in parameters or persistent buffers"
)


@dataclass(frozen=True)
class _TrainingSetup:
    predictor: Predictor
    input_shape: tuple[int, ...]
    recipe: Recipe  # The trial's recipe, scaled to the training sample count and the model width.
    first_layer: nn.Linear | None  # The layer that preprocessing is merged into.
    signals: list[LayerSignal]
    usage: WeightUsage


class NetworkEstimator:
    is_network = True

    def fit(
        self,
        request: TrialRequest,
        samples: TrialSamples,
        device: torch.device,
        elapsed_seconds: float,
        progress_callback: TrialProgressCallback,
    ) -> TrialOutcome:
        start_time = time.perf_counter()
        try:
            return _run_trial_attempt(request, samples, device, elapsed_seconds, progress_callback)
        except WeightAccessError as error:
            note = f"Retrained without whitening and low-rank factorization, because {error}."
        recipe = request.trial.recipe
        recipe = replace(recipe, rank=0, inputs="standardise" if recipe.inputs == "whiten" else recipe.inputs)
        request = replace(request, trial=replace(request.trial, recipe=recipe))
        elapsed_seconds += time.perf_counter() - start_time
        record = _run_trial_attempt(request, samples, device, elapsed_seconds, progress_callback)
        return replace(record, notes=[*record.notes, note])

    def load(self, path: Path, source: ModelSource | None, mode: Mode, device: torch.device) -> Predictor:
        assert source is not None
        return Predictor.load(path, source.entry, source.instance_spec, mode, device)


def _run_trial_attempt(
    request: TrialRequest,
    samples: TrialSamples,
    device: torch.device,
    elapsed_seconds: float,
    progress_callback: TrialProgressCallback,
) -> TrialOutcome:
    trial = request.trial
    entry = load_model_entry(trial.model)
    input_shape = get_model_input_shape(samples.input_shape, trial.recipe)
    spec = ModelInstanceSpec(
        trial.model, input_shape, samples.info.outputs, numeric_input_indices=samples.encoding.numeric_input_indices
    )
    _check_model_code_unchanged(request, entry, spec)
    seed_everything(trial.seed)
    model = build_model(entry, spec)
    log = TrialLog(
        **vars(replace(request.record, params=count_parameters(model))),
        hardware=describe_hardware(device, torch.get_num_threads()),
        notes=_load_initial_weights(model, trial),
    )
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)

    # Start timing here, because building a model may import modules or download weights.
    start_time = time.perf_counter() - elapsed_seconds
    setup = _create_training_setup(trial, entry, model, samples, device)
    predictor = setup.predictor
    if trial.recipe.epochs:
        log, history = _train_and_log(request, log, samples, setup, start_time, progress_callback)
        if history.diverged:
            reason = f"the loss was not finite in epoch {len(history.curve) + 1} of {setup.recipe.epochs}"
            status = Status(Outcome.DIVERGED, f"{reason}, with lr={setup.recipe.lr:g}")
            return replace(log.to_failure(status), train_seconds=history.seconds)
        best_epoch, train_seconds = history.best_epoch, history.seconds
    else:
        move_to_device(model, predictor.preprocessor, spec.input_shape, REFERENCE_MODE, device)
        log = replace(log, mode=REFERENCE_MODE.name, dtype=format_dtype(torch.float32), trained_params=0)
        best_epoch, train_seconds = 0, 0.0

    train_end_time = time.perf_counter()
    val_outputs = predictor.compute_raw_outputs(predictor.iter_batches(samples.inputs, samples.split.val))
    record = replace(calibrate_trial(log, samples, val_outputs, best_epoch), train_seconds=train_seconds)
    predictor.temperature = record.temperature or 1.0
    if trial.is_search:
        return record
    expected_outputs = compute_probe_outputs(predictor, samples)
    merge_factors(model)
    if setup.first_layer:
        predictor.preprocessor = merge_preprocessor(predictor.preprocessor, setup.first_layer, spec.input_shape)
    get_synchronize_fn(device)()
    if trial.recipe.epochs:
        record = replace(record, train_seconds=train_seconds + time.perf_counter() - train_end_time)
    return save_and_evaluate_model(request, record, samples, predictor, entry, spec, expected_outputs)


def _check_model_code_unchanged(request: TrialRequest, entry: ModelEntry, spec: ModelInstanceSpec) -> None:
    if not entry.files or (syntax_digest := compute_syntax_digest(entry)) == request.syntax_digest:
        return
    if not request.fingerprints or any(
        find_model_change(entry, spec, fingerprint) for fingerprint in request.fingerprints
    ):
        file_names = format_truncated_list([file.name for file in entry.files], 3)
        raise BenchError(
            f"the code of {spec.model.name} changed during the run: its source ({file_names}) has syntax digest "
            f"{syntax_digest}; expected {request.syntax_digest}, as at the start of the run"
        )


def _load_initial_weights(model: nn.Module, trial: TrialSpec) -> list[str]:
    """Load the trial's weights file, if any. Return a note if the last layer keeps its random initialization."""
    if not (trial.model.weights and (skipped_keys := load_weights(model, trial.model.weights, trial.model.name))):
        return []
    if not trial.recipe.epochs:
        raise BenchError(
            "the last layer in --weights has a different output count than the dataset, so it must be trained; "
            f"got epochs=0, expected at least 1 to train {format_truncated_list(skipped_keys, 4)}"
        )
    return ["The last layer was randomly initialized, because its output count differs in the weights file."]


def _create_training_setup(
    trial: TrialSpec, entry: ModelEntry, model: nn.Module, samples: TrialSamples, device: torch.device
) -> _TrainingSetup:
    input_shape = get_model_input_shape(samples.input_shape, trial.recipe)
    recipe = trial.recipe
    if recipe.epochs:
        recipe = scale_recipe(recipe, trial.user_fields, len(samples.split.train), model)
    usage = inspect_weight_usage(model, input_shape)
    is_mergeable = not (recipe.resize or entry.pretrained_inputs)
    first_layer = find_input_layer(model, usage.standard_layers, input_shape) if is_mergeable else None

    fit_indices = samples.split.train[: min(_MAX_FIT_SAMPLES, _MAX_FIT_VALUES // samples.inputs[0].size)]
    sample = torch.from_numpy(samples.inputs[fit_indices])
    preprocessor = fit_preprocessor(entry, first_layer, recipe, sample)
    preprocessed = preprocessor(sample[: max(_MAX_INITIALIZER_VALUES // math.prod(input_shape), 2)])
    if not trial.model.weights:
        initialize_weights(entry, model, recipe, preprocessed, usage)
    signals = []
    if trial.probe_layers:
        targets = samples.get_loss_targets(fit_indices[: len(preprocessed)])
        signals = measure_layer_signals(model, samples.info.task, preprocessed, targets)
    if isinstance(preprocessor, WhiteningPreprocessor):
        preprocessor.guard_weight()
    factorize_layers(
        [layer for layer in list_hidden_linear_layers(model, usage.standard_layers) if layer is not first_layer],
        recipe.rank,
    )
    predictor = Predictor(model, preprocessor, device, samples.encoding)
    return _TrainingSetup(predictor, input_shape, recipe, first_layer, signals, usage)


def _train_and_log(
    request: TrialRequest,
    log: TrialLog,
    samples: TrialSamples,
    setup: _TrainingSetup,
    start_time: float,
    progress_callback: TrialProgressCallback,
) -> tuple[TrialLog, TrainingHistory]:
    predictor = setup.predictor
    device = predictor.device
    if not count_trainable_parameters(predictor.model):
        raise BenchError("none of its parameters requires a gradient; expected at least 1 with requires_grad=True")
    step, notes, import_seconds = _create_train_step(request, samples, setup, progress_callback)
    # A fallback to the reference implementation must not resume from state saved by a failed optimized mode.
    mode_name = "plain" if request.use_reference_mode else step.mode.name
    with nullcontext() if step.mode.compiler else force_eager():
        history = train_model(
            step,
            _make_validate_fn(samples, predictor, step),
            samples.info.metric,
            request.trial.seed,
            TrainingHistory(mode_name, log.digest, seconds=time.perf_counter() - start_time - import_seconds),
            get_resume_path(request.run_directory, request.trial.name),
            lambda progress: progress_callback(ProgressMessage(progress)),
        )
    log = replace(
        log,
        recipe=setup.recipe,
        mode=step.mode.name,
        dtype=format_dtype(step.dtype),
        trained_params=count_trainable_parameters(predictor.model),
        peak_memory_bytes=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
        curve=history.curve,
        layer_probe=setup.signals,
        notes=log.notes + history.notes + notes,
    )
    return log, history


def _create_train_step(
    request: TrialRequest, samples: TrialSamples, setup: _TrainingSetup, progress_callback: TrialProgressCallback
) -> tuple[TrainStep, list[str], float]:
    """Return the TrainStep, notes on optimizations and fallbacks, and the seconds spent importing the compiler."""
    predictor = setup.predictor
    recipe = setup.recipe
    train_indices = samples.split.train
    if request.use_reference_mode:
        mode = REFERENCE_MODE
    else:
        total_steps = len(train_indices) // recipe.batch_size * recipe.epochs
        mode = select_training_mode(recipe, predictor.device, total_steps, request.train_flops, allow_winograd=True)
        progress_callback(OptimizedModeMessage(mode.name))
        if mode.winograd and (
            unsupported_reason := winograd.find_unsupported_reason(
                predictor.model, setup.input_shape, recipe.batch_size
            )
        ):
            if recipe.mode != "auto":
                raise UnsupportedError(unsupported_reason)
            mode = select_training_mode(recipe, predictor.device, total_steps, request.train_flops)
            progress_callback(OptimizedModeMessage(mode.name))
    notes = move_to_device(predictor.model, predictor.preprocessor, setup.input_shape, mode, predictor.device)
    batches = BatchLoader(
        samples.inputs, train_indices, samples.get_loss_targets(train_indices), recipe, mode, predictor.device
    )
    if not batches.is_in_memory:
        notes.append("The training data was streamed from disk.")
        if mode.graph and recipe.mode == "auto":  # A CUDA graph cannot read from disk.
            mode = mode.eager
    start_time = time.perf_counter()
    if mode.compiler:
        importlib.import_module("torch._inductor.compile_fx")
        torch.compiler.reset()  # Reusing an earlier trial's graph would hide the compilation time.
    import_seconds = time.perf_counter() - start_time
    step = TrainStep(predictor.model, predictor.preprocessor, batches, samples.info.task, recipe, mode, setup.usage)
    return step, notes, import_seconds


def _make_validate_fn(samples: TrialSamples, predictor: Predictor, step: TrainStep) -> Callable[[], ValidationResult]:
    val_indices = samples.split.val
    # The transfer to a GPU takes longer than evaluation, so cache the validation batches on the GPU if it also stores
    # the training data.
    cache_on_device = step.loader.is_in_memory and step.loader.storage_device.type != "cpu"
    cached_batches = list(predictor.iter_batches(samples.inputs, val_indices)) if cache_on_device else []

    def run_validation() -> ValidationResult:
        # Clone cached batches, because a model may modify its input in place.
        batches = (
            (batch.clone() for batch in cached_batches)
            if cached_batches
            else predictor.iter_batches(samples.inputs, val_indices)
        )
        outputs = predictor.compute_raw_outputs(batches, step.mode.eager)
        loss = samples.info.task.compute_loss(torch.from_numpy(outputs), samples.get_loss_targets(val_indices))
        return ValidationResult(
            loss.item(), samples.compute_score(samples.encoding.unscale_outputs(outputs), val_indices)
        )

    return run_validation


def compute_probe_outputs(predictor: Predictor, samples: TrialSamples) -> np.ndarray:
    with use_seed(0, predictor.device):  # Some models are also stochastic in eval mode.
        return predictor.predict_outputs(samples.inputs, samples.split.val[:_RELOAD_CHECK_SAMPLES])


def save_and_evaluate_model(
    request: TrialRequest,
    record: ValidatedTrial,
    samples: TrialSamples,
    predictor: Predictor,
    entry: ModelEntry,
    spec: ModelInstanceSpec,
    expected_outputs: np.ndarray,
) -> TrialRecord:
    """Save a checkpoint, reload it and evaluate it on the test split. Delete it if evaluation fails.

    `expected_outputs` is the result of `compute_probe_outputs` at the end of training.
    """
    path = get_checkpoint_path(request.run_directory, request.trial.name)
    predictor.save(path, samples.info, samples.hash_seen_samples(), entry, spec)
    scored_record = None
    try:
        # Use a seed other than the trial's, which would reproduce an unsaved random tensor.
        seed_everything(request.trial.seed, 0, 1)
        mode = REFERENCE_MODE if request.use_reference_mode or not request.trial.recipe.epochs else FP32
        reloaded = Predictor.load(path, entry, spec, mode, predictor.device)
        _check_reloaded_outputs(compute_probe_outputs(reloaded, samples), expected_outputs)
        scored_record = _evaluate_predictor(request, record, samples, reloaded)
    except ModelChangedError as error:
        raise BenchError(_UNSAVED_STATE_MESSAGE.format(difference=str(error)[:200])) from error
    finally:
        if not isinstance(scored_record, TrialResult):
            path.unlink()
    return scored_record


def _check_reloaded_outputs(actual: np.ndarray, expected: np.ndarray) -> None:
    expected = expected.astype(float)  # The norm of large outputs overflows float32.
    if not np.isfinite(expected).all():
        return
    distance, max_distance = np.linalg.norm(actual - expected), _RELOAD_TOLERANCE * np.linalg.norm(expected)
    if not distance <= max_distance:
        difference = f"L2 distance {distance:.3g}; expected at most {max_distance:.3g}"
        raise BenchError(_UNSAVED_STATE_MESSAGE.format(difference=difference))


def _evaluate_predictor(
    request: TrialRequest, record: ValidatedTrial, samples: TrialSamples, predictor: Predictor
) -> TrialRecord:
    result = evaluate_test_split(
        request, record, samples, lambda indices: predictor.predict_outputs(samples.inputs, indices)
    )
    if not isinstance(result, TrialResult):
        return result
    norms = [layer.weight.norm().item() for layer in list_weight_layers(predictor.model)]
    return replace(result, weight_norm=math.hypot(*norms))
