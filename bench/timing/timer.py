"""Timing blocks of calls, interleaving the blocks of several targets, and measuring peak FLOP/s."""

import gc
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from statistics import fmean

import numpy as np
import torch
from torch.nn import functional

from bench.device import get_synchronize_fn
from bench.storage.records import ReplicateTiming
from bench.workers.model_worker import convert_to_worker_error
from bench.workers.worker import ProgressCallback

_BLOCK_SECONDS = 0.02
# Warmup ends when the time per call decreases by less than this fraction from one block to the next.
_STEADY_STATE_TOLERANCE = 0.05
_WARMUP_SECONDS = 0.08
# Replaces _STEADY_STATE_TOLERANCE after _WARMUP_SECONDS. A larger decrease in the time per call is not noise, so warmup
# continues regardless of its duration.
_LATE_WARMUP_TOLERANCE = 0.25
# The duration of the warmup before a block. The threads of the previously timed process busy-wait for a few
# milliseconds before they sleep.
_BLOCK_WARMUP_SECONDS = 0.012
_MAX_LATENCIES_PER_BLOCK = 10

# Untimed calls precede a block only if the group's fastest call takes less than this many seconds. For slower calls,
# the cost of refilling the caches is negligible.
_MAX_CACHE_WARMUP_CALL_SECONDS = 0.04
# The (minimum, maximum) seconds per call that weight a target's time budget. The budget is proportional to the clipped
# call time, so that slow and fast targets get similar block counts.
_WEIGHT_CLIP_SECONDS = (0.03, 0.1)
_TRIM_FRACTION = 0.2  # The fraction of the block times that the trimmed mean drops from each tail.
_MAX_STORED_LATENCIES = 100

# The names of targets that are compared with each other and are therefore timed in adjacent blocks.
TargetGroup = Sequence[str]

_CPU_MATRIX_SIZE = 1024
_GPU_MATRIX_SIZE = 8192
_MATMUL_REPEATS = 8


class BlockWarmup(Enum):
    """The action that precedes the timed calls of a block."""

    NONE = auto()
    WAIT = auto()
    RUN_CALLS = auto()  # Run untimed calls to refill the caches.


@dataclass(frozen=True)
class BlockTiming:
    seconds_per_call: float  # The mean seconds per call, without synchronization between calls.
    call_count: int
    latencies: list[float]  # Seconds of individually synchronized calls.
    # Seconds of one call, keyed by (layer name, stage).
    layer_seconds: dict[tuple[str, str], float] = field(default_factory=dict)


class Timer:
    def __init__(self, call: Callable[[], object], synchronize: Callable[[], None] | None = None) -> None:
        """Create a timer for `call`. `synchronize` waits for an asynchronous device and is None on a CPU."""
        self.call = call
        self.synchronize = synchronize
        # Use longer blocks on an accelerator to amortize the final synchronization.
        self.block_seconds = _BLOCK_SECONDS * (2 if synchronize else 1)
        self.calls_per_block = 1

    def warm_up(self) -> float:
        """Run blocks until the time per call is stable, and return the seconds per call.

        `calls_per_block` is increased until the timer overhead is negligible.
        """
        deadline = time.perf_counter() + _WARMUP_SECONDS
        previous_seconds = math.inf
        while True:
            seconds = self.time_calls(self.calls_per_block)
            tolerance = _STEADY_STATE_TOLERANCE if time.perf_counter() < deadline else _LATE_WARMUP_TOLERANCE
            is_steady = previous_seconds - seconds < tolerance * seconds
            previous_seconds = seconds
            self.calls_per_block = max(1, min(round(self.block_seconds / seconds), 10 * self.calls_per_block))
            is_long_enough = self.calls_per_block * seconds > self.block_seconds / 2
            if is_long_enough and is_steady:
                return seconds

    def time_block(self, warmup: BlockWarmup) -> BlockTiming:
        with _disable_gc():
            deadline = time.perf_counter() + _BLOCK_WARMUP_SECONDS
            while warmup is not BlockWarmup.NONE and time.perf_counter() < deadline:
                if warmup is BlockWarmup.RUN_CALLS:
                    self.time_calls(1)
            # Synchronizing after every call would penalize small models, so latency is measured separately.
            if self.synchronize:
                seconds = self.time_calls(self.calls_per_block)
                return BlockTiming(
                    seconds,
                    self.calls_per_block,
                    [self.time_calls(1) for _ in range(min(self.calls_per_block, _MAX_LATENCIES_PER_BLOCK))],
                )
            latencies = [self.time_calls(1) for _ in range(self.calls_per_block)]
        return BlockTiming(
            sum(latencies) / self.calls_per_block, self.calls_per_block, latencies[:_MAX_LATENCIES_PER_BLOCK]
        )

    def time_calls(self, call_count: int) -> float:
        if self.synchronize:
            self.synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            self.call()
        if self.synchronize:
            self.synchronize()
        return max(time.perf_counter() - start, 1e-9) / call_count


def make_timer(call: Callable[[], object], device: torch.device) -> Timer:
    return Timer(call, None if device.type == "cpu" else get_synchronize_fn(device))


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection inside the context.

    With torch imported, a full collection takes longer than a block and would be attributed to an arbitrary benchmark.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class ReplicateResult:
    """The measurements of one target in one replicate."""

    timing: ReplicateTiming
    blocks: list[BlockTiming]
    elapsed_seconds: float  # The elapsed time of the group divided by its size.


