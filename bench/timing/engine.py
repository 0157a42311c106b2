"""The timing engine: interleaved measurement of targets in worker processes that are restarted for each replicate."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import torch

from bench.device import CPU, get_free_memory
from bench.modeling.optimization import CompilationStats
from bench.storage.status import OK, Outcome, Status
from bench.timing.sampling import MIN_REPLICATES, GroupFilter, SamplingBudget, TimingSeries, sample_replicates
from bench.timing.targets import REFERENCE_WORKLOADS, BenchmarkTarget, ReferenceTarget, TargetRunner
from bench.timing.timer import (
    BlockTiming,
    BlockWarmup,
    ReplicateResult,
    TargetGroup,
    compute_group_budgets,
    run_interleaved_blocks,
)
from bench.workers.model_worker import convert_to_worker_error
from bench.workers.worker import ProgressCallback, Worker, WorkerError, WorkerFunction

_target_runners: dict[str, TargetRunner] = {}  # The targets that this worker has prepared, keyed by name.

# The minimum free memory for starting another model, as a fraction of the free memory before any target was started.
# Below it, the remaining models are started after the running ones are timed.
_MIN_FREE_MEMORY_FRACTION = 0.5

ProgressUpdater = Callable[[float, str], None]  # Called with the completed fraction and a status message.


def prepare_target(
    argument: tuple[str, BenchmarkTarget], device: torch.device, progress_callback: ProgressCallback
) -> CompilationStats | None:
    name, target = argument
    with convert_to_worker_error():
        _target_runners[name] = target.create_runner(device)
    return _target_runners[name].compilation


def check_target(name: str, device: torch.device, progress_callback: ProgressCallback) -> object:
    with convert_to_worker_error():
        return _target_runners[name].check()


def warm_up_target(name: str, device: torch.device, progress_callback: ProgressCallback) -> float:
    with convert_to_worker_error():
        return _target_runners[name].warm_up()


def time_target_block(
    argument: tuple[str, BlockWarmup], device: torch.device, progress_callback: ProgressCallback
) -> BlockTiming:
    name, warmup = argument
    with convert_to_worker_error():
        return _target_runners[name].time_block(warmup)


@dataclass(frozen=True)
class WorkerConfig:
    device: torch.device
    num_threads: int
    timeout: float

    @property
    def long_timeout(self) -> float:
        """The timeout for long operations that report no progress, such as compilation."""
        return 10 * self.timeout

    def start_worker(self) -> Worker:
        return Worker(str(self.device), self.num_threads)


@dataclass(frozen=True)
class TargetEntry:
    target: BenchmarkTarget
    label: str  # The name of the target in the progress bar.
    model_key: str  # Entries with the same `model_key` are started together, regardless of free memory.
    version_key: str = ""  # Entries with different `version_key` values run in separate processes.
    initial_status: Status = OK  # A target is timed only if this status is OK.


class _IsolationLevel(IntEnum):
    SHARED_PROCESS = 0
    DEDICATED_PROCESS = 1
    EXCLUSIVE = 2  # The target fits in memory only when no other target is running.


class _ReplicateAbortedError(Exception):
    """A worker failed during timing. The failure has been handled, and the other targets must be restarted."""


class TimingEngine:
    def __init__(
        self,
        entries: Mapping[str, TargetEntry],
        worker_config: WorkerConfig,
        update_progress: ProgressUpdater = lambda *_: None,
    ) -> None:
        self.entries = dict(entries)
        self.worker_config = worker_config
        self.update_progress = update_progress
        self.budget = SamplingBudget(0, 0)
        self.series = {name: TimingSeries(entry.initial_status) for name, entry in entries.items()}
        self.isolation = dict.fromkeys(entries, _IsolationLevel.SHARED_PROCESS)
        self.reference_names: list[str] = []

    def add_reference_workloads(self) -> None:
        """Add the reference workloads, whose step times are then stored with every replicate."""
        self.reference_names = list(REFERENCE_WORKLOADS)
        for name in self.reference_names:
            self.entries[name] = TargetEntry(ReferenceTarget(name), "the reference workloads", "references")
            self.series[name] = TimingSeries(is_checked=True)
            self.isolation[name] = _IsolationLevel.SHARED_PROCESS

    def measure_groups(
        self, groups: list[TargetGroup], budget: SamplingBudget, select_inconclusive: GroupFilter
    ) -> None:
        self.budget = budget
        sample_replicates(groups, self.series, self._run_replicate, budget, select_inconclusive)

    def _report_progress(self, activity: str) -> None:
        longest_series = max(self.series.values(), key=lambda series: len(series.replicates))
        progress = min(
            len(longest_series.replicates) / MIN_REPLICATES,
            longest_series.elapsed_seconds / max(self.budget.total_seconds, 1e-9),
            0.99,
        )
        self.update_progress(progress, f"replicate {len(longest_series.replicates) + 1}, {activity}")

    def _run_replicate(self, groups: Sequence[TargetGroup]) -> dict[str, ReplicateResult]:
        results: dict[str, ReplicateResult] = {}
        names = [name for group in groups for name in group]
        while pending_names := self._drop_failed_targets(name for name in names if name not in results):
            try:
                with ExitStack() as exit_stack:
                    results |= self._time_running_targets(
                        groups, self._start_targets_within_memory(pending_names, exit_stack)
                    )
            except _ReplicateAbortedError:
                continue
        return results

    def _drop_failed_targets(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.series[name].status.ok]

    def _start_targets_within_memory(self, pending_names: list[str], exit_stack: ExitStack) -> dict[str, Worker]:
        """Start as many of `pending_names` as fit in memory, usually all, and return the worker of each."""
        running: dict[str, Worker] = {}
        concurrent_names = [name for name in pending_names if self.isolation[name] < _IsolationLevel.EXCLUSIVE]
        if not concurrent_names:
            self._start_targets(pending_names[:1], running, exit_stack)
            return running
        devices = {CPU, self.worker_config.device}
        min_free_bytes = {device: _MIN_FREE_MEMORY_FRACTION * get_free_memory(device) for device in devices}
        for names in _group_names_by(concurrent_names, lambda name: self.entries[name].model_key):
            if running and any(get_free_memory(device) < min_free_bytes[device] for device in devices):
                break
            self._start_targets(names, running, exit_stack)
        if running:
            self._start_targets(self.reference_names, running, exit_stack)
        return running

    def _start_targets(self, names: list[str], running: dict[str, Worker], exit_stack: ExitStack) -> None:
        """Start the targets in `names` and add their workers to `running`.

        If a worker fails, it is restarted without the target that failed.
        """
        shares_memory = bool(running) or len(names) > 1
        while pending_names := [
            name
            for name in self._drop_failed_targets(names)
            if name not in running and self._can_start_target(name, shares_memory)
        ]:
            process_targets = _group_names_by(pending_names, self._get_process_key)[0]
            worker = exit_stack.enter_context(self.worker_config.start_worker())
            try:
                for name in process_targets:
                    self._prepare_target(name, worker)
            except WorkerError as error:
                worker.stop()
                self._handle_worker_failure(
                    name, error.status, shares_process=len(process_targets) > 1, shares_memory=shares_memory
                )
            else:
                running |= dict.fromkeys(process_targets, worker)

    def _can_start_target(self, name: str, shares_memory: bool) -> bool:
        return not shares_memory or self.isolation[name] < _IsolationLevel.EXCLUSIVE

    def _get_process_key(self, name: str) -> object:
        entry = self.entries[name]
        return name if self.isolation[name] else (entry.model_key, entry.version_key)

    def _prepare_target(self, name: str, worker: Worker) -> None:
        entry = self.entries[name]
        series = self.series[name]
        self._report_progress(f"preparing {entry.label}")
        timeout = self.worker_config.long_timeout if entry.target.has_slow_setup else self.worker_config.timeout
        compilation = worker.call(prepare_target, (name, entry.target), timeout)
        series.compilation = series.compilation or compilation
        if not series.is_checked:
            series.check_result = worker.call(check_target, name, self.worker_config.long_timeout)
            series.is_checked = True

    def _time_running_targets(
        self, groups: Sequence[TargetGroup], running: dict[str, Worker]
    ) -> dict[str, ReplicateResult]:
        def call_worker(name: str, function: WorkerFunction[Any, Any], argument: object) -> Any:
            try:
                return running[name].call(function, argument, self.worker_config.timeout)
            except WorkerError as error:
                shares_process = list(running.values()).count(running[name]) > 1
                self._handle_worker_failure(name, error.status, shares_process, shares_memory=len(running) > 1)
                raise _ReplicateAbortedError from None

        self._report_progress("timing")
        call_seconds = {name: call_worker(name, warm_up_target, name) for name in running}
        running_groups = ([name for name in group if name in running] for group in groups)
        group_budgets = compute_group_budgets(
            list(filter(None, running_groups)), call_seconds, self.budget.replicate_seconds
        )
        if reference_names := [name for name in self.reference_names if name in running]:
            group_budgets.append((reference_names, self.budget.replicate_seconds))
        results = run_interleaved_blocks(
            group_budgets, call_seconds, lambda name, warmup: call_worker(name, time_target_block, (name, warmup))
        )
        reference_seconds = {name: results.pop(name).timing.step_seconds for name in reference_names}
        return {
            name: replace(result, timing=replace(result.timing, references=reference_seconds))
            for name, result in results.items()
        }

    def _handle_worker_failure(self, name: str, status: Status, shares_process: bool, shares_memory: bool) -> None:
        """Increase the isolation level of target `name`, or record `status` as its failure.

        A target can corrupt a shared process or exhaust memory and make another target fail. A failure is therefore
        recorded only if it also occurs in isolation.
        """
        if status.outcome is Outcome.OUT_OF_MEMORY and shares_memory and name not in self.reference_names:
            self.isolation[name] = _IsolationLevel.EXCLUSIVE
        elif status.outcome is not Outcome.UNSUPPORTED and shares_process:
            self.isolation[name] = _IsolationLevel.DEDICATED_PROCESS
        else:
            self.series[name].status = status
            self.series[name].replicates = []


def _group_names_by(names: list[str], key: Callable[[str], object]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return list(groups.values())
