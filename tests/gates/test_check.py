"""The `check` command, on changes that are much larger than timing noise."""

from types import SimpleNamespace

import pytest

import bench
from bench.gates.changes import Verdict
from projects import LAYERS_TEMPLATE, commit_all, create_project, replace_in_file, run_cli, run_git

pytestmark = pytest.mark.integration
DEFAULT_OPTIONS = {"dataset": "digits", "phases": "inference", "device": "cpu", "threshold": 0.5, "quiet": True}
COMMAND = ["check", "--base=HEAD", "--models=net.py:build", "--dataset=digits", "--device=cpu", "--threshold=50%"]


def check_working_tree(**options):
    """Return the changes of `net.py` relative to HEAD, keyed by measure."""
    comparison = bench.check("net.py:build", base="HEAD", **DEFAULT_OPTIONS | options)
    return {change.measure: change for change in comparison.changes}


@pytest.fixture(scope="module")
def unchanged_check(tmp_path_factory):
    """The result of checking an unchanged model in a repository with a staged file."""
    with create_project(tmp_path_factory.mktemp("unchanged")) as project:
        (project / "staged.txt").write_text("work in progress")
        run_git(project, "add", "staged.txt")
        status, output = run_cli(*COMMAND, "--phases=inference")
    return SimpleNamespace(project=project, status=status, output=output)


def test_unchanged_model_passes(unchanged_check):
    assert unchanged_check.status == 0
    assert "No regression found" in unchanged_check.output


def test_check_does_not_modify_repository(unchanged_check):
    assert run_git(unchanged_check.project, "status", "--short") == "A  staged.txt"


@pytest.fixture(scope="module")
def slowdown_check(tmp_path_factory):
    """The exit status and Markdown of checking a tenfold delay in an imported module. `rows` has one row per phase."""
    directory = tmp_path_factory.mktemp("slowdown")
    with create_project(directory) as project:
        replace_in_file(project / "layers.py", "0.002", "0.020")
        status, _ = run_cli(*COMMAND, "--markdown", directory / "check.md")
    headline, _, header, _, *lines = (directory / "check.md").read_text().splitlines()
    columns, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in (header, *lines[:2]))
    rows_by_phase = {
        phase: dict(zip(columns, row, strict=True)) for phase, row in zip(("train", "inference"), rows, strict=True)
    }
    return SimpleNamespace(status=status, headline=headline, rows=rows_by_phase)


def test_slowdown_in_imported_module_fails(slowdown_check):
    assert slowdown_check.status == 1
    assert slowdown_check.headline.startswith("**Regression at a threshold of 50%: 2 slower")


@pytest.mark.parametrize("phase", ["train", "inference"])
class TestSlowdownMarkdown:
    def test_regression_is_listed_first(self, slowdown_check, phase):
        row = slowdown_check.rows[phase]
        assert (row["Case"], row["Measure"], row["Verdict"]) == (f"net {phase} fp32 batch 128", "speed", "**slower**")

    def test_change_equals_throughput_ratio(self, slowdown_check, phase):
        row = slowdown_check.rows[phase]
        base, new = (float(row[column].removesuffix(" samples/s").replace(",", "")) for column in ("Base", "New"))
        assert float(row["Change (95% interval)"].partition("x")[0]) == pytest.approx(new / base, abs=0.002)

    def test_slowdown_is_attributed_to_layer(self, slowdown_check, phase):
        assert slowdown_check.rows[phase]["Where"].startswith("0 (Delay) +")


@pytest.fixture(scope="module")
def inserted_layer_changes(tmp_path_factory):
    with create_project(tmp_path_factory.mktemp("inserted_layer")) as project:
        replace_in_file(project / "net.py", "nn.Flatten(), ", "nn.Flatten(), nn.Linear(64, 64), ")
        return check_working_tree(phases="train")


@pytest.mark.parametrize("measure", ["peak memory", "parameters", "FLOPs"])
def test_size_increase_is_attributed_to_inserted_layer(inserted_layer_changes, measure):
    change = inserted_layer_changes[measure]
    assert change.verdict is Verdict.LARGER
    assert change.where.startswith("2 (Linear) +")


def test_parameter_counts_are_reported(inserted_layer_changes):
    change = inserted_layer_changes["parameters"]
    assert (change.base, change.new) == ("650", "4,810")


def test_new_graph_break_is_regression(project):
    replace_in_file(project / "layers.py", "time.sleep(0.002)", "x = x * 2")
    commit_all(project)
    replace_in_file(project / "layers.py", "x = x * 2", "x = x * 2 if x.sum() > 0 else x")
    change = check_working_tree(measure="size")["graph breaks"]
    assert (change.verdict, change.base) == (Verdict.WORSE, "0")


def test_accuracy_drop_is_regression(project, no_html_report):
    replace_in_file(project / "layers.py", "return x", "return 0 * x")
    assert check_working_tree(measure="accuracy", epochs=2)["accuracy"].verdict is Verdict.WORSE


def test_exception_in_forward_is_regression(project):
    replace_in_file(project / "layers.py", "return x", "return 1 / 0")
    change = check_working_tree()["speed"]
    assert change.verdict is Verdict.BROKEN
    assert "ZeroDivisionError" in change.text


def test_base_imports_committed_package_that_reads_ignored_file(project, monkeypatch):
    package = project / "src" / "zoo"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "layers.py").write_text(LAYERS_TEMPLATE.format(0) + "WIDTH = int(open('width.local').read())\n")
    (project / "width.local").write_text("10")
    (project / ".gitignore").write_text("__pycache__\n*.local\n")
    replace_in_file(project / "net.py", "from layers import Delay", "from zoo.layers import WIDTH, Delay")
    replace_in_file(project / "net.py", "nn.Linear(64", "nn.Linear(64, WIDTH), nn.Linear(WIDTH")
    commit_all(project)
    replace_in_file(package / "layers.py", "WIDTH = ", "WIDTH = 10 * ")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(project / "src")  # Simulate an editable install.
        change = check_working_tree(measure="size")["parameters"]
    assert (change.base, change.new) == ("760", "7,510")


@pytest.mark.parametrize(
    "option,expected_message",
    [
        ("--base=absent", "Fetch that commit first"),
        ("--models=mlp", "does not define mlp"),
        ("--models=new.py:build", "Nothing could be compared with HEAD"),
        ("--markdown=net.py", "net.py"),
    ],
)
def test_invalid_option_is_rejected_without_side_effects(cli, project, option, expected_message):
    source = (project / "net.py").read_text()
    (project / "new.py").write_text(source)
    status, output = cli(*COMMAND, option)
    assert status == 2
    assert expected_message in " ".join(output.split())
    assert "Traceback" not in output
    assert (project / "net.py").read_text() == source


def test_check_requires_git_repository(model_file, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    status, output = run_cli(*COMMAND, "--models", model_file("net"))
    assert status == 2
    assert "inside the git repository" in output
