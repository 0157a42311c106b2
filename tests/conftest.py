import os
import signal
import subprocess
import sys
import textwrap
from multiprocessing import forkserver
from types import SimpleNamespace

import hypothesis
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import bench
import simulated_gpu
from bench import errors
from bench.device import CPU
from bench.registry import lookup
from bench.registry.importing import load_entry_from_file
from bench.reporting import page
from bench.runner.plan import ModelStatsWorker
from bench.timing import layer_profiler, matrix
from bench.timing.sampling import SamplingBudget
from bench.workers import worker

hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
RUN_DEFAULTS = {"dataset": "digits", "measure": "accuracy", "device": "cpu"}
# A worker would otherwise spend more time on these imports than on a test's small model. Tests that start the CLI in a
# subprocess use the product's own preload list.
WORKER_PRELOADS = [
    "hypothesis",
    "lightgbm",
    "pyarrow.parquet",
    "pytest",
    "seaborn",
    "sklearn.datasets",
    "sklearn.model_selection",
    "timm",
    "bench.workers.preload_compiler",
]
REAL_DATA_DIRECTORY = os.environ.get("BENCH_DATA_DIR")


# A test that uses one of these fixtures starts worker processes, so it needs no `integration` marker of its own.
INTEGRATION_FIXTURES = {"run", "shared_run", "digits_run", "start_cli_process"}


@pytest.hookimpl(tryfirst=True)  # Markers must be added before `-m` selects by them.
def pytest_collection_modifyitems(items):
    for item in items:
        is_heavy = any(item.get_closest_marker(name) for name in ("slow", "real_data"))
        if is_heavy or INTEGRATION_FIXTURES & set(item.fixturenames) or item.path.parent.name == "perf":
            item.add_marker("integration")
    # Run the files with slow tests first, because one at the end would leave the other xdist workers idle. The tests
    # of a file stay together, so that they share its fixtures.
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Fail a unit test that starts a worker process, also from a fixture of a wider scope."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("integration"):
            patch.setattr(worker, "start_process", lambda *_: pytest.fail("Only integration tests may start a worker"))
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("real_data") and not REAL_DATA_DIRECTORY:
        pytest.skip("needs BENCH_DATA_DIR")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("BENCH_DATA_DIR", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def worker_preloads():
    """Add WORKER_PRELOADS to the imports of the fork server. The first test that needs a worker starts that server."""
    set_preload = forkserver.set_forkserver_preload
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forkserver, "set_forkserver_preload", lambda names: set_preload([*names, *WORKER_PRELOADS]))
        yield


@pytest.fixture(autouse=True)
def unwrapped_text(request, monkeypatch):
    """Disable line wrapping outside tests/reporting, because line breaks depend on measured values and paths."""
    if request.path.parent.name != "reporting":
        textwrap_stub = SimpleNamespace(fill=lambda text, width, initial_indent, **_: initial_indent + text)
        monkeypatch.setattr(errors, "textwrap", textwrap_stub)


@pytest.fixture(scope="session")
def real_data():
    return os.path.abspath(REAL_DATA_DIRECTORY)  # noqa: PTH100


@pytest.fixture
def run(tmp_path):
    """Return a `bench.run` wrapper that defaults to one fast trial on `digits` in a new output directory."""
    run_count = 0

    def run_benchmark(models="linear", **options):
        nonlocal run_count
        run_count += 1
        return bench.run(models, quiet=True, **RUN_DEFAULTS | {"out": tmp_path / f"run{run_count}"} | options)

    return run_benchmark


@pytest.fixture(scope="session")
def shared_run(tmp_path_factory):
    """Return `run` for fixtures of a wider scope. Its calls use few replicates and render no HTML report."""

    def run_benchmark(models="linear", **options):
        with pytest.MonkeyPatch.context() as patch:
            minimize_replicates(patch)
            disable_html_report(patch)
            out = tmp_path_factory.mktemp("run") / "run"
            return bench.run(models, quiet=True, **RUN_DEFAULTS | {"out": out} | options)

    return run_benchmark


@pytest.fixture
def in_process_model_stats(monkeypatch):
    """Compute model statistics in this process, so that planning starts no worker."""
    monkeypatch.setattr(ModelStatsWorker, "call", lambda self, function, argument, spec: function(argument, CPU, print))


@pytest.fixture(
    params=[
        pytest.param(None, id="real", marks=pytest.mark.cuda),
        pytest.param(simulated_gpu.H100, id="h100", marks=pytest.mark.simulated_gpu),
        pytest.param(simulated_gpu.T4, id="t4", marks=pytest.mark.simulated_gpu),
    ]
)
def cuda(request):
    """Yield a CUDA device configured as for a run. The test runs on a real GPU and on each simulated one."""
    from bench.device import use_worker_settings

    with simulated_gpu.simulate_machine(request.param), use_worker_settings(device := torch.device("cuda:0")):
        yield device


