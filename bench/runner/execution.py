"""Executing a plan: benchmarks, profiles, trials, tuning and robustness, then the output files."""

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.analysis.diagnostics import find_confusion_examples
from bench.analysis.scores import group_trials, select_best_groups
from bench.data import cache
from bench.data.dataset import Dataset
from bench.errors import BenchError
from bench.progress import ProgressReporter
from bench.reporting.page import write_outputs
from bench.runner.executors import open_executor
from bench.runner.plan import RunPlan
from bench.runner.resuming import build_trial_requests, open_store, restore_stored_recipes
from bench.runner.trials import measure_robustness, train_trials
from bench.runner.tuning import search_hyperparameters
from bench.storage.data_info import DatasetType
from bench.storage.records import Results, StudyRecord
from bench.storage.results import RunStore
from bench.storage.run_directory import WriteError, get_thumbnails_path, write_arrays
from bench.timing.layer_profiler import (
    profile_pending_benchmarks,
)
from bench.timing.matrix import (
    time_pending_benchmarks,
    time_saturating_batches,
)

_UNFINISHED_MESSAGE = "The run did not finish. Repeat the command with the same --out to resume."

_THUMBNAIL_SIDE = 64  # The maximum height and width of a thumbnail, in pixels.


class RunInterruptedError(BenchError):
    """SIGINT or SIGTERM interrupted the run. The finished results are stored."""


def execute_plan(
    plan: RunPlan,
    run_directory: Path,
    progress: ProgressReporter,
    summarize_study: Callable[[Results], StudyRecord] | None = None,
) -> Results:
    """Run the parts of `plan` that have no result in `run_directory`. The caller must hold the directory lock."""
    # Benchmarks do not use the Ray cluster.
    options = plan.options if plan.trials else replace(plan.options, ray=None)
    with (
        cache.lease_cache_entries(dataset.directory for dataset in plan.datasets.values()),
        open_executor(options, plan.device, plan.threads) as executor,
        _handle_sigterm_as_interrupt(),
    ):
        store = open_store(plan, run_directory)
        plan = replace(plan, trials=tuple(restore_stored_recipes(plan, store, progress.log)))
        requests = build_trial_requests(plan, plan.trials, store)
        data_problems = [problem for data in plan.data.values() for problem in data.problems]
        store.results.problems = [*data_problems, _UNFINISHED_MESSAGE]
        store.save()
        try:
            config, budget_seconds = plan.worker_config, plan.options.time_budget
            time_pending_benchmarks(plan.benchmarks, plan.model_stats, store, config, budget_seconds, progress)
            if plan.uses_saturating_batch:
                time_saturating_batches(plan.benchmarks, store, config, budget_seconds, progress)
            profile_pending_benchmarks(plan.profile_benchmarks, plan.model_stats, store, config, progress)
            train_trials(plan, requests, executor, store, progress)
            if plan.options.tune:
                tuned_trials = search_hyperparameters(plan, executor, store, progress)
                plan = replace(plan, trials=(*plan.trials, *tuned_trials))
                train_trials(plan, build_trial_requests(plan, tuned_trials, store), executor, store, progress)
            measure_robustness(plan, store, progress)
        except KeyboardInterrupt:
            finalize_run(plan, store, summarize_study)
            raise RunInterruptedError(
                f"Stopped. Finished results are in {run_directory}; add --out {run_directory} to resume."
            ) from None
        except WriteError:
            with suppress(WriteError):
                finalize_run(plan, store, summarize_study)
            raise
        store.results.problems.remove(_UNFINISHED_MESSAGE)
        finalize_run(plan, store, summarize_study)
    return store.results


@contextmanager
def _handle_sigterm_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)


def finalize_run(plan: RunPlan, store: RunStore, summarize_study: Callable[[Results], StudyRecord] | None) -> None:
    results = store.results
    # Sort by plan order, not completion order. Benchmarks at a saturating batch size come last.
    results.trials = _move_to_end(results.trials, [trial.name for trial in plan.trials])
    results.cases = _move_to_end(results.cases, [benchmark.name for benchmark in plan.benchmarks])
    results.cases = _move_to_end(
        results.cases, [name for name, benchmark in results.cases.items() if benchmark.batch_limit]
    )
    if summarize_study:
        results.study = summarize_study(results)
    store.save()
    if plan.trials and not summarize_study:
        for dataset in plan.datasets.values():
            _write_thumbnails(dataset, results, store.directory)
    write_outputs(store.directory, results)


def _move_to_end[Record](records: dict[str, Record], names: list[str]) -> dict[str, Record]:
    trailing_records = {name: records[name] for name in names if name in records}
    leading_records = {name: record for name, record in records.items() if name not in trailing_records}
    return leading_records | trailing_records


def _write_thumbnails(dataset: Dataset, results: Results, run_directory: Path) -> None:
    """Save test images of the most frequent confusions, so that the report can be rendered without the dataset."""
    if dataset.info.kind is not DatasetType.IMAGES:
        return
    examples = [
        find_confusion_examples(group, run_directory)
        for group in select_best_groups(group_trials(results))
        if group.trials
    ]
    example_rows = {row for by_confusion in examples for rows in by_confusion.values() for row in rows}
    rows = np.array(sorted(example_rows), int)
    images = dataset.inputs[rows]
    stride = math.ceil(max(images.shape[1:3]) / _THUMBNAIL_SIDE)
    write_arrays(get_thumbnails_path(run_directory), row=rows, pixels=images[:, ::stride, ::stride])
