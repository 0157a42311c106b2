import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bench
from processes import SCORE_COLUMNS

pytestmark = pytest.mark.slow
# The network namespace has only a loopback interface, which isolates Ray from the host's network. The PID namespace
# terminates every Ray process when the script exits.
UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture(scope="module")
def scenario_directory(tmp_path_factory):
    """Execute ray_scenario.py and return the directory that contains its runs."""
    pytest.importorskip("ray")
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("needs network namespaces")
    directory = tmp_path_factory.mktemp("ray")
    command = [*UNSHARE_COMMAND, sys.executable, Path(__file__).with_name("ray_scenario.py"), directory]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stdout + process.stderr
    return directory


def test_sweep_survives_node_failure(scenario_directory):
    assert set(bench.load(scenario_directory / "remote").summary.status) == {"ok"}


def test_remote_scores_match_local_scores(scenario_directory):
    remote_run, local_run = (bench.load(scenario_directory / name) for name in ("remote", "local"))
    assert remote_run.summary[SCORE_COLUMNS].equals(local_run.summary[SCORE_COLUMNS])
    assert remote_run.curves.val_loss.equals(local_run.curves.val_loss)


def test_remote_checkpoints_are_copied_to_run_directory(scenario_directory):
    remote_run = bench.load(scenario_directory / "remote")
    assert len(list((remote_run.folder / "checkpoints").iterdir())) == len(remote_run.summary)


def test_remote_crash_falls_back_to_reference_mode(scenario_directory):
    (row,) = bench.load(scenario_directory / "crashing").summary.itertuples()
    assert row.status == "ok"
    assert "crashed" in row.fallback


def test_remote_search_matches_local_search(scenario_directory):
    remote_run, local_run = (bench.load(scenario_directory / name) for name in ("tuned-remote", "tuned-local"))
    assert not remote_run.failures
    assert len(remote_run.tuning) == 2
    assert remote_run.tuning.val_loss.equals(local_run.tuning.val_loss)


def test_invalid_token_exits_without_traceback(scenario_directory):
    exit_status, stderr = json.loads((scenario_directory / "invalid_token.json").read_text())
    assert exit_status == 2, stderr
    assert "Traceback" not in stderr
