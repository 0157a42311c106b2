"""Throughputs and speedups with confidence intervals over replicates, and the recommended mode.

The independent samples are the replicates, each of which is measured in new processes.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bench.analysis import stats
from bench.analysis.labels import format_model_label, serialize_overrides
from bench.analysis.stats import Interval
from bench.config.modes import FP32, MODES
from bench.config.specs import Overrides, Phase
from bench.storage.records import BenchmarkResult, ModelStats, ReplicateTiming, Results

# The maximum relative half-width of a timing's confidence interval before the timing is reported as noisy.
NOISE_THRESHOLD = 0.05
_MAX_UNMEASURED_DRIFT = 1.4  # The observed factor by which the speed of unchanged code varies on a shared machine.

MIN_RECOMMENDED_SPEEDUP = 1.03
# "No mode is faster" is conclusive only if no confidence interval extends above this speedup.
_INCONCLUSIVE_SPEEDUP = 1.15


@dataclass(eq=False)
class Timing:
    """A benchmark result, with the statistics derived from its replicates."""

    benchmark: BenchmarkResult
    model_stats: ModelStats
    eager: "Timing | None" = None  # The same benchmark without compilation.
    fp32: "Timing | None" = None
    run: str = ""

    @property
    def ok(self) -> bool:
        return self.benchmark.status.ok

    @property
    def overrides(self) -> Overrides:
        return self.model_stats.arguments | self.benchmark.setting

    @property
    def name(self) -> str:
        """The key that matches this benchmark with the same benchmark in another run or commit."""
        return self._format_benchmark_name(format_model_label(self.benchmark.model, self.overrides, self.run))

    @property
    def title(self) -> str:
        return self._format_benchmark_name(self.label)

    def _format_benchmark_name(self, label: str) -> str:
        return f"{label} {self.benchmark.phase} {self.benchmark.mode} batch {self.benchmark.batch_size}"

    @property
    def label(self) -> str:
        return format_model_label(self.model_stats.label, self.overrides, self.run)

    @cached_property
    def samples_per_s(self) -> Interval:
        """The throughput. Its interval covers variation between processes, but not drift between runs."""
        throughputs = [self.benchmark.batch_size / replicate.step_seconds for replicate in self.benchmark.rounds]
        return stats.compute_geometric_mean_interval(throughputs, self.benchmark.confidence)

    @property
    def is_noisy(self) -> bool:
        return not self.samples_per_s.is_precise(NOISE_THRESHOLD)

    @cached_property
    def latencies(self) -> list[float]:
        return [seconds for replicate in self.benchmark.rounds for seconds in replicate.latencies]

    def compute_latency_ms(self, percentile: int) -> float:
        return 1000 * float(np.percentile(self.latencies, percentile))

    @property
    def flops_per_s(self) -> float:
        flops_per_sample = (
            self.model_stats.train_flops if self.benchmark.phase is Phase.TRAIN else self.model_stats.flops
        )
        return self.samples_per_s.value * (flops_per_sample or 0)

    @property
    def fraction_of_peak(self) -> float | None:
        return self.flops_per_s / self.benchmark.peak_flops_per_s if self.benchmark.peak_flops_per_s else None

    def compute_speedup(self, baseline: "Timing | None") -> Interval | None:
        """Return this throughput divided by that of `baseline`, or None unless their measurements were interleaved."""
        if not (self.ok and baseline and baseline.ok and baseline.benchmark.hardware == self.benchmark.hardware):
            return None
        return compute_paired_speedup(self.benchmark.rounds, baseline.benchmark.rounds, self.benchmark.confidence)

    @property
    def break_even_steps(self) -> int | str | None:
        """The number of steps that amortizes the compile time, or "never" if the speedup is not significant."""
        speedup = self.compute_speedup(self.eager)
        if self.benchmark.compile_seconds is None or speedup is None:
            return None
        if speedup.low <= 1:
            return "never"
        seconds_saved_per_step = (speedup.value - 1) * self.benchmark.batch_size / self.samples_per_s.value
        return math.ceil(self.benchmark.compile_seconds / seconds_saved_per_step)


def compute_paired_speedup(
    replicates: Sequence[ReplicateTiming], baseline_replicates: Sequence[ReplicateTiming], confidence: float
) -> Interval | None:
    """Return the throughput ratio of `replicates` to `baseline_replicates`, or None if they were not interleaved.

    The replicates are paired, so that noise that affects a whole replicate cancels out.
    """
    if {replicate.began for replicate in replicates} != {replicate.began for replicate in baseline_replicates}:
        return None
    if len(replicates) != len(
        baseline_replicates
    ):  # In format version 1, the replicate count varied between benchmarks.
        return stats.compute_ratio_interval(
            [replicate.step_seconds for replicate in replicates],
            [replicate.step_seconds for replicate in baseline_replicates],
        )
    ratios = [
        baseline.step_seconds / candidate.step_seconds
        for candidate, baseline in zip(replicates, baseline_replicates, strict=True)
    ]
    return stats.compute_geometric_mean_interval(ratios, confidence)


def compute_speedup_between_runs(old: Timing, new: Timing) -> Interval:
    """Return the throughput of `new` divided by that of `old`, with an interval that allows for machine drift.

    Drift may affect the benchmark as it affects any one of the reference workloads, or not at all.
    """
    replicates = [*old.benchmark.rounds, *new.benchmark.rounds]
    shared_references = [
        name for name in replicates[0].references if all(name in replicate.references for replicate in replicates)
    ]
    unadjusted = stats.compute_ratio_interval(_get_step_times(new), _get_step_times(old))
    # Format version 1 had a single reference workload, a matrix product, whose drift does not predict a model's.
    if len(shared_references) < 2:
        return Interval(
            unadjusted.value, unadjusted.low / _MAX_UNMEASURED_DRIFT, unadjusted.high * _MAX_UNMEASURED_DRIFT
        )
    adjusted = [
        stats.compute_ratio_interval(_get_step_times(new, name), _get_step_times(old, name))
        for name in shared_references
    ]
    low = min(unadjusted.value, *(interval.low for interval in adjusted))
    high = max(unadjusted.value, *(interval.high for interval in adjusted))
    return Interval(unadjusted.value, low, high)


def _get_step_times(timing: Timing, reference: str | None = None) -> list[float]:
    """Return each replicate's step time, in seconds or as a multiple of the `reference` workload's time."""
    return [
        replicate.step_seconds / (replicate.references[reference] if reference else 1)
        for replicate in timing.benchmark.rounds
    ]


def filter_main_batch_sizes(timings: list[Timing]) -> list[Timing]:
    """Return the timings at the largest requested batch size, and those at a batch size from the saturation search."""
    max_batch_size = max(
        (timing.benchmark.batch_size for timing in timings if not timing.benchmark.batch_limit), default=0
    )
    return [
        timing for timing in timings if timing.benchmark.batch_limit or timing.benchmark.batch_size == max_batch_size
    ]


def collect_timings(results: Results, run_name: str = "") -> list[Timing]:
    timings = [
        Timing(benchmark, results.sizes[benchmark.network], run=run_name) for benchmark in results.cases.values()
    ]
    timings_by_mode = {(*_get_benchmark_key(timing.benchmark), timing.benchmark.mode): timing for timing in timings}
    for timing in timings:
        key = _get_benchmark_key(timing.benchmark)
        mode = MODES[timing.benchmark.mode]
        timing.eager = timings_by_mode.get((*key, mode.eager.name))
        timing.fp32 = None if mode == FP32 else timings_by_mode.get((*key, FP32.name))
    return timings


def _get_benchmark_key(benchmark: BenchmarkResult) -> tuple[object, ...]:
    return benchmark.network, benchmark.phase, benchmark.batch_size, serialize_overrides(benchmark.setting)


@dataclass(eq=False)
class ModeRecommendation:
    """The recommended mode for one model, phase and batch size."""

    timings: list[Timing]  # The successful modes, simplest first.

    @property
    def baseline(self) -> Timing:
        """The timing of the simplest mode, which is fp32 if fp32 was timed."""
        return self.timings[0]

    @cached_property
    def speedups(self) -> dict[Timing, Interval]:
        """The speedup over `baseline` of each other mode whose measurements were interleaved with it."""
        return {timing: speedup for timing in self.timings[1:] if (speedup := timing.compute_speedup(self.baseline))}

    @cached_property
    def best(self) -> Timing:
        """The timing of the recommended mode. A mode must be significantly faster than the simpler modes."""
        best = self.baseline
        for timing, speedup in self.speedups.items():
            if _is_significant_speedup(speedup) and _is_significant_speedup(timing.compute_speedup(best)):
                best = timing
        return best

    @property
    def has_speedup(self) -> bool:
        return self.best is not self.baseline

    @property
    def is_inconclusive(self) -> bool:
        return not self.has_speedup and any(speedup.high > _INCONCLUSIVE_SPEEDUP for speedup in self.speedups.values())

    @property
    def batch_size(self) -> int:
        return self.baseline.benchmark.batch_size


def _is_significant_speedup(speedup: Interval | None) -> bool:
    return speedup is not None and speedup.low > 1 and speedup.value >= MIN_RECOMMENDED_SPEEDUP


def recommend_modes(timings: list[Timing], phase: Phase) -> dict[str, list[ModeRecommendation]]:
    """Return the recommendations for `phase`, keyed by model label and sorted by increasing batch size."""
    timings_by_label: dict[str, dict[int, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    for timing in timings:
        if timing.ok and timing.benchmark.phase is phase:
            timings_by_label[timing.label][timing.benchmark.batch_size].append(timing)
    return {
        label: [
            ModeRecommendation(sorted(mode_timings, key=_get_mode_complexity))
            for _, mode_timings in sorted(timings_by_batch_size.items())
        ]
        for label, timings_by_batch_size in timings_by_label.items()
    }


def _get_mode_complexity(timing: Timing) -> tuple[int, int]:
    """Return a sort key that orders modes by their number of enabled optimizations."""
    mode = MODES[timing.benchmark.mode]
    optimizations = [mode.amp, bool(mode.compiler), mode.compiler_uses_cuda_graphs, mode.graph, mode.winograd]
    return sum(optimizations), list(MODES).index(mode.name)


def select_main_recommendation(recommendations: list[ModeRecommendation]) -> ModeRecommendation:
    """Return the recommendation for the largest requested batch size, or else for the saturating batch size."""
    return (
        [recommendation for recommendation in recommendations if not recommendation.baseline.benchmark.batch_limit]
        or recommendations
    )[-1]


def select_fastest_recommended(recommendations: list[ModeRecommendation]) -> Timing:
    """Return the timing with the highest throughput among the recommended modes, so that noise cannot select a mode."""
    return max(
        (recommendation.best for recommendation in recommendations), key=lambda timing: timing.samples_per_s.value
    )


def find_highest_throughput(timings: list[Timing], phase: Phase) -> Timing | None:
    recommendations = [
        recommendation
        for model_recommendations in recommend_modes(timings, phase).values()
        for recommendation in model_recommendations
    ]
    return select_fastest_recommended(recommendations) if recommendations else None