@pytest.fixture
def few_replicates(monkeypatch):
    """Minimize the replicate count, for tests that check which benchmarks run and not their precision."""
    minimize_replicates(monkeypatch)


def minimize_replicates(monkeypatch):
    monkeypatch.setattr("bench.timing.sampling.MIN_REPLICATES", 2)
    monkeypatch.setattr("bench.timing.sampling.MAX_REPLICATES", 2)
    monkeypatch.setattr(matrix, "_REPLICATES_PER_BUDGET", 1000)
    monkeypatch.setattr(
        layer_profiler, "_PROFILE_BUDGET", SamplingBudget(total_seconds=0, replicate_seconds=0.2, max_replicates=1)
    )


@pytest.fixture
def gate(gate, benchmark, request):
    """Re-enable pytest-benchmark, which xdist disables, outside tests/perf: those tests need no precise timing."""
    if request.path.parent.name != "perf":
        benchmark.disabled = False
    return gate


@pytest.fixture
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def no_html_report(monkeypatch):
    """Skip rendering the HTML report, which takes longer than a small run."""
    disable_html_report(monkeypatch)


def disable_html_report(monkeypatch):
    monkeypatch.setattr(page, "render_page", lambda runs: "")


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("digits") / "run"
    return bench.run(
        "mlp,cnn", dataset="digits", modes="fp32,graph", time_budget=0.1, device="cpu", out=out, quiet=True
    )


@pytest.fixture
def cli(monkeypatch, capfd):
    """Return a function that runs the CLI in this process and returns its exit status and combined output."""
    from bench.cli.main import main

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, "".join(capfd.readouterr())

    return run_cli


@pytest.fixture
def start_cli_process():
    """Yield a function that starts the CLI in a subprocess, which is killed at teardown."""
    processes = []

    def start_process(*arguments):
        command = [sys.executable, "-m", "bench", *map(str, arguments)]
        # A child inherits an ignored SIGINT (as in a background job), but resets a handler to the default.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        # Start a new process group, as a shell does.
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(subprocess.Popen(command, text=True, start_new_session=True, **pipes))
        signal.signal(signal.SIGINT, previous_handler)
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def model_file(tmp_path):
    """Return a function that writes a linear model file whose forward pass starts with the code `forward`."""

    def write_model_file(name, forward="pass"):
        source = """
            import math, os, time
            import torch
            from torch import nn

            class Net(nn.Linear):
                def forward(self, x):
                    {forward}
                    return super().forward(x.reshape(len(x), -1))

            def build(input_shape, outputs):
                return Net(math.prod(input_shape), outputs)
        """
        path = tmp_path / f"{name}.py"
        path.write_text(textwrap.dedent(source).format(forward=forward))
        return f"{path}:build"

    return write_model_file


@pytest.fixture
def edit_registry_model(tmp_path, monkeypatch):
    """Return a function that edits a copy of a registry model's source and registers it in this process."""

    def replace_source(name, old, new):
        source = lookup.get_model_registry()[name].files[0].read_text(encoding="utf-8")
        assert old in source
        path = tmp_path / "edited_model.py"
        path.write_text(source.replace(old, new), encoding="utf-8")
        monkeypatch.setitem(lookup.get_model_registry(), name, load_entry_from_file(path, name))

    return replace_source


@pytest.fixture(scope="session")
def make_labeled_images():
    """Return a function that generates (class name, noisy 12 x 12 image) pairs, with one color per class."""

    def generate_images(classes=("cat", "dog", "eel"), per_class=20, seed=0):
        rng = np.random.default_rng(seed)
        return [
            (name, (rng.integers(90, size=(12, 12, 3)) + 160 * (np.arange(3) == label)).astype(np.uint8))
            for label, name in enumerate(classes)
            for _ in range(per_class)
        ]

    return generate_images


@pytest.fixture(scope="session")
def write_image_directories():
    def write_images(root, labeled_images):
        for index, (name, pixels) in enumerate(labeled_images):
            (root / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
        return root

    return write_images


@pytest.fixture(scope="session")
def house_table():
    """Return a synthetic table with ID, numeric and date columns, and a category with the values `NA` and `None`."""
    rng = np.random.default_rng(0)
    row_count = 240
    area = rng.uniform(40, 2000, row_count).round(2)
    garage = rng.choice(["NA", "None", "Détaché"], row_count)
    return pd.DataFrame(
        {
            "Id": range(1, row_count + 1),
            "area": area,
            "rooms": rng.integers(1, 7, row_count),
            "garage": garage,
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=row_count), "D"),
            "price": (50_000 + 100 * area + 40_000 * (garage == "NA") + rng.normal(0, 2000, row_count)).round(),
        }
    )
