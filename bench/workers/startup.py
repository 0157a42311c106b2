"""Worker process startup, and SIGINT handling during startup."""

import multiprocessing
import os
import platform
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from bench.config.modes import MODES
from bench.config.options import Options
from bench.errors import make_unknown_name_error

PRELOAD_MODULE = "bench.workers.preload"


def get_start_method() -> str:
    """Return the multiprocessing start method, which BENCH_START_METHOD can override.

    A fork server imports torch once for all workers. Windows has no fork server, and Metal is not fork-safe.
    """
    supported_methods = ["forkserver", "spawn"] if platform.system() == "Linux" else ["spawn"]
    method = os.environ.get("BENCH_START_METHOD") or supported_methods[0]
    if method not in supported_methods:
        raise make_unknown_name_error("BENCH_START_METHOD", method, supported_methods)
    return method


def start_fork_server(options: Options | None = None) -> None:
    """Start the fork server so that its imports, including those that `options` requires, overlap the caller's."""
    if get_start_method() == "forkserver":
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload([PRELOAD_MODULE, *(_iter_optional_preloads(options) if options else ())])
        with _block_sigint_in_subprocesses():
            forkserver.ensure_running()


def _iter_optional_preloads(options: Options) -> Iterator[str]:
    if any(str(model).startswith("timm:") for model in options.models or ()):
        yield "timm"
    if "speed" in options.measure and any(MODES[name].compiler for name in options.modes or MODES):
        yield f"{PRELOAD_MODULE}_compiler"


def start_process(target: Callable[..., None], *arguments: object) -> BaseProcess:
    start_fork_server()
    context: Any = multiprocessing.get_context(get_start_method())
    process = context.Process(target=target, args=arguments)
    with _replace_main_module(), _block_sigint_in_subprocesses():
        process.start()
    return process


@contextmanager
def defer_sigint() -> Iterator[None]:
    """Defer SIGINT until the context exits.

    If SIGINT interrupts `import torch`, torch may suppress the KeyboardInterrupt or raise a different error.
    """
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def _block_sigint_in_subprocesses() -> Iterator[None]:
    """Block SIGINT in the subprocesses that are started inside the context.

    Ctrl-C signals the whole process group, and a subprocess that is still importing would print a traceback.
    """
    if sys.platform != "win32":
        resource_tracker.ensure_running()  # Starting the resource tracker later would unblock SIGINT.
    with defer_sigint():  # Subprocesses inherit the signal mask.
        yield


@contextmanager
def _replace_main_module() -> Iterator[None]:
    """Temporarily replace `__main__` with an empty module, so that workers do not re-run the caller's script."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
