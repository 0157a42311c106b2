"""A worker that is reused across models, and the error handling of calls that run model code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from bench.config.specs import ModelSpec
from bench.device import make_failure_status
from bench.registry.lookup import get_isolation_key
from bench.workers.worker import Worker, WorkerError, WorkerFunction

# The multiplier of `timeout` for a pretrained model, whose weights may have to be downloaded.
_DOWNLOAD_TIMEOUT_FACTOR = 30


class ModelWorker:
    """A worker process that is reused across models, and restarted after a failure or a user-defined model."""

    def __init__(self, timeout: float, device: str = "cpu", threads: int = 1) -> None:
        self.timeout = timeout
        self.device = device
        self.threads = threads
        self.worker: Worker | None = None
        self._isolation_key = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_worker()

    def call[Argument, Result](
        self, call: WorkerFunction[Argument, Result], argument: Argument, spec: ModelSpec
    ) -> Result:
        timeout = self.timeout * (_DOWNLOAD_TIMEOUT_FACTOR if spec.pretrained else 1)
        try:
            return self.acquire_worker(spec).call(call, argument, timeout)
        except WorkerError:
            self.stop_worker()
            raise

    def acquire_worker(self, spec: ModelSpec) -> Worker:
        """Return a running worker that may build `spec`. A user-defined model gets a dedicated process."""
        if self._isolation_key != get_isolation_key(spec):
            self.stop_worker()
        self._isolation_key = get_isolation_key(spec)
        self.worker = self.worker or Worker(self.device, self.threads)
        return self.worker

    def stop_worker(self) -> None:
        if self.worker:
            self.worker.stop()
        self.worker = None


@contextmanager
def convert_to_worker_error() -> Iterator[None]:
    """Re-raise any exception as WorkerError, so that the caller handles it like a crash.

    After a GPU error, the state of the whole process is unreliable.
    """
    try:
        yield
    except Exception as error:
        raise WorkerError(make_failure_status(error)) from error
