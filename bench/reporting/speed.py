"""Summary sentences, charts and tables for the report's section on latency, throughput and model size."""

import sys
from collections import defaultdict

from bench.analysis.throughput import (
    ModeRecommendation,
    Timing,
    filter_main_batch_sizes,
    find_highest_throughput,
    recommend_modes,
    select_fastest_recommended,
    select_main_recommendation,
)
from bench.config.modes import FP32
from bench.config.specs import Phase
from bench.reporting.formatting import (
    MAX_LISTED_NAMES,
    PHASE_LABELS,
    format_count,
    format_duration,
    format_flops,
    format_list,
    format_mode_label,
    format_number,
    format_stats_label,
    make_number_cell,
    make_speedup_cell,
    make_throughput_cell,
    pluralize,
)
from bench.reporting.overview import Section
from bench.storage.figures import Cell, Chart, Row, Table
from bench.storage.records import BatchLimit, BenchmarkResult, ModelStats

_MAX_THROUGHPUT_BARS = 24
# The maximum factor between the measured throughput and batch size / median latency. Above it, the summary explains why
# they differ.
_MAX_LATENCY_MISMATCH = 1.15
LATENCY_THROUGHPUT_NOTE = (
    "Latency is timed per step and throughput over pipelined steps, so one does not follow from the other."
)

_MIN_THROUGHPUT_BARS = 3
_BATCH_LIMIT_DESCRIPTIONS = {
    BatchLimit.THROUGHPUT: "throughput has saturated",
    BatchLimit.MEMORY: "limited by GPU memory",
    BatchLimit.INPUT_SIZE: "the maximum input size",
    BatchLimit.ERROR: "a larger batch failed",
}
_TIMING_METHOD_NOTE = (
    "Each row times the whole model at full resolution on random samples. A training step includes batch sampling, "
    "augmentation and the optimizer step. Measurements of a model's modes were interleaved, so speedups are much more "
    "precise than throughputs. A throughput's 95% interval covers variation between processes during this run, not "
    "changes in machine load over time."
)
_PEAK_FLOPS_NOTE = (
    "Peak FLOP/s is measured with one large matrix multiplication. "
    "Noise or a faster convolution algorithm can exceed it."
)
_OUTPUT_ERROR_NOTE = "Output error is the largest difference from fp32, divided by the largest output."


def select_summary_phase(timings: list[Timing]) -> Phase:
    has_inference = any(timing.ok and timing.benchmark.phase is Phase.INFERENCE for timing in timings)
    return Phase.INFERENCE if has_inference else Phase.TRAIN


def summarize_speed(timings: list[Timing]) -> list[str]:
    """Return sentences on the latency and throughput of the fastest models, each in its recommended mode."""
    phase = select_summary_phase(timings)
    by_model = recommend_modes(timings, phase)
    fastest_first = sorted(
        by_model.values(), key=lambda by_batch: -select_fastest_recommended(by_batch).samples_per_s.value
    )
    top_models = fastest_first[:MAX_LISTED_NAMES]
    sentences = [_describe_latency_and_throughput(by_batch) for by_batch in top_models]
    if len(top_models) > 1:
        sentences.append(
            _describe_throughput_ratio(
                select_main_recommendation(fastest_first[0]).best, select_main_recommendation(fastest_first[-1]).best
            )
        )
    if phase is Phase.INFERENCE:
        sentences.append(
            _describe_training_throughput(timings, [by_batch[0].baseline.label for by_batch in top_models])
        )
    if len(top_models) < len(fastest_first):
        sentences.append(f"These are the {len(top_models)} fastest of {len(fastest_first):,}; the tables list all.")
    if any(
        select_fastest_recommended(by_batch) is by_batch[0].best and _has_latency_mismatch(by_batch[0].best)
        for by_batch in top_models
    ):
        sentences.append(LATENCY_THROUGHPUT_NOTE)
    return list(filter(None, sentences))


def _describe_latency_and_throughput(by_batch: list[ModeRecommendation]) -> str:
    smallest_batch = by_batch[0].best
    peak = select_fastest_recommended(by_batch)
    workload = "inference" if peak.benchmark.phase is Phase.INFERENCE else "a training step"
    latency_clause = (
        f"takes {format_number(smallest_batch.compute_latency_ms(50))} ms for {workload} at batch "
        f"{smallest_batch.benchmark.batch_size:,}"
    )
    throughput_clause = f"reaches {format_number(peak.samples_per_s.value)} samples/s"
    if peak is not smallest_batch:
        throughput_clause += f" at batch {peak.benchmark.batch_size:,}"
    if peak.benchmark.mode == smallest_batch.benchmark.mode:
        return f"{peak.label}{_format_mode_suffix(peak)} {latency_clause}, and {throughput_clause}."
    return (
        f"{peak.label} {latency_clause}{_format_mode_suffix(smallest_batch)}, "
        f"and {throughput_clause}{_format_mode_suffix(peak)}."
    )


def _format_mode_suffix(timing: Timing) -> str:
    return "" if timing.benchmark.mode == FP32.name else f" with {format_mode_label(timing.benchmark.mode)}"


