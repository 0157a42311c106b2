import pkgutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import bench
from bench import api

REPOSITORY_ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "command,forbidden_modules",
    [
        ("run --help", "torch pandas numpy pydantic rich"),
        ("report {run_directory}", "torch scipy.stats._stats_py _pytest"),
        ("compare {run_directory} {run_directory}", "torch pandas"),
    ],
)
def test_command_avoids_slow_imports(digits_run, command, forbidden_modules):
    arguments = [argument.format(run_directory=digits_run.folder) for argument in command.split()]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bench", *arguments], capture_output=True, text=True, check=True
    )
    imported_modules = set(process.stderr.split())
    assert "argparse" in imported_modules
    assert not imported_modules & set(forbidden_modules.split())


@pytest.mark.integration
class TestWheel:
    @pytest.fixture(scope="class")
    @classmethod
    def wheel(cls, tmp_path_factory):
        output_directory = tmp_path_factory.mktemp("wheel")
        command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", output_directory]
        subprocess.run(command, cwd=REPOSITORY_ROOT, check=True)
        with zipfile.ZipFile(next(output_directory.glob("*.whl"))) as archive:
            yield archive

    def test_wheel_has_single_top_level_package(self, wheel):
        assert {name.partition("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"bench"}

    def test_wheel_contains_stub_of_public_names(self, wheel):
        assert "bench/__init__.pyi" in wheel.namelist()

    def test_wheel_runs_outside_checkout(self, wheel, tmp_path):
        wheel.extractall(tmp_path)
        # The script has no `__main__` guard, so it would fail if the workers imported it.
        (tmp_path / "script.py").write_text(
            "import bench\nprint(bench.__file__, bench.run('linear', dataset='digits', measure='accuracy').failures)"
        )
        output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
        assert output == f"{tmp_path / 'bench' / '__init__.py'} []\n"


def test_submodules_do_not_shadow_public_names():
    """Importing a submodule binds its name in `bench`, which would replace a public name that is equal."""
    submodule_names = {module.name for module in pkgutil.iter_modules(bench.__path__)}
    assert "api" in submodule_names
    assert not submodule_names & set(bench.__all__)


@pytest.mark.parametrize("name", ["run", "report", "predict", "catalogue"])
def test_public_name_resolves_to_api_function(name):
    assert name in bench.__all__
    assert getattr(bench, name) is getattr(api, name)
