"""The executor interface, and the executor that runs trials on this machine's GPUs or cores."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import NamedTuple, Protocol

import torch

from bench.config.options import Options
from bench.storage.records import TrialFailure, TrialOutcome
from bench.storage.status import Outcome
from bench.training.estimator import OptimizedModeMessage, ProgressMessage, TrialRequest
from bench.training.trial import train_trial
from bench.workers.model_worker import ModelWorker
from bench.workers.worker import WorkerError

# Multiplier for --timeout, because compilation and feature fitting on a large table report no progress.
TIMEOUT_FACTOR = 10


class TrialObserver(Protocol):
    def report_progress(self, request: TrialRequest, progress: float) -> None: ...

    def report_result(self, record: TrialOutcome) -> None: ...


class WorkerResources(NamedTuple):
    device: str
    num_threads: int


def assign_worker_resources(options: Options, device: torch.device, num_threads: int) -> list[WorkerResources]:
    """Return the device and thread count for each of the `options.jobs` workers."""
    threads_per_worker = options.threads or max(num_threads // options.jobs, 1)
    use_all_gpus = device.type == "cuda" and options.device.lower() in ("auto", "cuda")
    if use_all_gpus:
        return [
            WorkerResources(f"cuda:{job_index % torch.cuda.device_count()}", threads_per_worker)
            for job_index in range(options.jobs)
        ]
    return [WorkerResources(str(device), threads_per_worker)] * options.jobs


@dataclass(frozen=True)
class LocalExecutor:
    worker_resources: list[WorkerResources]
    timeout: float

    def run_trials(self, requests: Sequence[TrialRequest], observer: TrialObserver) -> None:
        """Run `requests`. A trial that fails in an optimized mode is retried in eager fp32 in a new process."""
        queue = deque(requests)
        slots = [_WorkerSlot(resources, TIMEOUT_FACTOR * self.timeout, observer) for resources in self.worker_resources]
        try:
            while queue or any(slot.attempt for slot in slots):
                for slot in slots:
                    if queue and not slot.attempt:
                        slot.start_attempt(_TrialAttempt(queue.popleft()))
                for slot in _wait_for_messages(slots):
                    slot.process_message()
        finally:
            for slot in slots:
                slot.stop_worker()


@dataclass
class _TrialAttempt:
    """One execution of a trial: in an optimized mode, or with the eager reference implementation as a fallback."""

    request: TrialRequest
    optimized_mode: str | None = None  # The mode name, set when the worker switches to an optimized mode.
    fallback_reason: str | None = None
    failed_attempt_seconds: float = 0.0

    def make_fallback_attempt(self, record: TrialOutcome, elapsed_seconds: float) -> "_TrialAttempt | None":
        """Return the fallback attempt, or None if an optimized mode cannot have caused the failure in `record`."""
        if record.status.ok or not self.optimized_mode:
            return None
        if record.status.outcome is Outcome.DIVERGED and self.request.trial.is_search:
            # Divergence is expected, because a search samples learning rates that are too high.
            return None
        if record.status.outcome is Outcome.UNSUPPORTED and self.request.trial.recipe.mode != "auto":
            # The requested mode is unsupported on this machine, which the record's status reports.
            return None
        fallback_reason = f"{record.status} (mode {self.optimized_mode})"
        return _TrialAttempt(
            replace(self.request, use_reference_mode=True),
            fallback_reason=fallback_reason,
            failed_attempt_seconds=elapsed_seconds,
        )

    def finalize_record(self, record: TrialOutcome) -> TrialOutcome:
        # If the eager fallback also fails, the optimized mode is not the cause, so `fallback_reason` is not recorded.
        if self.fallback_reason is None or isinstance(record, TrialFailure):
            return record
        return replace(
            record,
            fallback=self.fallback_reason,
            train_seconds=record.train_seconds + self.failed_attempt_seconds,
        )


class _WorkerSlot(ModelWorker):
    """Runs consecutive trials without blocking, so that several slots can work at the same time."""

    def __init__(self, resources: WorkerResources, timeout: float, observer: TrialObserver) -> None:
        super().__init__(timeout, *resources)
        self.observer = observer
        self.attempt: _TrialAttempt | None = None

    def start_attempt(self, attempt: _TrialAttempt) -> None:
        self.attempt = attempt
        self.acquire_worker(attempt.request.trial.model).submit(train_trial, attempt.request, self.timeout)

    def process_message(self) -> None:
        """Receive and handle the next message from the worker."""
        assert self.worker and self.attempt
        attempt = self.attempt
        try:
            is_done, record = self.worker.receive_message(self._handle_progress)
            if not is_done:
                return
        except WorkerError as error:
            record = attempt.request.record.to_failure(error.status)
        fallback_attempt = attempt.make_fallback_attempt(record, self.worker.elapsed_seconds)
        self.attempt = None
        if fallback_attempt or not record.is_finished:
            self.stop_worker()
        if fallback_attempt:
            self.start_attempt(fallback_attempt)
        else:
            self.observer.report_result(attempt.finalize_record(record))

    def _handle_progress(self, message: OptimizedModeMessage | ProgressMessage) -> None:
        assert self.attempt
        if isinstance(message, OptimizedModeMessage):
            self.attempt.optimized_mode = message.mode
        else:
            self.observer.report_progress(self.attempt.request, message.fraction)


def _wait_for_messages(slots: list[_WorkerSlot]) -> list[_WorkerSlot]:
    """Wait for and return the busy slots whose worker has sent a message or has timed out."""
    busy_workers = {slot: slot.worker for slot in slots if slot.attempt and slot.worker}
    timeout = min(worker.seconds_until_timeout for worker in busy_workers.values())
    ready_connections = wait([worker.connection for worker in busy_workers.values()], timeout)
    return [
        slot
        for slot, worker in busy_workers.items()
        if worker.connection in ready_connections or not worker.seconds_until_timeout
    ]


class Executor(Protocol):
    def run_trials(self, requests: Sequence[TrialRequest], observer: TrialObserver) -> None:
        """Pass one record per request to `observer`, after the trial's files are written to the run directory."""


@contextmanager
def open_executor(options: Options, device: torch.device, num_threads: int) -> Iterator[Executor]:
    """Yield the executor that `options` selects. An unusable cluster raises BadInputError before any trial starts."""
    worker_resources = assign_worker_resources(options, device, num_threads)
    if not options.ray:
        yield LocalExecutor(worker_resources, options.timeout)
        return
    from bench.runner.ray_cluster import connect_to_cluster

    with connect_to_cluster(options, worker_resources[0].num_threads) as cluster:
        yield cluster
