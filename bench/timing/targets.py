"""Benchmark targets: the interface, reference workloads that track machine speed, and a project's own jobs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn import functional

from bench.config.specs import Checkout
from bench.modeling.optimization import CompilationStats
from bench.registry.importing import HarnessModuleSwapper, activate_checkout, check_no_working_tree_imports, import_file
from bench.timing.timer import BlockTiming, BlockWarmup, Timer, make_timer

_CPU_BATCH_SIZE = 128
_GPU_BATCH_SIZE = 4096
# The element count of each tensor in the memory workload. The tensors must far exceed the last-level cache, or the
# timing would only show whether the cores share a cache.
_STREAMED_ELEMENTS = 2**24

TimedCallable = Callable[[], object]


@dataclass
class TargetRunner:
    """Runs the timed calls of a target that has been built and has completed its first calls."""

    timer: Timer
    # Raises if the target's outputs are incorrect. Returns the measurements that are taken only once.
    check: Callable[[], Any] = lambda: None
    compilation: CompilationStats | None = None
    # Returns the context manager that is entered around the timed calls.
    call_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    # Returns the seconds of the last call, keyed by (layer name, stage).
    get_layer_seconds: Callable[[], dict[tuple[str, str], float]] = dict

    def warm_up(self) -> float:
        with self.call_context():
            return self.timer.warm_up()

    def time_block(self, warmup: BlockWarmup) -> BlockTiming:
        with self.call_context():
            return replace(self.timer.time_block(warmup), layer_seconds=self.get_layer_seconds())


class BenchmarkTarget(Protocol):
    @property
    def has_slow_setup(self) -> bool:
        """Whether `create_runner` may take much longer than a single call."""

    def create_runner(self, device: torch.device) -> TargetRunner: ...


def _make_dense_workload(batch_size: int, device: torch.device) -> TimedCallable:
    """Return a linear layer call whose weights exceed the per-core cache."""
    inputs = torch.ones(batch_size, 3072, device=device)
    weights = torch.ones(1024, 3072, device=device)
    return lambda: functional.linear(inputs, weights).relu_()


def _make_conv_workload(batch_size: int, device: torch.device) -> TimedCallable:
    layers = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)).to(device)
    images = torch.randn(batch_size // 2, 32, 12, 12, device=device)
    return lambda: layers(images).sum().backward()


def _make_memory_workload(batch_size: int, device: torch.device) -> TimedCallable:
    """Return a call that streams through weights, gradients and state, as an optimizer step does."""
    weights, gradients, state = torch.ones(3, _STREAMED_ELEMENTS, device=device)
    return lambda: weights.addcmul_(gradients, state, value=1e-6)


def _make_interpreter_workload(batch_size: int, device: torch.device) -> TimedCallable:
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(20))).to(device)
    inputs = torch.ones(8, 8, device=device)
    return lambda: layers(inputs)


# Background load slows compute, memory access and the interpreter by different amounts, so each has its own workload.
# Stored runs are compared through these timings, so a modified workload must get a new name.
REFERENCE_WORKLOADS = {
    "dense": _make_dense_workload,
    "convolution": _make_conv_workload,
    "memory": _make_memory_workload,
    "interpreter": _make_interpreter_workload,
}


@dataclass(frozen=True)
class ReferenceTarget:
    name: str
    # True selects `long_timeout`, so that a short --timeout cannot abort a reference workload's setup.
    has_slow_setup: bool = True

    def create_runner(self, device: torch.device) -> TargetRunner:
        batch_size = _CPU_BATCH_SIZE if device.type == "cpu" else _GPU_BATCH_SIZE
        timer = make_timer(REFERENCE_WORKLOADS[self.name](batch_size, device), device)
        timer.time_calls(1)
        return TargetRunner(timer)


@dataclass(frozen=True)
class JobTarget:
    file: Path
    factory_name: str  # The function in `file` that returns the callable to time.
    arguments: tuple[object, ...]
    checkout: Checkout
    has_slow_setup: bool = True

    def create_runner(self, device: torch.device) -> TargetRunner:
        harness = HarnessModuleSwapper()
        activate_checkout(self.checkout)
        with harness.use_checkout_modules():
            factory: Callable[..., Callable[[], object]] = getattr(
                import_file(self.file, "_bench_job"), self.factory_name
            )
            timer = make_timer(factory(*self.arguments), device)
            timer.time_calls(1)
        check_no_working_tree_imports(self.checkout)
        return TargetRunner(timer, call_context=harness.use_checkout_modules)