def _has_latency_mismatch(timing: Timing) -> bool:
    ratio = timing.samples_per_s.value * timing.compute_latency_ms(50) / (1000 * timing.benchmark.batch_size)
    return max(ratio, 1 / ratio) > _MAX_LATENCY_MISMATCH


def _describe_throughput_ratio(first: Timing, second: Timing) -> str:
    is_comparable = (first.run, first.benchmark.batch_size) == (second.run, second.benchmark.batch_size)
    speedup = first.compute_speedup(second) if is_comparable else None
    if speedup is None:
        return ""
    prefix = f"At batch {first.benchmark.batch_size:,}"
    if not speedup.excludes(1):
        return f"{prefix}, {first.label} and {second.label} tie within noise."
    faster, slower = (first, second) if speedup.value > 1 else (second, first)
    factor = max(speedup.value, 1 / speedup.value)
    return f"{prefix}, {faster.label} has {format_number(factor)} times the throughput of {slower.label}."


def _describe_training_throughput(timings: list[Timing], labels: list[str]) -> str:
    peaks = [
        find_highest_throughput([timing for timing in timings if timing.label == label], Phase.TRAIN)
        for label in labels
    ]
    clauses = [f"{format_number(peak.samples_per_s.value)} samples/s for {peak.label}" for peak in peaks if peak]
    return f"Training reaches {format_list(clauses)}." if clauses else ""


def build_throughput_chart(timings: list[Timing], phase: Phase) -> Chart:
    plotted_timings = [timing for timing in timings if timing.ok and timing.benchmark.phase is phase]
    if len(plotted_timings) > _MAX_THROUGHPUT_BARS:
        plotted_timings = filter_main_batch_sizes(plotted_timings)[:_MAX_THROUGHPUT_BARS]
    batch_sizes = {timing.benchmark.batch_size for timing in plotted_timings}
    chart = Chart(f"{PHASE_LABELS[phase].capitalize()} throughput", "bars", "samples per second")
    if len(batch_sizes) == 1:
        chart.title += f" at batch {min(batch_sizes):,}"
    for timing in plotted_timings:
        name = f"{timing.label}, {timing.benchmark.mode}"
        if len(batch_sizes) > 1:
            name += f", batch {timing.benchmark.batch_size:,}"
        chart.add_point(
            timing.label,
            timing.samples_per_s,
            name,
            timing.benchmark.model,
            text=format_number(timing.samples_per_s.value),
        )
    return chart


def build_summary_throughput_chart(timings: list[Timing]) -> Chart:
    """Return the summary's throughput chart, limited to one batch size per model to keep it compact."""
    phase = select_summary_phase(timings)
    by_model = list(recommend_modes(timings, phase).values())
    recommendations = [select_main_recommendation(by_batch) for by_batch in by_model]
    plotted_timings = [timing for recommendation in recommendations for timing in recommendation.timings]
    if len(plotted_timings) > 2 * MAX_LISTED_NAMES:
        plotted_timings = [recommendation.best for recommendation in recommendations[: 2 * MAX_LISTED_NAMES]]
    return build_throughput_chart(plotted_timings, phase)


def summarize_model_stats(stats_by_run: list[tuple[str, ModelStats]]) -> list[str]:
    return [
        f"{format_stats_label(stats, run_name)} has {stats.params:,} parameters, "
        f"and takes {format_flops(stats)} FLOPs per sample."
        for run_name, stats in stats_by_run[:MAX_LISTED_NAMES]
    ]


def build_model_size_chart(stats_by_run: list[tuple[str, ModelStats]]) -> Chart | None:
    chart = Chart("Size", "bars", "parameters")
    for run_name, stats in stats_by_run[: 2 * MAX_LISTED_NAMES]:
        name = format_stats_label(stats, run_name)
        chart.add_point(name, stats.params or 0, name, stats.model, text=format_count(stats.params or 0))
    return chart if len(stats_by_run) > 1 else None


def build_speed_section(timings: list[Timing]) -> Section:
    benchmark_notes = dict.fromkeys(f"{timing.label}: {note}" for timing in timings for note in timing.benchmark.notes)
    text = [*describe_untimed_benchmarks(timings), _describe_saturating_batches(timings), *benchmark_notes]
    charts = [
        chart
        for phase in Phase
        if len((chart := build_throughput_chart(timings, phase)).points) >= _MIN_THROUGHPUT_BARS
    ]
    section = Section("Speed", list(filter(None, text)), charts, [build_speed_table(timings, phase) for phase in Phase])
    if any(timing.ok for timing in timings):
        has_errors = any(timing.benchmark.output_error for timing in timings)
        exceeds_peak = any(timing.ok and (timing.fraction_of_peak or 0) > 1 for timing in timings)
        notes = {_OUTPUT_ERROR_NOTE: has_errors, _PEAK_FLOPS_NOTE: exceeds_peak}
        applicable_notes = [note for note, applies in notes.items() if applies]
        section.notes = [
            _TIMING_METHOD_NOTE,
            LATENCY_THROUGHPUT_NOTE,
            *applicable_notes,
            describe_runtime_settings(timings),
        ]
    return section


