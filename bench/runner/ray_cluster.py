"""Trial execution on an existing Ray cluster.

Data, code and output files are transferred through Ray, so no shared file system is required.
"""

import os
import socket
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bench.config.options import Options
from bench.config.specs import ModelSpec, WeightsFile
from bench.data import cache
from bench.errors import BadInputError, format_error
from bench.registry.importing import find_import_root
from bench.registry.lookup import get_model_file, load_model_entry, replace_model_file
from bench.runner.executors import LocalExecutor, TrialObserver, WorkerResources
from bench.storage.records import TrialOutcome
from bench.storage.run_directory import get_checkpoint_path, get_predictions_path, write_atomically
from bench.storage.status import Outcome, Status
from bench.training.estimator import TrialRequest

FileContents = dict[str, bytes]  # File contents, keyed by relative path.
_MAX_RETRIES = 3  # The maximum number of retries of a trial after a worker or node failure.
_CONNECT_TIMEOUT_SECONDS = 5
_PACKAGE_NAME = "mlp-cnn-bench"


@contextmanager
def connect_to_cluster(options: Options, num_threads: int) -> Iterator["RayExecutor"]:
    address = str(options.ray)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError as error:
        raise BadInputError(
            f"--ray {address} requires Ray, but `import ray` failed ({format_error(error)}). "
            "Install this package with its `ray` extra."
        ) from error
    was_initialized = ray.is_initialized()
    try:
        # Test the connection first: Ray retries an invalid address for minutes, and starts a new cluster for "local".
        if address != "auto":
            host, _, port = address.removeprefix("ray://").rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
        if not was_initialized:
            ray.init(address, logging_level="ERROR", log_to_driver=False)
    except (OSError, ValueError, RuntimeError, OverflowError, ray.exceptions.RayError) as error:
        raise BadInputError(
            f"Cannot connect to a Ray cluster at --ray {address} ({format_error(error)}). "
            "Start one with `ray start`, pass its HOST:PORT to --ray, and store its token in ~/.ray/auth_token."
        ) from error
    try:
        yield RayExecutor(ray, options, num_threads)
    finally:
        if not was_initialized:
            ray.shutdown()


class RayExecutor:
    def __init__(self, ray: Any, options: Options, num_threads: int) -> None:
        self.ray = ray
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        uses_gpus = options.device.lower() != "cpu" and any(node.get("GPU") for node in nodes)
        self.gpus_per_trial = 1 if uses_gpus else 0
        max_cpus = int(max(node.get("CPU", 0) for node in nodes if node.get("GPU", 0) >= self.gpus_per_trial))
        required_cpus = options.threads or 1
        if max_cpus < required_cpus:  # Ray would wait indefinitely for a large enough node.
            raise BadInputError(
                f"--threads {required_cpus} requires a Ray node with at least {required_cpus} CPUs; "
                f"the largest eligible node of --ray {options.ray} has {max_cpus}. "
                "Lower --threads or add a larger node."
            )
        self.resources = WorkerResources("cuda:0" if uses_gpus else "cpu", min(num_threads, max_cpus))
        self.timeout = options.timeout
        # Object references of uploaded datasets, reused across the trials of a search.
        self.dataset_refs: dict[Path, object] = {}

    def run_trials(self, requests: Sequence[TrialRequest], observer: TrialObserver) -> None:
        pending = self._submit_trials(requests)
        try:
            while pending:
                # The timeout lets Ctrl-C interrupt the wait.
                finished_refs, _ = self.ray.wait(list(pending), timeout=1)
                for task_ref in finished_refs:
                    observer.report_result(self._collect_result(task_ref, pending.pop(task_ref)))
        finally:
            for task_ref in pending:
                self.ray.cancel(task_ref, force=True)

    def _submit_trials(self, requests: Sequence[TrialRequest]) -> dict[object, TrialRequest]:
        remote_decorator = self.ray.remote(
            num_cpus=self.resources.num_threads, num_gpus=self.gpus_per_trial, max_retries=_MAX_RETRIES
        )
        remote_function = remote_decorator(_train_on_node)
        for cache_entry in {request.dataset_directory for request in requests} - self.dataset_refs.keys():
            self.dataset_refs[cache_entry] = self.ray.put(_read_dataset_files(cache_entry))
        models = {request.trial.model.name: request.trial.model for request in requests}
        code_refs = {name: self.ray.put(_read_model_files(spec)) for name, spec in models.items()}
        executor = LocalExecutor([self.resources], self.timeout)
        driver_version = version(_PACKAGE_NAME)
        return {
            remote_function.remote(
                request,
                self.dataset_refs[request.dataset_directory],
                code_refs[request.trial.model.name],
                executor,
                driver_version,
            ): request
            for request in requests
        }

    def _collect_result(self, task_ref: object, request: TrialRequest) -> TrialOutcome:
        try:
            record, outputs = self.ray.get(task_ref)
        except self.ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            return request.record.to_failure(Status(Outcome.FAILED, format_error(cause)))
        for path, content in zip(_get_output_paths(request), outputs, strict=True):
            if content is not None:
                write_atomically(path, content)
        return record


