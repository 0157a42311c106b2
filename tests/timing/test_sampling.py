"""Interleaved measurement and the stopping rule, with simulated timings."""

import math

import numpy as np
import pytest

from bench.analysis.throughput import compute_paired_speedup
from bench.storage.records import ReplicateTiming
from bench.timing import sampling, timer
from bench.timing.sampling import SamplingBudget, TimingSeries, sample_replicates
from bench.timing.timer import BlockTiming, ReplicateResult

VERSIONS = ("base", "new")


@pytest.fixture
def interleaved_results(monkeypatch):
    """The results of two targets with a time ratio of 1.1, under linear drift and 5% outliers, in a budget of 1 s."""
    rng = np.random.default_rng(0)
    call_seconds = {"base": 0.010, "new": 0.011}
    now = 0.0

    def time_block(name, warmup):
        nonlocal now
        seconds = call_seconds[name] * (1 + now) * (3 if rng.random() < 0.05 else 1)
        now += seconds
        return BlockTiming(seconds, 1, [seconds])

    with monkeypatch.context() as patch:
        patch.setattr(timer.time, "perf_counter", lambda: now)
        return timer.run_interleaved_blocks([(VERSIONS, 1.0)], call_seconds, time_block).values()


def test_interleaving_cancels_drift_and_outliers(interleaved_results):
    base, new = interleaved_results
    assert new.timing.step_seconds / base.timing.step_seconds == pytest.approx(1.1, rel=0.005)


def test_interleaved_targets_share_start_time(interleaved_results):
    base, new = interleaved_results
    assert base.timing.began == new.timing.began


def test_interleaved_targets_share_budget(interleaved_results):
    assert sum(result.elapsed_seconds for result in interleaved_results) == pytest.approx(1, abs=0.15)


def sample_identical_versions(rng, should_stop, budget_seconds):
    """Return the speedup and replicate count for identical versions. Each replicate takes 1 s and has 3% noise."""
    series = {version: TimingSeries() for version in VERSIONS}

    def run_replicate(groups):
        return {
            version: ReplicateResult(ReplicateTiming(math.exp(rng.normal(0, 0.03)), [], 1, []), [], elapsed_seconds=1)
            for version in VERSIONS
        }

    def compute_speedup():
        return compute_paired_speedup(series["new"].replicates, series["base"].replicates, series["new"].confidence)

    def select_inconclusive(groups):
        return [] if should_stop(compute_speedup()) else groups

    sample_replicates([VERSIONS], series, run_replicate, SamplingBudget(budget_seconds, 1), select_inconclusive)
    return compute_speedup(), len(series["new"].replicates)


def is_false_positive(speedup):
    return not speedup.low <= 1 <= speedup.high


@pytest.mark.integration
@pytest.mark.parametrize(
    "should_stop", [is_false_positive, lambda speedup: speedup.is_precise(0.03)], ids=["significance", "precision"]
)
def test_early_stopping_preserves_false_positive_rate(should_stop):
    rng = np.random.default_rng(0)
    speedups = [sample_identical_versions(rng, should_stop, sampling.MAX_REPLICATES)[0] for _ in range(2000)]
    false_positive_rate = np.mean([is_false_positive(speedup) for speedup in speedups])
    assert 0.015 < false_positive_rate < 0.06  # The simulation has a sampling error of up to 0.01.


@pytest.mark.parametrize(
    "has_converged,budget_seconds,expected_count", [(True, 99, 4), (False, 0, 4), (False, 7, 7), (False, 99, 40)]
)
def test_sampling_stops_at_convergence_or_budget(has_converged, budget_seconds, expected_count):
    _, replicate_count = sample_identical_versions(np.random.default_rng(0), lambda _: has_converged, budget_seconds)
    assert replicate_count == expected_count
