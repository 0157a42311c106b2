import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.analysis.throughput import Timing
from bench.config.specs import Phase
from bench.reporting.recommendations import build_recommendation_table
from bench.storage.records import BenchmarkResult, ModelStats, ReplicateTiming
from bench.storage.status import OK


def make_timing(step_seconds, mode="fp32", start_time=0, **fields):
    """Return a timing with one replicate per element of `step_seconds`, started one second apart."""
    replicates = [
        ReplicateTiming(seconds, [seconds], 1, [seconds], replicate_start_time)
        for replicate_start_time, seconds in enumerate(step_seconds, start_time)
    ]
    benchmark = BenchmarkResult("", "", "m", Phase.TRAIN, mode, 10, OK, rounds=replicates, **fields)
    return Timing(benchmark, ModelStats("", "m", OK))


@pytest.mark.parametrize(
    "step_seconds,expected_steps", [((0.5, 0.501, 0.499), 20), ((0.7, 1.0, 1.2), "never"), ((2, 2, 2), "never")]
)
def test_compile_break_even_steps(step_seconds, expected_steps):
    compiled = make_timing(step_seconds, compile_seconds=9.9)
    compiled.eager = make_timing((1, 1, 1))
    assert compiled.break_even_steps == expected_steps


@pytest.mark.parametrize(
    "step_seconds,expected", [((0.5, 0.501, 0.499), False), ((0.7, 1.0, 1.2), True), ((2, 2, 2), False)]
)
def test_wide_interval_is_flagged_as_noisy(step_seconds, expected):
    assert make_timing(step_seconds).is_noisy == expected


def test_paired_speedup_cancels_slow_replicate():
    assert make_timing([1, 1.7, 1.1, 1]).compute_speedup(make_timing([2, 3.4, 2.2, 2])) == pytest.approx((2, 2, 2))


timing_pairs = st.lists(st.tuples(st.floats(1e-6, 100), st.floats(1e-6, 100)), min_size=2, max_size=12).map(
    lambda replicates: [make_timing(step_seconds) for step_seconds in zip(*replicates, strict=True)]
)


@given(timing_pairs)
def test_speedup_equals_throughput_ratio(timing_pair):
    new, old = timing_pair
    assert new.compute_speedup(old).value == pytest.approx(new.samples_per_s.value / old.samples_per_s.value)


@given(timing_pairs)
def test_swapping_operands_inverts_speedup(timing_pair):
    new, old = timing_pair
    assert old.compute_speedup(new) == pytest.approx(new.compute_speedup(old).invert())


def test_speedup_requires_interleaved_timings():
    assert make_timing([1, 1]).compute_speedup(make_timing([2, 2], start_time=2)) is None


def test_speedup_requires_same_hardware():
    assert make_timing([1, 1], hardware="GPU").compute_speedup(make_timing([2, 2], hardware="CPU")) is None


@pytest.mark.parametrize(
    "amp_seconds,compiled_seconds,expected_text",
    [
        ((0.5, 0.501, 0.499), (0.5, 0.49, 0.505), "AMP: 2.0x as fast"),
        ((0.8, 0.801, 0.799), (0.4, 0.401, 0.399), "AMP + torch.compile: 2.5x as fast"),
        ((0.7, 1.0, 1.2), (2, 2, 2), "too noisy to tell"),
        ((0.99, 0.9901, 0.9899), (1.2, 1.21, 1.19), "nothing helps"),
    ],
)
def test_simplest_significantly_faster_mode_is_recommended(amp_seconds, compiled_seconds, expected_text):
    timings = [make_timing(compiled_seconds, "amp+compile"), make_timing(amp_seconds, "amp"), make_timing((1, 1, 1))]
    assert build_recommendation_table(timings).rows[0][1].text == expected_text
