"""Running a plan's pending trials and robustness evaluations, with time estimates for the progress bar."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from bench.config.options import OPTIONS
from bench.config.recipe import Recipe
from bench.device import get_amp_dtype
from bench.modeling.reparameterization import count_detail_epochs
from bench.progress import ProgressReporter, format_time_estimate
from bench.recipes.resolution import count_detail_weights, scale_recipe_to_dataset
from bench.reporting.formatting import format_score, pluralize
from bench.runner.executors import TIMEOUT_FACTOR, Executor
from bench.runner.plan import RunPlan
from bench.runner.resuming import build_trial_requests
from bench.storage.checkpoints import is_valid_checkpoint
from bench.storage.data_info import DatasetType
from bench.storage.records import Results, TrialFailure, TrialOutcome, TrialRecord, TrialResult
from bench.storage.results import RunStore
from bench.storage.run_directory import get_checkpoint_path
from bench.training.estimator import TrialRequest
from bench.training.evaluation import MAX_ROBUSTNESS_SAMPLES, PERTURBATIONS, evaluate_perturbed_images
from bench.training.step import compute_epoch_resolution
from bench.workers.model_worker import ModelWorker
from bench.workers.worker import WorkerError

_FLOAT32_FLOPS_PER_SECOND = 5e10  # Nominal throughput of one CPU core.
_LOADING_SECONDS = 0.3  # Time to start a worker, load a checkpoint and perturb the images.

# By default, robustness is measured only if its estimated time is below this fraction of the estimated training time.
_MAX_DEFAULT_TIME_FRACTION = 0.03


def estimate_trial_seconds(plan: RunPlan, request: TrialRequest, results: Results) -> float:
    """Estimate the training time of `request` from its FLOP count and the nominal device throughput."""
    recipe = request.trial.recipe
    info = plan.data[request.trial.dataset].info
    flops = request.train_flops * _compute_epoch_costs(recipe, compute_detail_flops_fraction(request, results)).mean()
    if model_stats := results.sizes.get(request.record.network):
        flops *= (model_stats.trained_params or 0) / (model_stats.params or 1)
    sample_count = info.counts["train"] * recipe.epochs
    step_count = (
        sample_count / scale_recipe_to_dataset(recipe, info.counts["train"], request.trial.user_fields).batch_size
    )
    return 0.2 + sample_count * flops / _get_nominal_flops_per_second(plan) + 0.001 * step_count


def estimate_robustness_seconds(plan: RunPlan, request: TrialRequest) -> float:
    """Estimate the duration of the robustness evaluation of `request` on a CPU in float32."""
    sample_count = len(PERTURBATIONS) * min(
        plan.data[request.trial.dataset].info.counts["test"], MAX_ROBUSTNESS_SAMPLES
    )
    return _LOADING_SECONDS + sample_count * (plan.model_stats[request.record.network].flops or 0) / (
        plan.threads * _FLOAT32_FLOPS_PER_SECOND
    )


def compute_detail_flops_fraction(request: TrialRequest, results: Results) -> float:
    """Return the fraction of a step's FLOPs that is spent only in epochs that train on all whitened components."""
    model_stats = results.sizes.get(request.record.network)
    recipe = request.trial.recipe
    return (
        count_detail_weights(model_stats, recipe) / model_stats.params
        if model_stats and model_stats.params and recipe.detail_fraction
        else 0.0
    )


def compute_completed_flops_fraction(recipe: Recipe, step_fraction: float, detail_flops_fraction: float = 0.0) -> float:
    """Return the fraction of the training FLOPs that is complete after `step_fraction` of the steps."""
    epoch_costs = _compute_epoch_costs(recipe, detail_flops_fraction)
    epoch_progress = np.clip(step_fraction * len(epoch_costs) - np.arange(len(epoch_costs)), 0, 1)
    return float(np.average(epoch_progress, weights=epoch_costs))


@lru_cache
def _compute_epoch_costs(recipe: Recipe, detail_flops_fraction: float) -> np.ndarray:
    """Return the cost of each epoch, relative to an epoch on all whitened components at full resolution.

    The cost of an epoch is proportional to the pixel count of its images.
    """
    # With epochs=0 the trial only evaluates.
    resolutions = [compute_epoch_resolution(recipe, epoch) for epoch in range(recipe.epochs)] or [1.0]
    epoch_costs = np.square(resolutions, dtype=float)
    epoch_costs[: max(recipe.epochs - count_detail_epochs(recipe), 0)] *= 1 - detail_flops_fraction
    return epoch_costs


def _get_nominal_flops_per_second(plan: RunPlan) -> float:
    if plan.device.type != "cpu":
        return 1e13
    return plan.threads * (1.5e11 if get_amp_dtype(plan.device) else _FLOAT32_FLOPS_PER_SECOND)


def train_trials(
    plan: RunPlan, requests: list[TrialRequest], executor: Executor, store: RunStore, progress: ProgressReporter
) -> None:
    pending = _select_pending_requests(requests, store, progress)
    if not pending:
        return
    estimated_seconds = {
        request.record.name: estimate_trial_seconds(plan, request, store.results) for request in pending
    }
    title = (
        f"Training {pluralize(len(pending), 'trial')}, roughly {format_time_estimate(sum(estimated_seconds.values()))}"
    )
    with progress.track_stage(title) as update_progress:
        executor.run_trials(pending, _TrialRecorder(store, estimated_seconds, update_progress, progress.log))


