import multiprocessing
import os
import platform
import subprocess
import sys

import pytest

import bench
from bench.workers import startup
from bench.workers.worker import Worker

START_METHODS = {"default": "", "spawn": "spawn"}  # Values of BENCH_START_METHOD.


@pytest.mark.parametrize("system,method", [("Linux", "forkserver"), ("Darwin", "spawn"), ("Windows", "spawn")])
def test_default_start_method(monkeypatch, system, method):
    monkeypatch.delenv("BENCH_START_METHOD", raising=False)
    monkeypatch.setattr(platform, "system", lambda: system)
    assert startup.get_start_method() == method


@pytest.mark.parametrize("system", ["Linux", "Darwin", "Windows"])
def test_fork_start_method_is_rejected(monkeypatch, system):
    monkeypatch.setenv("BENCH_START_METHOD", "fork")
    monkeypatch.setattr(platform, "system", lambda: system)
    with pytest.raises(bench.BadInputError, match="Choose from"):
        startup.get_start_method()


def inspect_process(argument, device, progress_callback):
    return type(multiprocessing.current_process()).__name__, "torch._dynamo" in sys.modules


@pytest.mark.integration
def test_spawned_worker_preloads_modules(monkeypatch):
    monkeypatch.setenv("BENCH_START_METHOD", "spawn")
    with Worker("cpu", 1) as worker:
        assert worker.call(inspect_process, None, 60) == ("SpawnProcess", True)


@pytest.mark.integration
def test_preload_does_not_query_cuda_driver():
    """Even a device count query in the fork server would make CUDA unusable in every forked worker."""
    script = "import torch; torch._C._cuda_getDeviceCount = torch._C._cuda_init = exit"
    script += "; import bench.workers.preload; print(1, flush=True)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1\n"


@pytest.mark.slow
class TestConcurrentCommands:
    """One CLI process per start method. They run concurrently and share a cache directory that is initially empty."""

    @pytest.fixture(scope="class")
    @classmethod
    def output_directory(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("concurrent")

    @pytest.fixture(scope="class")
    @classmethod
    def completed_processes(cls, output_directory):
        arguments = "run --models mlp --dataset digits --measure size,accuracy --epochs 1 --device cpu --threads 1"
        processes = {
            name: subprocess.Popen(
                [sys.executable, "-m", "bench", *arguments.split(), "--out", output_directory / name],
                env=os.environ | {"BENCH_START_METHOD": method, "BENCH_CACHE_DIR": str(output_directory / "cache")},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for name, method in START_METHODS.items()
        }
        try:
            outputs = {name: process.communicate(timeout=600)[0] for name, process in processes.items()}
        finally:
            for process in processes.values():
                process.kill()
        return {
            name: subprocess.CompletedProcess(process.args, process.returncode, outputs[name])
            for name, process in processes.items()
        }

    def test_commands_share_cold_cache(self, completed_processes):
        for process in completed_processes.values():
            assert process.returncode == 0, process.stdout

    @pytest.mark.parametrize("name", START_METHODS)
    def test_shutdown_prints_no_warnings(self, completed_processes, name):
        output = completed_processes[name].stdout
        assert "leaked" not in output
        assert "report.html" in output.splitlines()[-1]

    @pytest.mark.usefixtures("completed_processes")
    def test_losses_are_independent_of_start_method(self, output_directory):
        default_losses, spawn_losses = (bench.load(output_directory / name).curves.val_loss for name in START_METHODS)
        assert len(default_losses) > 0
        assert spawn_losses.equals(default_losses)
