"""Utilities that monitor and stop a CLI subprocess."""

import os
import signal
import sys
import time

import psutil
import pytest

# Summary columns that must not depend on the process in which a trial runs.
SCORE_COLUMNS = ["model", "seed", "setting", "best_epoch", "val_score", "test_score"]
requires_posix_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def stop_process(process, signal_number):
    """Send `signal_number` to `process`, assert that no traceback or child process remains, and return its output.

    SIGINT goes to the whole process group, as with Ctrl-C.
    """
    descendants = list_descendants(process)
    if signal_number == signal.SIGINT:
        os.killpg(process.pid, signal_number)
    else:
        process.send_signal(signal_number)
    output = process.communicate(timeout=120)[0]
    running = psutil.wait_procs(descendants, timeout=5)[1]
    assert [child for child in running if child.status() != psutil.STATUS_ZOMBIE] == []
    assert "Traceback" not in output, output
    return output
