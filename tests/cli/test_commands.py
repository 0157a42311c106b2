"""Tests of the exit status, output and files of the CLI commands."""

import contextlib
import io
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import bench
from bench import api
from bench.cli.main import main
from bench.reporting import page


@pytest.fixture
def assert_run_rejected(cli, tmp_path, monkeypatch):
    """Return a function that asserts that `run` exits with status 2, prints one error and creates no run directory."""
    monkeypatch.chdir(tmp_path)
    Path("a-file").touch()
    # Disable the early fork server start. A worker still starts the server on demand.
    monkeypatch.setattr(api, "start_fork_server", lambda options: None)

    def assert_rejected(arguments, message):
        exit_status, output = cli("run", "--dataset=digits", *arguments)
        assert exit_status == 2
        assert message in output
        assert f"\n{output}".count("\nError:") == 1
        assert "Traceback" not in output
        assert not list(tmp_path.glob("reports/*"))

    return assert_rejected


@pytest.mark.parametrize(
    "arguments,message",
    [
        ("--models=mpl", "Did you mean mlp"),
        pytest.param("--models=timm:resnet81", "resnet18", marks=pytest.mark.integration),
        pytest.param("--models=torchvision:resnet81", "resnet18", marks=pytest.mark.integration),
        ("--models=absent.py:build", "does not exist"),
        ("--models=mlp --pretrained", "timm:resnet18"),
        ("--dataset=cifar1000", "Did you mean cifar100"),
        ("--dataset=cifar100 --data-dir=absent", "does not exist"),
        ("--target=price", "applies only to tables"),
        ("--modes=fp16", "Choose from: fp32"),
        ("--device=tpu", "Choose from: auto"),
        ("--device=cuda:63", "--device cpu"),
        pytest.param("--epochs=0", "only pretrained weights", marks=pytest.mark.integration),
        ("--seeds=a", "must be an integer"),
        ("--set=lr", "NAME=VALUE"),
        ("--set=lr=fast", "must be a number"),
        ("--set=lr=-1", "at least 0"),
        ("--epoch=3", "Did you mean --epochs"),
        ("extra", "Unrecognized arguments: extra"),
        ("--set=droput=0.1", "Did you mean dropout"),
        pytest.param("--set=dropout=2", "mlp cannot be built", marks=pytest.mark.integration),
        (f"--set=lr={','.join(map(str, range(101)))} --seeds={','.join(map(str, range(100)))}", "exceeds the limit"),
        ("--config=absent.toml", "Cannot read"),
        ("--out=a-file/run", "Cannot write"),
    ],
    ids=lambda text: text[:30],
)
def test_run_rejects_invalid_arguments(assert_run_rejected, arguments, message):
    assert_run_rejected(arguments.split(), message)


@pytest.mark.integration
def test_run_rejects_wrong_output_shape(cli, model_file, tmp_path):
    model = model_file("identity", "return x")
    exit_status, output = cli("run", "--dataset=digits", "--models", model, "--out", tmp_path / "run")
    assert exit_status == 2
    assert "expected (2, 10)" in output


@pytest.mark.integration
def test_run_rejects_unreachable_ray_address(cli, tmp_path):
    with socket.socket() as bound_socket:  # The socket reserves a port but does not listen on it.
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        exit_status, output = cli("run", "--dataset=digits", "--models=linear", "--ray", address, "--out", tmp_path)
    assert exit_status == 2
    assert "Ray" in output


@pytest.fixture(scope="module")
def cli_run(tmp_path_factory):
    """Execute `run` without --out, in a working directory whose models/linear.py exits if it is imported."""
    working_directory = tmp_path_factory.mktemp("cli")
    (working_directory / "models").mkdir()
    (working_directory / "models" / "linear.py").write_text("raise SystemExit('imported from the working directory')")
    output = io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        pytest.raises(SystemExit) as exit_info,
    ):
        patch.chdir(working_directory)
        patch.setattr(page, "render_page", lambda runs: "")
        patch.setattr(sys, "argv", ["bench", "run", "--dataset=digits", "--models=linear", "--measure=size,accuracy"])
        main()
    (run_directory,) = (working_directory / "reports").iterdir()
    return SimpleNamespace(exit_status=exit_info.value.code, output=output.getvalue(), directory=run_directory)


@pytest.mark.integration
class TestSuccessfulRun:
    def test_ignores_models_in_working_directory(self, cli_run):
        assert cli_run.exit_status == 0

    def test_prints_report_path(self, cli_run):
        assert f"Report: {Path('reports', cli_run.directory.name, 'report.html')}" in cli_run.output

    def test_prints_test_score(self, cli_run):
        assert f"{pd.read_csv(cli_run.directory / 'summary.csv').test_score[0]:.1%}" in cli_run.output

    def test_redirected_output_has_no_escape_codes(self, cli, tmp_path, no_html_report):
        arguments = ["--dataset=digits", "--models=linear", "--measure=size,accuracy", "--out", tmp_path / "run"]
        exit_status, output = cli("run", *arguments)
        assert exit_status == 0
        assert "\x1b" not in output

    def test_writes_throughput_header(self, cli_run):
        assert "samples_per_s" in pd.read_csv(cli_run.directory / "throughput.csv")

    def test_writes_checkpoint(self, cli_run):
        assert (cli_run.directory / "checkpoints" / "linear-seed0.safetensors").exists()


def test_report_accepts_option_between_runs(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(bench, "report", lambda *runs, out: calls.append((runs, out)))
    assert cli("report", "a", "--out", "page.html", "b", "c")[0] == 0
    assert calls == [((Path("a"), Path("b"), Path("c")), Path("page.html"))]


def test_report_suggests_misspelled_option(cli):
    assert "Did you mean --out" in cli("report", "a", "--out", "page.html", "b", "--ou")[1]


def test_list_prints_models_datasets_and_studies(cli):
    exit_status, output = cli("list")
    assert exit_status == 0
    assert all(name in output for name in ("mlp-dropout", "fashion-mnist", "permuted-pixels"))


@pytest.mark.integration
def test_broken_pipe_prints_no_traceback():
    command = [sys.executable, "-m", "bench", "cache"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
