"""Worker patches, separate from the test modules so that workers do not import pandas and scikit-learn."""

import math
import os
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import faults
from bench.registry.lookup import get_model_registry
from bench.storage.run_directory import WriteError
from bench.timing.targets import REFERENCE_WORKLOADS
from bench.training.step import TrainStep
from simulated_gpu import simulate_gpu

_process_contexts = ExitStack()  # Stays open until the worker exits.


def apply_worker_setups(worker_setups, patch):
    for worker_setup in worker_setups:
        worker_setup(patch)


def install_simulated_gpu(gpu_spec, patch):
    """Simulate `gpu_spec` in this worker. Unlike `simulate_machine`, this allows MPS in a forked process."""
    _process_contexts.enter_context(simulate_gpu(gpu_spec))


def redirect_output(log_file, patch):
    """Append stdout and stderr to `log_file`. A forked worker would otherwise use those of the fork server."""
    descriptor = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def minimize_timing_work(patch):
    """Time one call per block and shrink the reference workloads, for tests that do not check precision."""
    patch.setattr("bench.timing.timer._BLOCK_SECONDS", 0)
    patch.setattr("bench.timing.timer._BLOCK_WARMUP_SECONDS", 0)
    patch.setattr("bench.timing.timer._WARMUP_SECONDS", 0)
    patch.setattr("bench.timing.timer._MATMUL_REPEATS", 1)
    patch.setattr("bench.timing.targets._CPU_BATCH_SIZE", 2)
    patch.setattr("bench.timing.targets._STREAMED_ELEMENTS", 1024)


def shrink_registry_models(patch):
    """Reduce the default widths of `mlp` and `cnn`. The parent process and its workers must both apply this."""
    registry = get_model_registry()
    for name, width in {"mlp": 128, "cnn": 12}.items():
        patch.setitem(registry, name, replace(registry[name], build=partial(registry[name].build, width=width)))


def scale_limits_for_digits(patch):
    # Select CUDA graphs and AMP even for short trials of narrow models, as happens for the CIFAR-100 trials.
    patch.setattr("bench.recipes.resolution._MIN_AMP_STEP_FLOPS", 0)
    patch.setattr("bench.recipes.resolution._CAPTURE_STEPS", 0)
    patch.setattr("bench.timing.matrix._MAX_BATCH_SIZE", 256)
    patch.setattr("bench.timing.matrix._PROBE_BLOCK_COUNT", 1)


def save_after_every_epoch(patch):
    patch.setattr("bench.training.loop._SAVE_AFTER_SECONDS", 0)
    patch.setattr("bench.training.loop._MAX_SAVE_TIME_FRACTION", math.inf)


def inject_write_error_in_third_cnn_epoch(patch):
    original_begin_epoch = TrainStep.begin_epoch

    def begin_epoch_or_raise(step, seed, epoch):
        if step.recipe.muon_on == "filters" and epoch == 2:
            raise WriteError("the disk is full")
        original_begin_epoch(step, seed, epoch)

    save_after_every_epoch(patch)
    patch.setattr(TrainStep, "begin_epoch", begin_epoch_or_raise)


def inject_overflow_after_first_epoch(patch):
    save_after_every_epoch(patch)
    faults.inject_into_half_precision(faults.get_infinite_factor, patch, after_calls=50)


def delay_numerics_check(seconds, patch):
    patch.setattr("bench.training.loop.check_step", lambda step: time.sleep(seconds))


def inject_crash_into_dense_reference(patch):
    patch.setitem(REFERENCE_WORKLOADS, "dense", lambda batch_size, device: faults.crash_process)