def describe_untimed_benchmarks(timings: list[Timing]) -> list[str]:
    """Return one sentence per run and reason for the benchmarks that were not timed."""
    by_reason = defaultdict(list)
    for timing in timings:
        if not timing.ok:
            by_reason[timing.run, timing.benchmark.status].append(timing)
    sentences = []
    for (run_name, status), untimed in by_reason.items():
        modes = dict.fromkeys(timing.benchmark.mode for timing in untimed)
        same_mode_timings = [timing for timing in timings if timing.run == run_name and timing.benchmark.mode in modes]
        names = (
            format_list(modes)
            if len(untimed) == len(same_mode_timings)
            else format_list(timing.title for timing in untimed)
        )
        run_clause = f' in the run "{run_name}"' if run_name else ""
        sentences.append(f"Not timed{run_clause}: {names} ({status}).")
    return sentences


def build_speed_table(timings: list[Timing], phase: Phase) -> Table:
    rows = [_make_timing_row(timing) for timing in timings if timing.ok and timing.benchmark.phase is phase]
    return Table.from_rows(PHASE_LABELS[phase].capitalize(), rows)


def _make_timing_row(timing: Timing) -> Row:
    benchmark = timing.benchmark
    dtype_suffix = "" if benchmark.dtype in (None, "float32") else f", {benchmark.dtype}"
    return {
        "Model and mode": Cell(
            f"{timing.label}, {benchmark.mode}", detail=f"batch {benchmark.batch_size:,}{dtype_suffix}"
        ),
        "Samples/s": make_throughput_cell(timing),
        "Speedup over fp32": make_speedup_cell(timing.compute_speedup(timing.fp32)),
        "Median latency": _make_latency_cell(timing),
        "Peak memory": make_number_cell(benchmark.peak_memory_bytes and benchmark.peak_memory_bytes / 1e6, " MB"),
        "FLOP/s": _make_flops_cell(timing),
        "Compile time": _make_compile_time_cell(benchmark),
        "Break-even": _make_break_even_cell(timing.break_even_steps),
        "Output error": Cell(f"{benchmark.output_error:.1e}", benchmark.output_error)
        if benchmark.output_error
        else None,
    }


def _make_break_even_cell(steps: int | str | None) -> Cell | None:
    if isinstance(steps, str):
        return Cell(steps, sys.maxsize)  # `steps` is "never", which sorts last.
    return None if steps is None else Cell(pluralize(steps, "step"), steps)


def _make_latency_cell(timing: Timing) -> Cell:
    median = timing.compute_latency_ms(50)
    return Cell(
        f"{format_number(median)} ms",
        median,
        f"p95 {format_number(timing.compute_latency_ms(95))}, p99 {format_number(timing.compute_latency_ms(99))}",
    )


def _make_flops_cell(timing: Timing) -> Cell:
    utilization = "" if timing.fraction_of_peak is None else f"{timing.fraction_of_peak:.0%} of peak"
    return Cell(format_count(timing.flops_per_s), timing.flops_per_s, utilization)


def _make_compile_time_cell(benchmark: BenchmarkResult) -> Cell | None:
    if benchmark.compile_seconds is None:
        return None
    graph_break_suffix = f", {pluralize(benchmark.graph_breaks, 'graph break')}" if benchmark.graph_breaks else ""
    return Cell(
        format_duration(benchmark.compile_seconds),
        benchmark.compile_seconds,
        f"{benchmark.compile_cache} cache{graph_break_suffix}",
    )


def _describe_saturating_batches(timings: list[Timing]) -> str:
    descriptions = dict.fromkeys(
        f"{timing.label} {PHASE_LABELS[timing.benchmark.phase]} at {timing.benchmark.batch_size:,} "
        f"({_BATCH_LIMIT_DESCRIPTIONS[limit]})"
        for timing in timings
        if timing.ok and (limit := timing.benchmark.batch_limit)
    )
    if not descriptions:
        return ""
    return (
        "A small batch mostly measures kernel launch overhead, so a larger batch was timed too: "
        f"{'; '.join(descriptions)}."
    )


def describe_runtime_settings(timings: list[Timing]) -> str:
    """Describe the runtime settings needed to reproduce these throughputs outside the benchmark."""
    benchmarks = [timing.benchmark for timing in timings if timing.ok and timing.benchmark.threads]
    if not benchmarks:
        return ""
    clauses = [pluralize(benchmark.threads or 0, "thread") for benchmark in benchmarks]
    if channels_last_labels := [
        timing.model_stats.label for timing in timings if timing.benchmark.memory_format == "channels_last"
    ]:
        clauses.append(f"torch.channels_last for {format_list(channels_last_labels)}")
    if muon_labels := [timing.model_stats.label for timing in timings if timing.benchmark.optimizer == "muon"]:
        clauses.append(f"Muon (slower than AdamW) in the training of {format_list(muon_labels)}")
    clauses += [benchmark.allocator for benchmark in benchmarks if benchmark.allocator]
    return f"Timed with {'; '.join(dict.fromkeys(clauses))}; denormals flushed; TF32 off."
