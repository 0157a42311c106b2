"""The training loop, with validation after each epoch, best-checkpoint selection and resuming."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from bench.errors import OptimizedModeError
from bench.modeling.optimization import verify_compilation
from bench.modeling.state import seed_everything
from bench.modeling.weights import read_tensors, write_tensors
from bench.storage.checkpoints import is_valid_checkpoint
from bench.storage.records import EpochRecord
from bench.storage.serialization import from_json, to_dict, to_json
from bench.tasks import Metric
from bench.training.cuda_graphs import CaptureError, StepFn, capture_step
from bench.training.numerics import check_evaluation, check_step
from bench.training.step import TrainStep

ModelWeights = dict[str, Tensor]
_SAVE_AFTER_SECONDS = 2.0
_MAX_SAVE_TIME_FRACTION = 0.02  # Maximum fraction of the training time spent saving resume state.
_BEST_WEIGHTS_PREFIX = "best."  # Key prefix of the best weights in a resume file.


class ValidationResult(NamedTuple):
    loss: float
    score: float


@dataclass
class TrainingHistory:
    """Training progress. Together with the TrainStep state, it is sufficient to resume a trial."""

    mode: str
    digest: str
    seconds: float = 0.0
    best_epoch: int = 0
    diverged: bool = False
    curve: list[EpochRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def train_model(
    step: TrainStep,
    validate_fn: Callable[[], ValidationResult],
    metric: Metric,
    seed: int,
    history: TrainingHistory,
    resume_file: Path,
    progress_callback: Callable[[float], None],
) -> TrainingHistory:
    """Train the model and load its best weights. Resume from `resume_file` if it belongs to this trial."""
    start_time = time.perf_counter()
    recipe = step.recipe
    steps_per_epoch = step.loader.steps_per_epoch
    history, best_weights = _load_resume_state(step, history, resume_file)
    time_origin = start_time - history.seconds
    next_save_time = start_time + _SAVE_AFTER_SECONDS
    step_fn: StepFn = step
    checked_stage: tuple[float, bool] | None = None

    for epoch in range(len(history.curve), recipe.epochs):
        step.begin_epoch(seed, epoch)
        if checked_stage != (stage := (step.resolution, step.preprocessor.is_partial)):
            step_fn = step  # Free the previous stage's graph before capturing the next one.
            step_fn = _make_verified_step_fn(step, is_first_stage=checked_stage is None)
            checked_stage = stage
        # Reseed in every epoch, so that a resumed epoch is identical to an uninterrupted one.
        seed_everything(seed, epoch)
        for step_number in range(1, steps_per_epoch + 1):
            step_fn()
            progress_callback((epoch + step_number / steps_per_epoch) / recipe.epochs)

        train_loss = step.loss_sum.item() / steps_per_epoch
        validation = validate_fn()
        if not all(map(math.isfinite, (train_loss, *validation))):
            history.diverged = True
            break
        history.curve.append(
            EpochRecord(train_loss, validation.loss, validation.score, time.perf_counter() - time_origin)
        )
        # Only an epoch that trained all parameters can be selected as the best.
        if not step.preprocessor.is_partial and (not best_weights or _is_last_epoch_best(history, metric, recipe.keep)):
            history.best_epoch = epoch + 1
            best_weights = {name: tensor.clone() for name, tensor in step.model.state_dict().items()}
        if time.perf_counter() > next_save_time and epoch + 1 < recipe.epochs:
            history.seconds = time.perf_counter() - time_origin
            next_save_time = _save_resume_state(step, best_weights, history, resume_file)

    if not history.diverged:
        step.model.load_state_dict(best_weights)
        if not step.mode.is_reference:
            check_evaluation(step)
    history.seconds = time.perf_counter() - time_origin
    return history


def _is_last_epoch_best(history: TrainingHistory, metric: Metric, keep: str) -> bool:
    def compute_rank_key(epoch: EpochRecord) -> tuple[float, ...]:
        if keep == "lowest-loss":
            return (-epoch.val_loss,)
        # A small validation split produces many equal scores, so break ties by the loss.
        return metric.sign * epoch.val_score, -epoch.val_loss

    if keep == "last":
        return True
    return compute_rank_key(history.curve[-1]) > compute_rank_key(history.curve[history.best_epoch - 1])


def _make_verified_step_fn(step: TrainStep, is_first_stage: bool) -> StepFn:
    """Verify `step` against the reference implementation, and return it or its captured CUDA graph."""
    if not step.mode.is_reference:
        with verify_compilation(step.mode) if step.mode.compiler and is_first_stage else nullcontext():
            check_step(step)
    try:
        return capture_step(step) if step.mode.graph else step
    except CaptureError as error:
        # Unlike UnsupportedError, OptimizedModeError triggers a retry with the reference implementation.
        raise OptimizedModeError(str(error)) from error


def _save_resume_state(step: TrainStep, best_weights: ModelWeights, history: TrainingHistory, path: Path) -> float:
    """Write the resume file to `path`, and return the `perf_counter` time of the next save."""
    start_time = time.perf_counter()
    tensors = step.get_state_tensors() | {_BEST_WEIGHTS_PREFIX + name: tensor for name, tensor in best_weights.items()}
    write_tensors(path, tensors, {"history": to_json(to_dict(history))})
    end_time = time.perf_counter()
    return end_time + max(_SAVE_AFTER_SECONDS, (end_time - start_time) / _MAX_SAVE_TIME_FRACTION)


def _load_resume_state(
    step: TrainStep, initial_history: TrainingHistory, path: Path
) -> tuple[TrainingHistory, ModelWeights]:
    if not is_valid_checkpoint(path):
        return initial_history, {}
    tensors, metadata = read_tensors(path)
    history = from_json(TrainingHistory, metadata["history"])
    state = {name: tensor for name, tensor in tensors.items() if not name.startswith(_BEST_WEIGHTS_PREFIX)}
    # The state keys differ if a layer was renamed.
    expected_identity = (initial_history.digest, initial_history.mode, step.get_state_tensors().keys())
    if (history.digest, history.mode, state.keys()) != expected_identity:
        return initial_history, {}
    step.restore_state(state)
    best_weights = {
        name.removeprefix(_BEST_WEIGHTS_PREFIX): tensor
        for name, tensor in tensors.items()
        if name.startswith(_BEST_WEIGHTS_PREFIX)
    }
    history.notes.append(f"Resumed after epoch {len(history.curve)}.")
    return history, best_weights
