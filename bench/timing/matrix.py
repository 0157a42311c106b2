"""Timing a run's benchmarks interleaved, at the requested batch sizes and at one that saturates a GPU."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial

import torch

from bench.analysis import stats
from bench.analysis.throughput import NOISE_THRESHOLD, compute_paired_speedup
from bench.config.specs import BenchmarkSpec
from bench.device import (
    describe_hardware,
    force_eager,
    get_free_memory,
    get_reserved_memory,
    make_failure_status,
    resolve_mode_dtype,
)
from bench.errors import UnsupportedError
from bench.progress import ProgressReporter
from bench.storage.records import BatchLimit, BenchmarkResult, ModelStats
from bench.storage.results import RunStore
from bench.storage.status import OK, Outcome, Status
from bench.timing.engine import (
    TargetEntry,
    TimingEngine,
    WorkerConfig,
)
from bench.timing.sampling import SamplingBudget, TimingSeries
from bench.timing.timer import (
    TargetGroup,
    make_timer,
    measure_device_peak_flops,
)
from bench.timing.workloads import ModelTarget, build_workload
from bench.workers.model_worker import convert_to_worker_error
from bench.workers.worker import ProgressCallback, WorkerError

MAX_SPEEDUP_HALF_WIDTH = 0.03  # Target relative half-width of the confidence interval of a speedup between modes.
_REPLICATES_PER_BUDGET = 6
# The minimum timeout of the peak FLOP/s measurement. Its duration is independent of the models, so a short --timeout
# does not apply.
_MIN_PEAK_FLOPS_TIMEOUT_SECONDS = 600

# The multiplier of the batch size between probes of the saturation search. With a smaller one, timing noise would
# change the selected batch size between runs more often.
BATCH_GROWTH_FACTOR = 4
# The GPU is saturated if a probe's throughput is below this multiple of the previous probe's throughput.
_MIN_THROUGHPUT_RATIO = 1.25
# The maximum fraction of GPU memory that the probed batch size may use. The rest is reserved, because fp32 uses twice
# the memory of AMP and a CUDA graph has its own memory pool.
_MAX_MEMORY_FRACTION = 0.4
_MAX_BATCH_SIZE = 2**19
_MAX_INPUT_ELEMENTS = 2**27
_PROBE_BLOCK_COUNT = 3


def create_empty_result(benchmark: BenchmarkSpec, status: Status) -> BenchmarkResult:
    model_instance = benchmark.model_instance
    key_fields = (
        benchmark.name,
        model_instance.id,
        model_instance.model.name,
        benchmark.phase,
        benchmark.mode.name,
        benchmark.batch_size,
    )
    return BenchmarkResult(*key_fields, status, setting=benchmark.setting)


def build_benchmark_result(
    benchmark: BenchmarkSpec, series: TimingSeries, worker_config: WorkerConfig
) -> BenchmarkResult:
    record = replace(
        create_empty_result(benchmark, series.status),
        hardware=describe_hardware(worker_config.device, worker_config.num_threads),
        rounds=series.replicates,
        confidence=series.confidence,
        **asdict(series.check_result) if series.check_result else {},
    )
    if not (compilation := series.compilation):
        return record
    return replace(
        record,
        compile_seconds=compilation.seconds,
        compile_cache=compilation.cache,
        graph_breaks=compilation.graph_breaks,
    )


def get_mode_status(benchmark: BenchmarkSpec, worker_config: WorkerConfig) -> Status:
    """Return OK if `worker_config.device` supports the mode of `benchmark`, without starting a worker process."""
    try:
        resolve_mode_dtype(benchmark.mode, worker_config.device)
    except UnsupportedError as error:
        return make_failure_status(error)
    return OK


def select_pending_benchmarks(
    benchmarks: list[BenchmarkSpec], stored_results: Mapping[str, BenchmarkResult]
) -> list[BenchmarkSpec]:
    """Return all `benchmarks` if any has a missing or failed result, and otherwise none.

    Timings are comparable only if they were measured interleaved, so a subset is never timed alone.
    """
    is_incomplete = any(
        benchmark.name not in stored_results or stored_results[benchmark.name].status.is_failure
        for benchmark in benchmarks
    )
    return benchmarks if is_incomplete else []


def time_pending_benchmarks(
    benchmarks: Sequence[BenchmarkSpec],
    model_stats: Mapping[str, ModelStats],
    store: RunStore,
    config: WorkerConfig,
    budget_seconds: float,
    progress: ProgressReporter,
) -> None:
    """Time `benchmarks` and add their results to `store`, unless it already has all of them."""
    stored_results = store.results.cases
    runnable = []
    for benchmark in benchmarks:
        status = model_stats[benchmark.model_instance.id].status
        if status.ok:
            runnable.append(benchmark)
        elif select_pending_benchmarks([benchmark], stored_results):
            store.add_benchmark(create_empty_result(benchmark, status))
    pending = select_pending_benchmarks(runnable, stored_results)
    for record in time_benchmark_matrix(pending, config, budget_seconds, progress):
        store.add_benchmark(record)


def time_benchmark_matrix(
    benchmarks: list[BenchmarkSpec], worker_config: WorkerConfig, budget_seconds: float, progress: ProgressReporter
) -> list[BenchmarkResult]:
    if not benchmarks:
        return []
    groups = defaultdict(list)
    for benchmark in benchmarks:
        groups[benchmark.group_key].append(benchmark.name)
    entries = {
        benchmark.name: TargetEntry(
            ModelTarget(benchmark),
            benchmark.label,
            benchmark.model_instance.id,
            initial_status=get_mode_status(benchmark, worker_config),
        )
        for benchmark in benchmarks
    }
    with progress.track_stage(f"Timing {len(benchmarks)} benchmarks") as update_progress:
        engine = TimingEngine(entries, worker_config, update_progress)
        engine.add_reference_workloads()
        sampling_budget = SamplingBudget(budget_seconds, replicate_seconds=budget_seconds / _REPLICATES_PER_BUDGET)
        engine.measure_groups(
            list(groups.values()), sampling_budget, partial(_select_unconverged_groups, engine.series)
        )
    get_peak_flops = cache(partial(_measure_peak_flops, worker_config))
    records = [
        build_benchmark_result(benchmark, engine.series[benchmark.name], worker_config) for benchmark in benchmarks
    ]
    return [_attach_peak_flops(record, get_peak_flops(record.dtype)) if record.rounds else record for record in records]


def _select_unconverged_groups(series: Mapping[str, TimingSeries], groups: list[TargetGroup]) -> list[TargetGroup]:
    """Return all `groups` unless all have converged, so that different models are timed in the same replicates."""
    all_converged = all(_has_group_converged([series[name] for name in group]) for group in groups)
    return [] if all_converged else groups


def _has_group_converged(mode_series: list[TimingSeries]) -> bool:
    reference, *other_series = mode_series
    speedups = [
        compute_paired_speedup(other.replicates, reference.replicates, other.confidence) for other in other_series
    ]
    seconds = stats.compute_geometric_mean_interval(
        [timing.step_seconds for timing in reference.replicates], reference.confidence
    )
    return seconds.is_precise(NOISE_THRESHOLD) and all(
        speedup.is_precise(MAX_SPEEDUP_HALF_WIDTH) for speedup in speedups if speedup
    )


def _attach_peak_flops(record: BenchmarkResult, peak_flops: float | Status) -> BenchmarkResult:
    """Return `record` with `peak_flops`, or with a note if that measurement failed.

    Peak FLOP/s only normalizes the throughput, so a failure to measure it does not fail the benchmark.
    """
    if isinstance(peak_flops, Status):
        note = f"The peak FLOP/s in {record.dtype} was not measured ({peak_flops})."
        return replace(record, notes=[*record.notes, note])
    return replace(record, peak_flops_per_s=peak_flops)


def _measure_peak_flops(worker_config: WorkerConfig, dtype: str) -> float | Status:
    with worker_config.start_worker() as worker:
        try:
            return worker.call(
                measure_device_peak_flops, dtype, max(worker_config.long_timeout, _MIN_PEAK_FLOPS_TIMEOUT_SECONDS)
            )
        except WorkerError as error:
            return error.status


def search_saturating_batch_size(
    benchmark: BenchmarkSpec, device: torch.device, progress_callback: Callable[[int], None]
) -> tuple[int, BatchLimit]:
    """Return the saturating batch size, at least `benchmark.batch_size`, and the limit that ended the search."""
    max_batch_size = min(_MAX_BATCH_SIZE, _MAX_INPUT_ELEMENTS // math.prod(benchmark.model_instance.input_shape))
    batch_size = benchmark.batch_size
    previous_throughput = 0.0
    while True:
        progress_callback(batch_size)
        throughput, memory_fraction = _probe_batch_size(replace(benchmark, batch_size=batch_size), device)
        if throughput < _MIN_THROUGHPUT_RATIO * previous_throughput:
            return batch_size, BatchLimit.THROUGHPUT
        # The factor by which the batch size can still grow under each limit.
        headroom = {
            BatchLimit.MEMORY: _MAX_MEMORY_FRACTION / memory_fraction,
            BatchLimit.INPUT_SIZE: max_batch_size / batch_size,
        }
        limit = min(headroom, key=headroom.__getitem__)
        if headroom[limit] < 2:
            return batch_size, limit
        if headroom[limit] < BATCH_GROWTH_FACTOR:
            return 2 * batch_size, limit
        batch_size *= BATCH_GROWTH_FACTOR
        previous_throughput = throughput


def _probe_batch_size(benchmark: BenchmarkSpec, device: torch.device) -> tuple[float, float]:
    """Return the throughput in samples per second and the fraction of GPU memory used."""
    torch.get_device_module(device.type).empty_cache()
    timer = make_timer(build_workload(benchmark, device).call, device)
    with force_eager():
        timer.time_calls(1)
        timer.warm_up()
        seconds = min(timer.time_calls(timer.calls_per_block) for _ in range(_PROBE_BLOCK_COUNT))
    used_bytes = get_reserved_memory(device)
    return benchmark.batch_size / seconds, used_bytes / (used_bytes + max(get_free_memory(device), 0))


def find_saturating_batch_size(
    benchmark: BenchmarkSpec, device: torch.device, progress_callback: ProgressCallback
) -> tuple[int, BatchLimit]:
    with convert_to_worker_error():
        return search_saturating_batch_size(benchmark, device, progress_callback)


@dataclass
class _SaturationGroup:
    """The modes of one model in one phase. They use the same batch size so that they are comparable."""

    benchmarks: list[BenchmarkSpec]  # The benchmarks at the initial batch size, before the saturation search.
    batch_size: int
    limit: BatchLimit

    def build_benchmarks(self, batch_size: int) -> list[BenchmarkSpec]:
        return [replace(benchmark, batch_size=batch_size) for benchmark in self.benchmarks]


def time_saturating_batches(
    benchmarks: Sequence[BenchmarkSpec],
    store: RunStore,
    worker_config: WorkerConfig,
    budget_seconds: float,
    progress: ProgressReporter,
) -> None:
    """Time `benchmarks` again at a saturating batch size, and add the results to `store`.

    `store` must contain the results of `benchmarks`. Saturating batch sizes stored by an earlier command are reused.
    """
    stored_results = store.results.cases
    benchmarks_by_group = defaultdict(list)
    for benchmark in benchmarks:
        if stored_results[benchmark.name].status.ok:
            benchmarks_by_group[benchmark.group_key].append(benchmark)
    search_results = {
        (record.network, record.phase): (record.batch_size, record.batch_limit)
        for record in stored_results.values()
        if record.batch_limit
    }
    groups = []
    for initial_benchmarks in benchmarks_by_group.values():
        key = (initial_benchmarks[0].model_instance.id, initial_benchmarks[0].phase)
        batch_size, limit = search_results[key] = search_results.get(key) or _search_saturating_batch_size(
            initial_benchmarks, worker_config, progress
        )
        groups.append(_SaturationGroup(initial_benchmarks, batch_size, limit))
    while groups:
        groups = _time_saturation_groups(groups, store, worker_config, budget_seconds, progress)


def _search_saturating_batch_size(
    benchmarks: list[BenchmarkSpec], worker_config: WorkerConfig, progress: ProgressReporter
) -> tuple[int, BatchLimit]:
    # Probe the fastest eager mode, which requires the largest batch to amortize kernel launch overhead.
    fastest = max(benchmarks, key=lambda benchmark: benchmark.mode.amp)
    probe = replace(fastest, mode=fastest.mode.eager)
    progress.log(f"Finding a batch that saturates the GPU: {probe.model_instance.model.name} {probe.phase}")
    initial_batch_size = probe.batch_size
    attempted_sizes = [initial_batch_size]
    with worker_config.start_worker() as worker:
        try:
            return worker.call(find_saturating_batch_size, probe, worker_config.long_timeout, attempted_sizes.append)
        except WorkerError as error:
            if error.status.outcome is Outcome.OUT_OF_MEMORY:
                return max(attempted_sizes[-1] // 2, initial_batch_size), BatchLimit.MEMORY
            # Some kernels fail on very large batches. If no larger batch succeeded, return one anyway, so that each
            # benchmark result records the error.
            return max(
                attempted_sizes[-1] // BATCH_GROWTH_FACTOR, BATCH_GROWTH_FACTOR * initial_batch_size
            ), BatchLimit.ERROR


def _time_saturation_groups(
    groups: list[_SaturationGroup],
    store: RunStore,
    worker_config: WorkerConfig,
    budget_seconds: float,
    progress: ProgressReporter,
) -> list[_SaturationGroup]:
    """Time `groups`, and return those that ran out of memory with their batch size halved."""
    benchmarks = []
    for group in groups:
        if group.batch_size > group.benchmarks[0].batch_size:
            benchmarks += group.build_benchmarks(group.batch_size)
            continue
        status = Status(Outcome.UNSUPPORTED, f"{group.limit} allows no batch above {group.batch_size}")
        for benchmark in group.build_benchmarks(2 * group.batch_size):
            store.add_benchmark(replace(create_empty_result(benchmark, status), batch_limit=group.limit))
    results_by_name = {
        record.name: record
        for record in time_benchmark_matrix(
            select_pending_benchmarks(benchmarks, store.results.cases), worker_config, budget_seconds, progress
        )
    }
    retry_groups = []
    for group in groups:
        records = [
            results_by_name[benchmark.name]
            for benchmark in group.build_benchmarks(group.batch_size)
            if benchmark.name in results_by_name
        ]
        if not _can_fit_in_memory_together(records):
            retry_groups.append(_SaturationGroup(group.benchmarks, group.batch_size // 2, BatchLimit.MEMORY))
            continue
        for record in records:
            store.add_benchmark(replace(record, batch_limit=group.limit))
    return retry_groups


def _can_fit_in_memory_together(records: list[BenchmarkResult]) -> bool:
    """Return whether all modes in `records` fit in memory simultaneously, which interleaved timing requires."""
    start_times = {record.rounds[0].began for record in records if record.rounds}
    return len(start_times) <= 1 and not any(record.status.outcome is Outcome.OUT_OF_MEMORY for record in records)
