"""The `gate` fixture, on slowdowns that are much larger than timing noise."""

import os
import subprocess
import sys

import pytest

from projects import LAYERS_TEMPLATE, MODEL_SOURCE, commit_all, replace_in_file

pytestmark = pytest.mark.integration

GATE_TESTS_SOURCE = """
import time
import layers
from my_net import build

OPTIONS = {"input_shape": (4,), "outputs": 2, "threshold": 0.5, "device": "cpu"}

def make_job(call_count):
    return lambda: [layers.Delay()(None) for _ in range(call_count)]

def test_job(gate):
    gate.job(make_job, 2, base="HEAD", threshold=0.5, device="cpu")

def test_function(gate):
    gate.model(build, base="HEAD", **OPTIONS)

def test_file(gate):
    gate.model("my_net.py:build", base="HEAD", phase="inference", **OPTIONS)

def test_high_threshold(gate):
    gate.model(build, base="HEAD", **OPTIONS | {"threshold": 50})

def test_callables(gate):
    gate(lambda: time.sleep(0.002), against=lambda: time.sleep(0.02))

def test_no_base(gate):
    gate.model(build, **OPTIONS)

def test_unknown_base(gate):
    gate.model(build, base="absent", **OPTIONS)

def test_never_called(gate):
    pass
"""
INLINE_MODEL_TEST_SOURCE = f"""{MODEL_SOURCE}
def test_inline_model(gate):
    gate.model(build, base="HEAD", input_shape=(4,), outputs=2, threshold=0.5, device="cpu", budget=0)
"""


def create_repository(directory, test_source):
    (directory / "my_net.py").write_text(MODEL_SOURCE)
    (directory / "layers.py").write_text(LAYERS_TEMPLATE.format(0.002))
    (directory / "test_gates.py").write_text(test_source)
    commit_all(directory)
    return directory


def run_pytest(directory, *arguments):
    # The PYTEST_* environment variables of an outer xdist worker would disable the benchmarks of the subprocess.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", f"--basetemp={directory}-tmp", *arguments]
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    return pytest.RunResult(process.returncode, process.stdout.splitlines(), process.stderr.splitlines(), duration=0)


@pytest.mark.slow
class TestSlowdownInImportedModule:
    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, tmp_path_factory):
        repository = create_repository(tmp_path_factory.mktemp("slowdown"), GATE_TESTS_SOURCE)
        replace_in_file(repository / "layers.py", "0.002", "0.02")
        return run_pytest(repository)

    def test_outcome_counts(self, result):
        result.assert_outcomes(passed=2, failed=6)

    @pytest.mark.parametrize("test_name", ["test_function", "test_file", "test_job"])
    def test_slowdown_fails_gate(self, result, test_name):
        result.stdout.fnmatch_lines([f"*{test_name} too slow*"])

    @pytest.mark.parametrize("test_name", ["test_high_threshold", "test_callables"])
    def test_time_ratio_below_threshold_passes(self, result, test_name):
        result.stdout.fnmatch_lines([f"*{test_name} passed*"])

    def test_slowdown_is_attributed_to_layer(self, result):
        result.stdout.fnmatch_lines(["*speed slower: * samples/s to * samples/s, 0.*; in 0 (Delay) +* ms*"])

    @pytest.mark.parametrize(
        "reason",
        ["a baseline model or commit is required", "git rev-parse", "the test never called the `gate` fixture"],
    )
    def test_gate_without_comparison_fails(self, result, reason):
        result.stdout.fnmatch_lines([f"*compared nothing: {reason}*"])


def test_size_increase_fails_gate_in_importlib_mode(tmp_path):
    repository = create_repository(tmp_path, INLINE_MODEL_TEST_SOURCE)
    extra_layers = "nn.Linear(outputs, 999), nn.Linear(999, outputs)"
    replace_in_file(repository / "test_gates.py", "outputs))", f"outputs), {extra_layers})")
    result = run_pytest(repository, "--import-mode=importlib")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*peak memory larger*", "*parameters larger: 10 to 5,007*; in 2 (Linear)*"])


def test_gate_fails_when_benchmarks_are_disabled(tmp_path):
    result = run_pytest(create_repository(tmp_path, GATE_TESTS_SOURCE), "--benchmark-disable", "-k", "callables")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*compared nothing: benchmarks are disabled*"])