def compute_group_budgets(
    groups: Sequence[TargetGroup], call_seconds: Mapping[str, float], seconds_per_target: float
) -> list[tuple[TargetGroup, float]]:
    """Return each group with its time budget in seconds. The mean budget per target is `seconds_per_target`."""
    weights = {name: float(np.clip(call_seconds[name], *_WEIGHT_CLIP_SECONDS)) for group in groups for name in group}
    return [
        (group, seconds_per_target * sum(map(weights.__getitem__, group)) / fmean(weights.values())) for group in groups
    ]


def run_interleaved_blocks(
    group_budgets: Sequence[tuple[TargetGroup, float]],
    call_seconds: Mapping[str, float],
    time_block: Callable[[str, BlockWarmup], BlockTiming],
) -> dict[str, ReplicateResult]:
    """Time the targets of each group in ABBA order, distributing the blocks of each group over the whole replicate."""
    start_timestamp = time.time()
    groups = [group for group, _ in group_budgets]
    blocks: dict[str, list[BlockTiming]] = {name: [] for group in groups for name in group}
    elapsed_seconds = [0.0] * len(groups)
    previous_name = None
    while pending_indices := [
        index for index, (_, seconds) in enumerate(group_budgets) if elapsed_seconds[index] < seconds
    ]:
        next_index = min(pending_indices, key=lambda index: elapsed_seconds[index] / group_budgets[index][1])
        group = groups[next_index]
        # Use the same warmup for the whole group. Otherwise a difference in method would appear as a speed difference.
        has_short_calls = min(call_seconds[name] for name in group) < _MAX_CACHE_WARMUP_CALL_SECONDS
        warmup = BlockWarmup.RUN_CALLS if has_short_calls else BlockWarmup.WAIT
        start = time.perf_counter()
        # Skip the warmup when the previous block ran the same target. Rotating the order makes this equally frequent
        # for every target.
        order = rotate_left(group, len(blocks[group[0]]) // 2)
        for name in (*order, *reversed(order)):
            blocks[name].append(time_block(name, BlockWarmup.NONE if name == previous_name else warmup))
            previous_name = name
        elapsed_seconds[next_index] += time.perf_counter() - start
    results = {}
    for group, group_seconds in zip(groups, elapsed_seconds, strict=True):
        estimates = estimate_step_seconds([[block.seconds_per_call for block in blocks[name]] for name in group])
        for name, step_seconds in zip(group, estimates, strict=True):
            results[name] = ReplicateResult(
                _make_replicate_timing(step_seconds, blocks[name], start_timestamp),
                blocks[name],
                group_seconds / len(group),
            )
    return results


def rotate_left[Item](items: Sequence[Item], offset: int) -> list[Item]:
    start_index = offset % len(items)
    return [*items[start_index:], *items[:start_index]]


def estimate_step_seconds(block_seconds: Sequence[Sequence[float]]) -> list[float]:
    """Return a robust estimate of the seconds per call for each target (row) of `block_seconds`.

    Ratios between the estimates are based on adjacent blocks, and outliers are trimmed.
    """
    log_seconds = np.log(block_seconds)
    machine_drift = np.median(log_seconds, axis=0)
    return [
        math.exp(_compute_trimmed_mean(machine_drift) + _compute_trimmed_mean(target_logs - machine_drift))
        for target_logs in log_seconds
    ]


def _compute_trimmed_mean(values: np.ndarray) -> float:
    trim_count = round(_TRIM_FRACTION * len(values))
    return float(np.sort(values)[trim_count : len(values) - trim_count].mean())


def _make_replicate_timing(step_seconds: float, blocks: list[BlockTiming], start_timestamp: float) -> ReplicateTiming:
    latencies = [seconds for block in blocks for seconds in block.latencies]
    stride = math.ceil(len(latencies) / _MAX_STORED_LATENCIES)
    return ReplicateTiming(
        step_seconds=_round_seconds(step_seconds),
        blocks=[_round_seconds(block.seconds_per_call) for block in blocks],
        calls_per_block=blocks[0].call_count,
        latencies=[_round_seconds(seconds) for seconds in latencies[::stride]],
        began=round(start_timestamp, 3),
    )


def _round_seconds(seconds: float) -> float:
    return float(f"{seconds:.5g}")


def measure_peak_flops(dtype_name: str, device: torch.device) -> float:
    """Return the highest FLOP/s that a large matrix multiplication reaches on `device`."""
    dtype = getattr(torch, dtype_name)
    matrix_size = _CPU_MATRIX_SIZE if device.type == "cpu" else _GPU_MATRIX_SIZE
    left, right, product = (torch.randn(matrix_size, matrix_size, device=device).to(dtype) for _ in range(3))
    calls = [lambda: torch.mm(left, right, out=product)]
    if device.type == "cpu":  # On a CPU, the convolution library can be faster than BLAS.
        conv_inputs = (
            torch.randn(1, matrix_size, matrix_size, 1).to(dtype).contiguous(memory_format=torch.channels_last)
        )
        weights = torch.randn(matrix_size, matrix_size, 1, 1).to(dtype)
        calls.append(lambda: functional.conv2d(conv_inputs, weights))
    seconds = min(make_timer(call, device).time_calls(1) for call in calls for _ in range(_MATMUL_REPEATS))
    return 2 * matrix_size**3 / seconds


def measure_device_peak_flops(dtype_name: str, device: torch.device, progress_callback: ProgressCallback) -> float:
    with convert_to_worker_error():
        return measure_peak_flops(dtype_name, device)
