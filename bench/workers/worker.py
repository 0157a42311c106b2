"""A worker subprocess that starts quickly and exits when its parent does.

A model that crashes or hangs terminates only its worker, and the caller's torch settings are never modified.
"""

import importlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Self

import psutil

from bench.errors import BenchError
from bench.storage.status import KILLED, Outcome, Status
from bench.workers.startup import PRELOAD_MODULE, start_process

if TYPE_CHECKING:
    import torch


ProgressCallback = Callable[[Any], None]  # Sends a progress message from the worker to its parent.
type WorkerFunction[Argument, Result] = Callable[[Argument, torch.device, ProgressCallback], Result]
_STARTUP_TIMEOUT_SECONDS = 300
_EXIT_TIMEOUT_SECONDS = 1


class WorkerError(BenchError):
    """A worker crashed, timed out or is in an unusable state."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status  # The status to record for the interrupted call.


class _MessageType(Enum):
    READY = auto()
    PROGRESS = auto()
    RESULT = auto()
    ERROR = auto()


class Worker:
    """Runs `function(argument, device, progress_callback)` in a subprocess, one call at a time."""

    def __init__(self, device: str, num_threads: int) -> None:
        self.connection, child_connection = multiprocessing.Pipe()
        self.process = start_process(_run_worker_loop, child_connection, dict(os.environ), device, num_threads)
        child_connection.close()
        self.timeout = 0.0  # Maximum number of seconds between messages.
        self._is_ready = False
        self._is_busy = False
        self._last_message_time = self._call_start_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call[Argument, Result](
        self,
        function: WorkerFunction[Argument, Result],
        argument: Argument,
        timeout: float,
        progress_callback: ProgressCallback = lambda _: None,
    ) -> Result:
        self.submit(function, argument, timeout)
        return self.wait_for_result(progress_callback)

    def wait_for_result(self, progress_callback: ProgressCallback = lambda _: None) -> Any:
        """Wait for the submitted call to finish and return its result."""
        while True:
            is_done, result = self.receive_message(progress_callback)
            if is_done:
                return result

    def submit[Argument, Result](
        self, function: WorkerFunction[Argument, Result], argument: Argument, timeout: float
    ) -> None:
        self.timeout = timeout
        self._is_busy = True
        self._last_message_time = self._call_start_time = time.monotonic()
        with suppress(OSError):  # A terminated worker is detected on the next read.
            self.connection.send((function, argument))

    @property
    def seconds_until_timeout(self) -> float:
        timeout = self.timeout if self._is_ready else _STARTUP_TIMEOUT_SECONDS
        return max(self._last_message_time + timeout - time.monotonic(), 0)

    @property
    def elapsed_seconds(self) -> float:
        """The seconds since the last call started, excluding worker startup."""
        return time.monotonic() - self._call_start_time

    def receive_message(self, progress_callback: ProgressCallback) -> tuple[bool, Any]:
        """Receive one message and return `(is_done, result)`. `result` is valid only if `is_done` is true."""
        message_type, payload = self._read_message()
        self._last_message_time = time.monotonic()
        self._is_busy = message_type in (_MessageType.READY, _MessageType.PROGRESS)
        if message_type is _MessageType.READY:
            self._is_ready = True
            self._call_start_time = self._last_message_time
        elif message_type is _MessageType.PROGRESS:
            progress_callback(payload)
        elif message_type is _MessageType.ERROR:
            raise payload
        return message_type is _MessageType.RESULT, payload

    def _read_message(self) -> tuple[_MessageType, Any]:
        if not self.connection.poll(self.seconds_until_timeout):
            self.stop()
            reason = (
                f"no progress for {self.timeout:g} s (see --timeout)"
                if self._is_ready
                else f"the worker process did not start within the timeout of {_STARTUP_TIMEOUT_SECONDS} s"
            )
            raise WorkerError(Status(Outcome.HUNG, reason))
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self.process.join(5)
            self.stop()
            raise WorkerError(_convert_exit_code_to_status(self.process.exitcode)) from None

    def stop(self) -> None:
        if self.process.is_alive():
            _kill_child_processes(self.process.pid)
        self.connection.close()
        # An idle worker releases its semaphores and exits.
        self.process.join(0 if self._is_busy else _EXIT_TIMEOUT_SECONDS)
        self.process.kill()
        self.process.join()


def _convert_exit_code_to_status(exit_code: int | None) -> Status:
    if exit_code == -9:
        return KILLED
    if exit_code and exit_code < 0:
        return Status(Outcome.CRASHED, f"the worker received signal {-exit_code} ({signal.strsignal(-exit_code)})")
    return Status(Outcome.CRASHED, f"exit status {exit_code}")


def _kill_child_processes(pid: int | None) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):  # The children include compiler subprocesses.
            with suppress(psutil.Error):
                child.kill()


def _run_worker_loop(connection: Connection, environment: dict[str, str], device_name: str, num_threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    threading.Thread(target=_wait_for_parent_and_exit, daemon=True).start()
    os.environ.clear()  # The inherited environment dates from the start of the fork server.
    os.environ.update(environment)
    # By default, idle Intel and LLVM OpenMP threads busy-wait for 200 ms, overlapping the next process's block.
    os.environ.setdefault("KMP_BLOCKTIME", "5")
    # Import now, so that a spawned worker's import time is excluded from its first trial.
    importlib.import_module(PRELOAD_MODULE)

    import torch

    from bench.device import configure_worker

    def send_progress(message: object) -> None:
        connection.send((_MessageType.PROGRESS, message))

    device = torch.device(device_name)
    configure_worker(device, num_threads)
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        connection.send((_MessageType.READY, None))
        while True:
            function, argument = connection.recv()
            try:
                connection.send((_MessageType.RESULT, function(argument, device, send_progress)))
            except BenchError as error:
                connection.send((_MessageType.ERROR, error))


def _wait_for_parent_and_exit() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _kill_child_processes(os.getpid())
    os._exit(1)
