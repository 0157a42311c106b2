"""An example Git repository whose model sleeps for a duration that is set in an imported module."""

import io
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import pytest

MODEL_SOURCE = """
from torch import nn
from layers import Delay

def build(input_shape, outputs):
    return nn.Sequential(Delay(), nn.Linear(input_shape[0], outputs))
"""
LAYERS_TEMPLATE = """
import time
from torch import nn

class Delay(nn.Module):
    def forward(self, x):
        time.sleep({})
        return x
"""


def run_git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    process = subprocess.run(["git", *identity, *arguments], cwd=directory, check=True, capture_output=True, text=True)
    return process.stdout.strip()


def commit_all(directory, subject="Change the model"):
    """Commit all files in `directory` and return the abbreviated commit hash."""
    run_git(directory, "init")
    run_git(directory, "add", ".")
    run_git(directory, "commit", "--allow-empty", "-m", subject)
    return run_git(directory, "rev-parse", "--short", "HEAD")


def replace_in_file(path, old, new):
    source = path.read_text()
    assert old in source
    path.write_text(source.replace(old, new))


@contextmanager
def create_project(parent_directory):
    """Yield a new repository, set as the working directory, with a committed model for the `digits` dataset."""
    directory = parent_directory / "my project"
    directory.mkdir()
    (directory / ".gitignore").write_text("__pycache__\n")
    (directory / "net.py").write_text(MODEL_SOURCE.replace("nn.Linear(input_shape[0]", "nn.Flatten(), nn.Linear(64"))
    (directory / "layers.py").write_text(LAYERS_TEMPLATE.format(0.002))
    commit_all(directory, "Add the model")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(sys, "path", [*sys.path])
        patch.setattr("bench.gates.check._GATE_REPLICATE_SECONDS", 0.1)
        patch.setattr("bench.gates.history._HISTORY_REPLICATE_SECONDS", 0.1)
        try:
            yield directory
        finally:
            for module_name in ("layers", "zoo", "zoo.layers", "zoo.net"):
                sys.modules.pop(module_name, None)


def run_cli(*arguments):
    """Return the exit status and whitespace-normalized output of the CLI. Unlike `cli`, it works in any fixture."""
    from bench.cli.main import main

    output = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(output), redirect_stderr(output):
        patch.setattr(sys, "argv", ["bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
    return exit_info.value.code, " ".join(output.getvalue().split())
