"""The training cost section, which explains why end-to-end throughput differs from the benchmarked training step."""

import math
import statistics

from bench.analysis import stats
from bench.analysis.scores import TrialGroup
from bench.analysis.throughput import Timing, find_highest_throughput, recommend_modes, select_main_recommendation
from bench.config.modes import MODES
from bench.config.recipe import Recipe
from bench.config.specs import Phase
from bench.reporting.formatting import (
    format_duration,
    format_list,
    format_mode_label,
    format_number,
    get_percent_axis,
    pluralize,
)
from bench.reporting.overview import Section
from bench.storage.figures import Chart
from bench.storage.records import TrialResult

# The minimum number of trial groups with a measured cost for which a Pareto chart is rendered.
_MIN_COST_CHART_POINTS = 4
_TRAINED_FRACTION_THRESHOLD = 0.98  # `trained_params` is reported only if it is below this fraction of `params`.


def build_training_cost_section(groups: list[TrialGroup], timings: list[Timing]) -> Section:
    return Section("Training cost", describe_training_costs(groups, timings), _build_cost_charts(groups, timings))


def describe_training_costs(groups: list[TrialGroup], timings: list[Timing]) -> list[str]:
    return list(filter(None, (_describe_group_training(group, group.filter_timings(timings)) for group in groups)))


def _describe_group_training(group: TrialGroup, timings: list[Timing]) -> str:
    record = group.trials[0]
    recipe = record.recipe
    sample_count = group.data.counts.get("train")
    same_hardware_trials = [folds[0] for folds in group.records_by_seed if folds[0].hardware == record.hardware]
    seconds = statistics.fmean(trial.train_seconds for trial in same_hardware_trials)
    if not (recipe and recipe.epochs and sample_count and seconds):
        return ""
    workload = f"{pluralize(recipe.epochs, 'epoch')} of {sample_count:,} samples"
    fold_clause = " in its first fold" if group.data.folds else ""
    throughput = format_number(float(f"{recipe.epochs * sample_count / seconds:.3g}"))
    sentences = [
        f"{group.label} ran {workload} in {format_duration(seconds)}{fold_clause}, or about {throughput} samples/s."
    ]
    savings = _describe_compute_savings(record, recipe, math.prod(group.data.input_shape))
    if by_batch := next(iter(recommend_modes(timings, Phase.TRAIN).values()), None):
        step_timing = select_main_recommendation(by_batch).baseline
        *leading_clauses, last_clause = [*savings, *_describe_benchmark_differences(step_timing, record, recipe)]
        differences = f"{', '.join(leading_clauses)}, and {last_clause}" if leading_clauses else last_clause
        sentences.append(
            f"Its benchmarked training step runs at {format_number(step_timing.samples_per_s.value)} samples/s."
        )
        sentences.append(f"Unlike that step, the run {differences}.")
    elif savings:
        sentences.append(f"It {format_list(savings)}.")
    return " ".join(sentences)


def _describe_compute_savings(record: TrialResult, recipe: Recipe, input_count: int) -> list[str]:
    clauses = []
    if record.params and record.trained_params and record.trained_params < _TRAINED_FRACTION_THRESHOLD * record.params:
        methods = []
        if recipe.inputs == "whiten" and recipe.components and not recipe.detail_fraction:
            methods.append(f"by reducing each image to at most {recipe.components} principal components")
        if recipe.rank:
            methods.append(f"by factorizing wide layers at rank {recipe.rank}")
        method_clause = f" ({' and '.join(methods)})" if methods else ""
        clauses.append(f"trained only {record.trained_params:,} of its {record.params:,} parameters{method_clause}")
    is_whitened = recipe.inputs == "whiten" and recipe.detail_fraction < 1 and recipe.epochs > 1
    if is_whitened and recipe.detail_fraction and 0 < recipe.components < input_count:
        clauses.append(f"started on {recipe.components} principal components of each image")
    if recipe.first_resolution < 1 and recipe.epochs > 1:
        clauses.append(f"started at {recipe.first_resolution:.0%} of the resolution")
    return clauses


def _describe_benchmark_differences(step_timing: Timing, record: TrialResult, recipe: Recipe) -> list[str]:
    clauses = []
    if recipe.batch_size != step_timing.benchmark.batch_size:
        clauses.append(f"used a batch size of {recipe.batch_size:,} instead of {step_timing.benchmark.batch_size:,}")
    if record.mode and record.mode != step_timing.benchmark.mode:
        clauses.append(f"used {format_mode_label(record.mode)}")
    if record.hardware != step_timing.benchmark.hardware:
        clauses.append(f"ran on {record.hardware}")
    overheads = ["preprocessing", "validation"]
    if record.mode and MODES[record.mode].compiler:
        overheads.append("compilation")
    if record.fallback:
        overheads.append("a failed attempt")
    return [*clauses, f"spent time on {format_list(overheads)}"]


def _build_cost_charts(groups: list[TrialGroup], timings: list[Timing]) -> list[Chart]:
    costs_by_name: dict[str, dict[TrialGroup, float | None]] = {
        "training seconds": {
            group: min(group.total_seconds_by_hardware.values())
            for group in groups
            if len(group.seconds_by_hardware) == 1
        },
        "parameters": {group: group.trials[0].params for group in groups},
        "FLOPs per sample": {group: group.model_stats.flops for group in groups if group.model_stats},
        "inference ms per sample": {group: _compute_inference_ms(group.filter_timings(timings)) for group in groups},
    }
    charts = []
    for name, cost_by_group in costs_by_name.items():
        measured_costs = {group: float(value) for group, value in cost_by_group.items() if value}
        if len(measured_costs) >= _MIN_COST_CHART_POINTS:
            charts.append(_build_pareto_chart(name, measured_costs))
    return charts


def _compute_inference_ms(timings: list[Timing]) -> float | None:
    fastest = find_highest_throughput(timings, Phase.INFERENCE)
    return 1000 / fastest.samples_per_s.value if fastest else None


def _build_pareto_chart(name: str, cost_by_group: dict[TrialGroup, float]) -> Chart:
    groups = list(cost_by_group)
    metric = groups[0].metric
    front_indices = stats.find_pareto_front(
        list(cost_by_group.values()), [group.sign * group.score.value for group in groups]
    )
    front = [groups[index] for index in front_indices]
    chart = Chart(
        f"Score against {name}", "scatter", name, metric.label, log="x", percent=get_percent_axis(metric, "y")
    )
    for group, value in cost_by_group.items():
        chart.add_point(group.label, value, group.score, group.model, is_on_pareto_front=group in front)
    chart.caption = f"Pareto front (no model is both cheaper and better): {', '.join(group.label for group in front)}."
    return chart
