"""Output options never overwrite an input, a run's training data or the files of a run directory."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import bench

RELEASED_RUNS_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "released"
COMMANDS = {
    "predict": "predict table new.csv --model=linear --out",
    "compare": "compare table table --markdown",
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a directory with the runs `table` and `images`, their data, and other files that must be preserved."""
    unused_files = shutil.ignore_patterns("format-2", "study")
    monkeypatch.chdir(shutil.copytree(RELEASED_RUNS_DIRECTORY, tmp_path / "work", ignore=unused_files))
    for run_directory in ("table", "images"):
        Path(run_directory, "report.html").write_text("Measured by mlp-cnn-bench")
    Path("my_net.py").write_text("def build(): ...")
    Path("index.html").write_text("<h1>My page</h1>")
    Path("link.csv").symlink_to("table/summary.csv")
    training_table = pd.read_csv("homes.csv")
    training_table.to_parquet("homes.parquet")
    training_table.drop(columns="sold").to_csv("edited.csv")
    Path("moved.txt").write_text("Homes\n\n" + training_table.to_csv(sep=";").upper(), encoding="utf-8-sig")


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "output_path",
    [
        "homes.csv",
        "homes.parquet",
        "moved.txt",
        "edited.csv",
        "my_net.py",
        "digits/0.png",
        "table",
        "table/results.json",
        "table/summary.csv",
        "table/../table/baselines.csv",
        "table/report.html",
        "table/samples/new.csv",
        "images/baselines.csv",
        "images/checkpoints/cnn-seed0.safetensors",
        "link.csv",
    ],
)
def test_protected_output_path_is_rejected(cli, command, output_path):
    original_files = read_all_files()
    exit_status, output = cli(*COMMANDS[command].split(), output_path)
    assert exit_status == 2
    assert "It was not modified" in output
    assert read_all_files() == original_files


@pytest.mark.parametrize("output_path", ["new.csv", "./table/../new.csv", "hard_link.csv"])
def test_alias_of_input_path_is_rejected(cli, output_path):
    Path("hard_link.csv").hardlink_to("new.csv")
    exit_status, output = cli(*COMMANDS["predict"].split(), output_path)
    assert exit_status == 2
    assert "is the input" in output


@pytest.mark.parametrize(
    "arguments", ["table --out=images", "table images --out=table/report.html", "table --out=index.html"]
)
def test_report_does_not_overwrite_other_html_files(cli, arguments):
    original_files = read_all_files()
    assert cli("report", *arguments.split())[0] == 2
    assert read_all_files() == original_files


@pytest.mark.parametrize(
    "command",
    [
        "predict table new.csv --model=linear --out=table/predictions.csv",
        "predict table homes.csv --model=linear --out=table-mlp-256.csv",
        "predict images digits --model=cnn --out=digits/labels.csv",
        "compare table table --markdown=table/comment.md",
        "report table --out=table",
        "report table --out=pages/table.html",
    ],
)
@pytest.mark.integration
def test_repeated_command_overwrites_own_output(cli, command):
    original_files = read_all_files()
    assert cli(*command.split())[0] == 0
    files_after_first_command = read_all_files()
    assert files_after_first_command != original_files
    assert cli(*command.split())[0] == 0
    assert read_all_files() == files_after_first_command


def test_python_api_protects_training_data():
    with pytest.raises(bench.BadInputError, match="training data"):
        bench.predict("table", "new.csv", "linear", out="homes.csv")


def test_unrelated_results_json_does_not_protect_directory(cli):
    Path("results.json").write_text("{}")
    assert cli(*COMMANDS["compare"].split(), "summary.csv")[0] == 0