class _RecordCollector:
    """The observer on a cluster node. It stores the final record and ignores progress updates."""

    record: TrialOutcome

    def report_progress(self, request: TrialRequest, progress: float) -> None:
        pass

    def report_result(self, record: TrialOutcome) -> None:
        self.record = record


def _train_on_node(
    request: TrialRequest,
    dataset_files: FileContents,
    model_files: FileContents,
    executor: LocalExecutor,
    driver_version: str,
) -> tuple[TrialOutcome, list[bytes | None]]:
    """Run `request` on a cluster node. Outputs go to a temporary directory, so Ray can safely retry the task."""
    if version(_PACKAGE_NAME) != driver_version:
        raise RuntimeError(
            f"the Ray node has {_PACKAGE_NAME} {version(_PACKAGE_NAME)}; "
            f"expected the driver's version, {driver_version}"
        )
    cache_entry = cache.ensure_cache_entry(
        f"ray {request.dataset_directory.name}", "", None, lambda directory: _write_files(directory, dataset_files)
    )
    with tempfile.TemporaryDirectory() as temp_directory, cache.lease_cache_entries([cache_entry]):
        model = _unpack_model_files(request.trial.model, model_files, Path(temp_directory))
        request = replace(
            request,
            trial=replace(request.trial, model=model),
            dataset_directory=cache_entry,
            run_directory=Path(temp_directory),
        )
        observer = _RecordCollector()
        # Train in a subprocess, because Ray would reuse a corrupted worker process for the next trial.
        executor.run_trials([request], observer)
        return observer.record, [path.read_bytes() if path.exists() else None for path in _get_output_paths(request)]


def _get_output_paths(request: TrialRequest) -> list[Path]:
    name = request.trial.name
    return [get_predictions_path(request.run_directory, name), get_checkpoint_path(request.run_directory, name)]


def _read_dataset_files(cache_entry: Path) -> FileContents:
    return _read_files(cache_entry, (path for path in cache_entry.iterdir() if path.name != cache.MANIFEST_FILENAME))


def _read_model_files(spec: ModelSpec) -> FileContents:
    """Return the source and weights files of `spec`. The file that defines the model is the first entry."""
    file = get_model_file(spec)
    source_files = _read_files(find_import_root(file), load_model_entry(spec).files) if file else {}
    files = {f"code/{name}": content for name, content in source_files.items()}
    if spec.weights:
        files[_get_weights_filename(spec.weights)] = Path(spec.weights.path).read_bytes()
    return files


def _unpack_model_files(spec: ModelSpec, files: FileContents, directory: Path) -> ModelSpec:
    _write_files(directory, files)
    if get_model_file(spec):
        spec = replace_model_file(spec, directory / next(iter(files)))
    if spec.weights:
        spec = replace(spec, weights=replace(spec.weights, path=str(directory / _get_weights_filename(spec.weights))))
    return spec


def _get_weights_filename(weights: WeightsFile) -> str:
    return f"weights{Path(weights.path).suffix}"


def _read_files(root: Path, paths: Iterable[Path]) -> FileContents:
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def _write_files(root: Path, files: FileContents) -> None:
    for name, content in files.items():
        write_atomically(root / name, content)
