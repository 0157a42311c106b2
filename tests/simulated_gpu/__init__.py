"""Simulated GPUs for testing the GPU code paths on machines without a GPU.

The code under test runs unmodified on `cuda:0` or `mps:0`, and the CPU computes the values. The simulation follows
torch's source and issue tracker, and the strictest supported release where releases differ. It does not model
performance, and runs no cuDNN, Triton or Metal kernels.
"""

import functools
import multiprocessing
from contextlib import ExitStack, contextmanager

import pytest

from bench.workers import worker
from simulated_gpu import cuda, mps
from simulated_gpu.device import GpuSpec, SimulatedGpu

H100 = GpuSpec("cuda", "simulated H100", (9, 0))
T4 = GpuSpec("cuda", "simulated T4", (7, 5))
MAC = GpuSpec("mps", "simulated Mac")
GPU_SPECS = {"h100": H100, "t4": T4, "mac": MAC}


@contextmanager
def simulate_gpu(gpu_spec):
    """Simulate the GPU described by `gpu_spec` in this process."""
    gpu = SimulatedGpu(gpu_spec)
    with pytest.MonkeyPatch.context() as patch:
        (cuda if gpu_spec.type == "cuda" else mps).install_patches(gpu, patch)
        # Reduce the GPU workload sizes, which would take minutes on the CPU.
        patch.setattr("bench.timing.matrix._MAX_BATCH_SIZE", 512)
        patch.setattr("bench.timing.targets._GPU_BATCH_SIZE", 2)
        patch.setattr("bench.timing.timer._GPU_MATRIX_SIZE", 64)
        with gpu.install_modes(patch):
            yield gpu


@contextmanager
def simulate_machine(gpu_spec=None, worker_setup=None):
    """Simulate `gpu_spec` in this process and its workers. Each worker first calls `worker_setup(patch)`."""
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        if gpu_spec or worker_setup:
            patch.setattr(worker, "_run_worker_loop", functools.partial(_run_patched_worker, gpu_spec, worker_setup))
        yield stack.enter_context(simulate_gpu(gpu_spec)) if gpu_spec else None


def _run_patched_worker(gpu_spec, worker_setup, *arguments):
    import bench.workers.preload  # noqa: F401 (torch's compiler must not be imported against a simulated driver)

    with ExitStack() as stack:
        if gpu_spec:
            gpu = stack.enter_context(simulate_gpu(gpu_spec))
            if gpu_spec.type == "mps" and "Fork" in type(multiprocessing.current_process()).__name__:
                gpu.sticky_error = "Metal cannot be used in a forked process"
        if worker_setup:
            worker_setup(stack.enter_context(pytest.MonkeyPatch.context()))
        worker._run_worker_loop(*arguments)
