"""Runs the code blocks of each tutorial in docs/tutorials."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest

import bench

TUTORIALS_DIRECTORY = Path(__file__).parents[1] / "docs" / "tutorials"


class TutorialResult(NamedTuple):
    directory: Path
    outputs: list[str]  # The whitespace-normalized stdout of each shell block.


def read_tutorial(filename):
    return (TUTORIALS_DIRECTORY / filename).read_text(encoding="utf-8")


def run_tutorial(filename, directory):
    """Save each Python block to the file that its first line names, and run each shell block in `directory`.

    A shell block must exit with status 1 if it contains `# exits 1`, and otherwise with status 0.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {f"GIT_{role}_{field}": "test" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    outputs = []
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", read_tutorial(filename), re.DOTALL):
        if language == "python":
            (directory / re.match(r"# (\S+)", code)[1]).write_text(code)
            continue
        process = subprocess.run(["bash", "-ec", code], cwd=directory, env=environment, capture_output=True, text=True)
        assert process.returncode == (1 if "# exits 1" in code else 0), process.stdout + process.stderr
        outputs.append(" ".join(process.stdout.split()))
    return TutorialResult(directory, outputs)


@pytest.mark.slow
class TestCompareYourModel:
    @pytest.fixture(scope="class")
    @classmethod
    def tutorial(cls, tmp_path_factory):
        return run_tutorial("compare-your-model.md", tmp_path_factory.mktemp("tutorial"))

    def test_all_models_exceed_90_percent_accuracy(self, tutorial):
        scores = bench.load(tutorial.directory / "reports" / "mine").summary.set_index("model").test_score
        assert set(scores.index) == {"mlp", "cnn", "my_net.Net"}
        assert (scores > 0.9).all()

    def test_training_output_compares_models(self, tutorial):
        training_output, _ = tutorial.outputs
        assert re.search("beats|tie within noise|too small to be sure", training_output)

    def test_speed_run_compiles_model(self, tutorial):
        rows = bench.load(tutorial.directory / "reports" / "speed").throughput.set_index("mode")
        assert rows.status.to_dict() == {"fp32": "ok", "compile": "ok"}
        assert rows.compile_seconds["compile"] > 0
        assert rows.speedup["compile"] > 0

    def test_speed_output_has_latency_and_recommendation(self, tutorial):
        _, speed_output = tutorial.outputs
        assert "ms for inference" in speed_output
        assert "Recommended modes" in speed_output


@pytest.mark.slow
class TestGuardRepository:
    @pytest.fixture(scope="class")
    @classmethod
    def tutorial(cls, tmp_path_factory):
        return run_tutorial("guard-a-repository.md", tmp_path_factory.mktemp("tutorial"))

    def test_check_attributes_regression_to_layer(self, tutorial):
        _, check_output, _ = tutorial.outputs
        assert "Regression" in check_output
        assert "in 1 (Linear)" in check_output

    def test_check_writes_markdown(self, tutorial):
        assert "**larger**" in (tutorial.directory / "check.md").read_text()

    def test_gate_reports_parameter_increase(self, tutorial):
        _, _, pytest_output = tutorial.outputs
        assert "parameters larger" in pytest_output


def test_ci_workflow_uses_tested_check_command():
    shell_command, workflow_command = re.findall(r"python -m bench check.*\.md", read_tutorial("guard-a-repository.md"))
    assert shell_command == workflow_command


@pytest.mark.slow
class TestTabularBaseline:
    @pytest.fixture(scope="class")
    @classmethod
    def tutorial(cls, tmp_path_factory):
        return run_tutorial("baseline-for-a-table.md", tmp_path_factory.mktemp("tutorial"))

    def test_training_output_compares_network_with_boosting(self, tutorial):
        _, training_output, _ = tutorial.outputs
        assert "(the best network)" in training_output
        assert "gradient-boosting" in training_output

    def test_predictions_correlate_with_targets(self, tutorial):
        from sklearn.datasets import load_diabetes

        predictions = pd.read_csv(tutorial.directory / "predictions.csv").progression
        assert predictions.corr(pd.Series(load_diabetes().target[400:])) > 0.6