def _select_pending_requests(
    requests: list[TrialRequest], store: RunStore, progress: ProgressReporter
) -> list[TrialRequest]:
    """Return the `requests` that need training, and store the record of each trial that cannot run."""
    pending = []
    finished_count = 0
    for request in requests:
        stored_record = store.results.trials.get(request.record.name)
        can_run = request.status.ok
        if stored_record and stored_record.is_finished:
            if can_run and _needs_new_checkpoint(stored_record, store):
                checkpoint_path = get_checkpoint_path(store.directory, stored_record.name)
                checkpoint_state = "corrupt" if checkpoint_path.exists() else "missing"
                progress.log(f"The checkpoint of {stored_record.name} is {checkpoint_state}; retraining")
                pending.append(request)
            else:
                finished_count += 1
        elif can_run:
            pending.append(request)
        else:
            store.add_trial(request.record.to_failure(request.status))
    if finished_count:
        progress.log(f"Keeping {pluralize(finished_count, 'finished trial')}")
    return pending


def _needs_new_checkpoint(record: TrialRecord, store: RunStore) -> bool:
    return record.status.ok and not is_valid_checkpoint(get_checkpoint_path(store.directory, record.name))


class _TrialRecorder:
    """Observer that stores each trial record on arrival and updates the progress bar."""

    def __init__(
        self,
        store: RunStore,
        estimated_seconds: dict[str, float],
        update_progress: Callable[[float, str], None],
        log: Callable[[str], None],
    ) -> None:
        self.store = store
        self.estimated_seconds = estimated_seconds
        self.update_progress = update_progress
        self.log = log
        self.total_seconds = sum(estimated_seconds.values())
        self.completed_seconds = 0.0
        self.in_progress_seconds: dict[str, float] = {}  # Completed part of the time estimate, by running trial.

    def report_progress(self, request: TrialRequest, progress: float) -> None:
        name = request.record.name
        epochs = request.trial.recipe.epochs
        detail_flops_fraction = compute_detail_flops_fraction(request, self.store.results)
        self.in_progress_seconds[name] = (
            compute_completed_flops_fraction(request.trial.recipe, progress, detail_flops_fraction)
            * self.estimated_seconds[name]
        )
        epoch = min(int(progress * epochs) + 1, epochs)
        self._report_progress(f"{name}, epoch {epoch}/{epochs}" if request.record.recipe else name)

    def report_result(self, record: TrialOutcome) -> None:
        assert isinstance(record, TrialResult | TrialFailure)
        stored_record = self.store.results.trials.get(record.name)
        # A failure must not overwrite a stored score.
        if stored_record and stored_record.status.ok and not record.status.ok:
            self.store.results.problems.append(f"The checkpoint of {record.name} was not rebuilt: {record.status}")
        else:
            self.store.add_trial(record)
        self.completed_seconds += self.estimated_seconds[record.name]
        self.in_progress_seconds.pop(record.name, None)
        self._report_progress(record.name)
        self.log(f"  {record.name}: {self._format_outcome(record)}")

    def _report_progress(self, detail: str) -> None:
        self.update_progress(
            (self.completed_seconds + sum(self.in_progress_seconds.values())) / self.total_seconds, detail
        )

    def _format_outcome(self, record: TrialRecord) -> str:
        if isinstance(record, TrialFailure):
            return str(record.status)
        metric = self.store.results.datasets[record.dataset].metric
        text = f"{metric.label} {format_score(record.test_score, metric)} in {record.train_seconds:.1f} s"
        if record.fallback:
            text += f" in eager fp32. Optimized mode {record.fallback}"
        return text


def measure_robustness(plan: RunPlan, store: RunStore, progress: ProgressReporter) -> None:
    requests = [
        request
        for request in build_trial_requests(plan, plan.trials, store)
        if _needs_robustness_evaluation(plan, request, store.results)
    ]
    if not requests:
        return
    worker = ModelWorker(TIMEOUT_FACTOR * plan.options.timeout, str(plan.device), plan.threads)
    with worker, progress.track_stage("Measuring robustness") as update_progress:
        for index, request in enumerate(requests):
            record = store.results.trials[request.record.name]
            assert isinstance(record, TrialResult)
            update_progress(index / len(requests), record.name)
            try:
                scores, sample_count = worker.call(evaluate_perturbed_images, request, request.trial.model)
            except WorkerError as error:
                store.results.problems.append(f"The robustness of {record.name} was not measured: {error.status}")
            else:
                store.add_trial(
                    replace(record, test=replace(record.test, perturbed_scores=scores, perturbed_samples=sample_count))
                )


def _needs_robustness_evaluation(plan: RunPlan, request: TrialRequest, results: Results) -> bool:
    record = results.trials.get(request.record.name)
    is_images = plan.data[request.trial.dataset].info.kind is DatasetType.IMAGES
    if not (is_images and request.status.ok and isinstance(record, TrialResult)) or record.test.perturbed_scores:
        return False
    if "robustness" in plan.options.measure:
        return True
    # Use an estimate instead of a measured time, so that the decision is the same for every seed. On a GPU, robustness
    # always exceeds _MAX_DEFAULT_TIME_FRACTION of the training time.
    is_default = plan.options.measure == OPTIONS["measure"].default and plan.device.type == "cpu"
    max_seconds = _MAX_DEFAULT_TIME_FRACTION * estimate_trial_seconds(plan, request, results)
    return is_default and not plan.options.ray and estimate_robustness_seconds(plan, request) < max_seconds
