"""Imports that every worker needs, run once by the fork server. This module must not initialize a device."""

import atexit
import gc
import importlib
import multiprocessing
import os
import sys
import threading

_PRELOADED_MODULES = (
    "torch._dynamo",  # Every torch optimizer imports torch._dynamo.
    "torchvision.transforms.v2",
    "bench.modeling.summary",
    "bench.timing.matrix",
    "bench.training.trial",
)


def _exit_with_parent(parent_pid: int, imports_done: threading.Event) -> None:
    """Exit if process `parent_pid` terminates during the imports. The fork server detects that only after them."""
    while not imports_done.wait(0.1):
        if os.getppid() != parent_pid:
            os._exit(1)


def _import_worker_modules() -> None:
    imports_done = threading.Event()
    watchdog_thread = threading.Thread(target=_exit_with_parent, args=(os.getppid(), imports_done), daemon=True)
    watchdog_thread.start()
    gc.disable()  # Garbage collection would account for 20% of the import time.
    try:
        for module_name in _PRELOADED_MODULES:
            importlib.import_module(module_name)
        # Otherwise the garbage collector triggers copy-on-write for every page that it visits in a forked worker.
        gc.freeze()
    finally:
        gc.enable()
        imports_done.set()
        watchdog_thread.join()  # Forking a multithreaded process is unsafe.


def _register_exit_handler() -> None:
    """Prevent Triton from reporting the objects frozen by gc.freeze() as leaks at interpreter shutdown."""
    if multiprocessing.parent_process() is None:  # This is the fork server, which needs no cleanup.
        atexit.register(os._exit, 0)
    elif "triton" in sys.modules:
        atexit.register(gc.unfreeze)


_import_worker_modules()
_register_exit_handler()
