"""Stopping a CLI process with SIGKILL, SIGTERM or SIGINT."""

import contextlib
import os
import random
import signal
import time

import pytest

import bench
from bench import BadInputError
from bench.storage.results import read_results
from processes import SCORE_COLUMNS, list_descendants, requires_posix_signals, stop_process, wait_until

COMMAND = ["run", "--dataset=digits", "--models=mlp-dropout", "--measure=accuracy", "--device=cpu", "--threads=1"]
pytestmark = [requires_posix_signals, pytest.mark.usefixtures("no_html_report")]


def read_finished_trials(run_directory):
    with contextlib.suppress(BadInputError):
        return read_results(run_directory).trials
    return {}


@pytest.mark.slow
def test_killed_sweep_resumes_to_identical_results(start_cli_process, cli, tmp_path):
    """The environment variable KILLS sets the number of SIGKILLs. Use 20 for a stress test."""
    kill_count = int(os.environ.get("KILLS", "2"))
    rng = random.Random(0)
    seeds = ",".join(map(str, range(kill_count + 1)))
    command = [*COMMAND, "--epochs=25", "--set=lr=0.001,0.003", f"--seeds={seeds}"]
    assert cli(*command, "--out", tmp_path / "reference")[0] == 0
    reference_run = bench.load(tmp_path / "reference")

    run_directory = tmp_path / "killed"
    finished_trials = {}
    for _ in range(kill_count):
        process = start_cli_process(*command, "--out", run_directory)
        wait_until(lambda process=process: "Training" in process.stdout.readline(), process)
        time.sleep(rng.uniform(0, 2) * reference_run.summary.train_seconds.min())
        stop_process(process, signal.SIGKILL)
        previous_trials, finished_trials = finished_trials, read_finished_trials(run_directory)
        assert previous_trials.items() <= finished_trials.items()
    assert 0 < len(finished_trials) < len(reference_run.summary)

    assert cli(*command, "--out", run_directory)[0] == 0
    resumed_run = bench.load(run_directory)
    # The record of a repeated trial would differ in `train_seconds`.
    assert finished_trials.items() <= resumed_run.results.trials.items()
    assert resumed_run.summary[SCORE_COLUMNS].equals(reference_run.summary[SCORE_COLUMNS])
    assert resumed_run.curves.val_loss.equals(reference_run.curves.val_loss)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_interrupted_run_writes_partial_report(start_cli_process, tmp_path, signal_number):
    process = start_cli_process(*COMMAND, "--set=epochs=1,100000", "--jobs=2", "--out", tmp_path)
    wait_until(lambda: read_finished_trials(tmp_path), process)
    assert "Stopped" in stop_process(process, signal_number)
    assert process.returncode == 1
    assert "did not finish" in (tmp_path / "report.html").read_text()
    assert bench.load(tmp_path).summary.status.tolist() == ["ok"]


def test_sigint_during_imports_prints_no_traceback(start_cli_process, tmp_path):
    process = start_cli_process(*COMMAND, "--out", tmp_path / "run")
    # The fork server exceeds 100 MB while it is importing torch.
    wait_until(lambda: any(child.memory_info().rss > 100e6 for child in list_descendants(process)), process)
    assert stop_process(process, signal.SIGINT) == "Stopped.\n"
